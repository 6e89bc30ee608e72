"""What there is to say about a family of published models. It is read in both directions."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from paxlite.huggingface.architecture import Architecture, Modules
from paxlite.huggingface.fields import Config, Rule
from paxlite.storage.json_values import Json

T = TypeVar("T")

HEAD_TABLE = "lm_head.weight"
EACH_EXPERT = "*"  # In a tensor's name, it stands for an expert's index.
# How `transformers` 5 holds any family's experts, and saves them without `save_original_format`.
_JOINED_EXPERTS = {
    "router.kernel": "layers.{}.mlp.gate.weight",
    "gate.kernel up.kernel": "layers.{}.mlp.experts.gate_up_proj",
    "down.kernel": "layers.{}.mlp.experts.down_proj",
}


class Tensor(NamedTuple):
    """A published tensor. It holds our weights `ours`, side by side along their last axis.

    With `EACH_EXPERT` in its name, it is one tensor for each index of their first axis.
    """

    name: str
    ours: tuple[tuple[str, ...], ...]
    shape: tuple[int, ...]  # Of each of ours.
    is_transposed: bool = False  # In its last two axes.
    is_float32: bool = False  # Whatever the other tensors are.

    @property
    def is_by_expert(self) -> bool:
        return EACH_EXPERT in self.name

    @property
    def names(self) -> list[str]:
        count = self.shape[0] if self.is_by_expert else 1
        return [self.name.replace(EACH_EXPERT, str(expert)) for expert in range(count)]

    @property
    def published_shape(self) -> tuple[int, ...]:
        """Of each of `names`."""
        joined = (*self.shape[:-1], self.shape[-1] * len(self.ours))
        return self.as_published(joined[1:] if self.is_by_expert else joined)

    def as_published(self, by_axis: tuple[T, ...]) -> tuple[T, ...]:
        """A shape or an index, from the order of our axes to that of the file's."""
        return (*by_axis[:-2], by_axis[-1], by_axis[-2]) if self.is_transposed else by_axis


class Family(NamedTuple):
    """One `model_type` of `transformers`.

    Attributes:
        fields: from a field of the config to the attributes of `Architecture`, or of every `Block`,
            that it gives.
        fixed: the attributes that it has no field for.
        rules: for the fields that are not so simple. They are applied in order, after `fields`.
        defaults: what `transformers` takes for a field that is left out.
        required: the fields of which only this value is implemented.
        idle: the fields that change nothing, given those that are required.
        prefix: of every tensor but the head's table.
        outer_modules, layer_modules: from our name to theirs, with {} for the layer's index. A
            layer has those that its block has. Several of ours in a key are one tensor there.
        expert_weights: the same for a layer's experts, but weight by weight, and with whole names.
        float32_weights: those of them that `transformers` keeps in float32.
        heads_divide_width: whether `transformers` refuses a config in which they do not.
    """

    model_type: str
    class_name: str
    fields: Mapping[str, str]
    fixed: Mapping[str, Json]
    rules: tuple[Rule, ...]
    defaults: Config
    required: Config
    idle: tuple[str, ...]
    prefix: str
    outer_modules: Mapping[str, str]
    layer_modules: Mapping[str, str]
    expert_weights: Mapping[str, str] = {}
    float32_weights: tuple[str, ...] = ()
    stores_outputs_first: bool = True
    heads_divide_width: bool = True

    @property
    def embedding_table(self) -> str:
        return f"{self.prefix}{self.outer_modules['embedding']}.weight"

    def with_joined_experts(self) -> "Family":
        joined = " ".join(_JOINED_EXPERTS).split()
        kept = {ours: name for ours, name in self.expert_weights.items() if ours not in joined}
        return self._replace(expert_weights=_JOINED_EXPERTS | kept)

    def tensors(self, a: Architecture) -> Iterator[Tensor]:
        names = {ours: self.prefix + theirs for ours, theirs in self.outer_modules.items()}
        names["head"] = HEAD_TABLE.removesuffix(".weight")
        yield from self._tensors(("weights",), a.outer_modules(), names)
        for layer in range(a.layers):
            names = {ours: self.prefix + t.format(layer) for ours, t in self.layer_modules.items()}
            owner = ("weights", "layers", str(layer))
            yield from self._tensors(owner, a.layer_modules(layer), names)
            yield from self._expert_tensors((*owner, "feed_forward"), a, layer)

    def _expert_tensors(
        self, owner: tuple[str, ...], a: Architecture, layer: int
    ) -> Iterator[Tensor]:
        shapes = a.expert_weights(layer)
        for ours, theirs in self.expert_weights.items():
            joined = ours.split()
            if shape := shapes.get(joined[0]):
                yield Tensor(
                    self.prefix + theirs.format(layer),
                    tuple((*owner, *weight.split(".")) for weight in joined),
                    shape,
                    is_transposed=ours.endswith("kernel"),
                    is_float32=ours in self.float32_weights,
                )

    def _tensors(
        self, owner: tuple[str, ...], modules: Modules, names: Mapping[str, str]
    ) -> Iterator[Tensor]:
        for ours, theirs in names.items():
            joined = ours.split()
            for weight, shape in modules.get(joined[0], {}).items():
                yield Tensor(
                    f"{theirs}.bias" if weight == "bias" else f"{theirs}.weight",
                    tuple((*owner, *module.split("."), weight) for module in joined),
                    shape,
                    is_transposed=weight == "kernel" and self.stores_outputs_first,
                )


class Multimodal(NamedTuple):
    """A `model_type` that has a language model inside, under `text_config`. Only that is read.

    Attributes:
        overrides: the text's fields that the outer config decides, with their defaults there.
        required: the text's fields of which only this value is implemented here.
        idle: the outer fields that text alone does not depend on.
        renamed: from the start of a tensor's name to what it is in the language model alone.
        prefix: of the language model's modules, once `transformers` has loaded the whole.
        other_tensors: how the names of those that are not the language model's start.
    """

    model_type: str
    class_name: str
    text: Family
    overrides: Config
    required: Config
    idle: tuple[str, ...]
    renamed: Mapping[str, str]
    prefix: str
    other_tensors: tuple[str, ...]

    def text_name(self, name: str) -> str:
        for start, new_start in self.renamed.items():
            if name.startswith(start):
                return new_start + name.removeprefix(start)
        return name

"""What a model computes, in the terms that our layers and the published families share."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from paxlite.layers import Rotary

# From a module's path, joined by dots, to the shape of each of its weights.
Modules = dict[str, dict[str, tuple[int, ...]]]

BIASES = ("qkv_bias", "out_bias", "feed_forward_bias", "norm_bias")
# By the name in a config: the function in `jax.nn`, and for GELU, whether it is approximate.
ACTIVATIONS = {
    "gelu_new": ("gelu", True),
    "gelu_pytorch_tanh": ("gelu", True),
    "gelu": ("gelu", False),
    "relu": ("relu", True),
    "silu": ("silu", True),
    "swish": ("silu", True),
}


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer. What it leaves unsaid is as in Llama."""

    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    query_scale: float
    activation: tuple[str, bool]
    gated: bool = True
    rotary: Rotary | None = None  # None: learned positions.
    window: int | None = None
    soft_cap: float | None = None
    qk_norm: bool = False
    post_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    feed_forward_bias: bool = False


@dataclasses.dataclass(frozen=True)
class Architecture:
    blocks: tuple[Block, ...]  # One for each layer.
    width: int
    vocab: int
    context: int  # It is not compared: with learned positions, a tensor shows it.
    tied: bool
    epsilon: float
    norm: str = "RMSNorm"  # The class of all its norms.
    norm_bias: bool = False
    embedding_scale: float = 1.0
    logits_soft_cap: float | None = None

    @classmethod
    def of_like_layers(cls, layers: int, **attributes: Any) -> "Architecture":
        """From its own attributes and its block's. A size that is left out is the usual one."""
        block, own = _divided(attributes)
        block["hidden"] = block.get("hidden") or 4 * own["width"]
        block["kv_heads"] = block.get("kv_heads") or block["heads"]
        block["head_width"] = block.get("head_width") or max(1, own["width"] // block["heads"])
        return cls((Block(query_scale=block["head_width"] ** -0.5, **block),) * layers, **own)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def rotaries(self) -> tuple[Rotary, ...]:
        """Each layer's, or none for a model with learned positions."""
        return tuple(block.rotary for block in self.blocks if block.rotary)

    def get(self, attribute: str) -> Any:
        """Its own attribute, or its first block's."""
        return getattr(self.blocks[0] if attribute in _OF_A_BLOCK else self, attribute)

    def changed(self, **attributes: Any) -> "Architecture":
        """With other attributes of its own, or of all its blocks."""
        of_blocks, own = _divided(attributes)
        blocks = tuple(dataclasses.replace(block, **of_blocks) for block in self.blocks)
        return dataclasses.replace(self, blocks=blocks, **own)

    def by_layer(self, attribute: str, value_at: Callable[[int], Any]) -> "Architecture":
        """With one attribute of each block set from the layer's index."""
        changes = ({attribute: value_at(layer)} for layer in range(self.layers))
        blocks = (dataclasses.replace(b, **c) for b, c in zip(self.blocks, changes, strict=True))
        return dataclasses.replace(self, blocks=tuple(blocks))

    def with_rotary_of(self, other: "Architecture") -> "Architecture":
        """The same weights serve with other rotary settings: that is how context is extended."""
        if len(self.rotaries) == len(other.rotaries) == self.layers:
            return self.by_layer("rotary", other.rotaries.__getitem__)
        return self

    def differences(self, other: "Architecture") -> list[str]:
        found = [f"{name} is {own}, not {theirs}" for name, own, theirs in _unequal(self, other)]
        pairs = list(zip(self.blocks, other.blocks, strict=False))
        layers_with: dict[tuple[str, Any, Any], list[int]] = {}
        for layer, pair in enumerate(pairs):
            for difference in _unequal(*pair):
                layers_with.setdefault(difference, []).append(layer)
        for (name, own, theirs), layers in layers_with.items():
            where = "" if len(layers) == len(pairs) else f" in layer {layers[0]}"
            found.append(f"{name}{where} is {own}, not {theirs}")
        return found

    def outer_modules(self) -> Modules:
        """Those before and after the layers."""
        modules: Modules = {"embedding": {"table": (self.vocab, self.width)}}
        if not self.rotaries:
            modules["embedding.positions"] = {"table": (self.context, self.width)}
        modules["head.norm"] = self._norm(self.width)
        if not self.tied:
            modules["head"] = modules["embedding"]
        return modules

    def layer_modules(self, layer: int) -> Modules:
        b = self.blocks[layer]
        D, F, Q, K = self.width, b.hidden, b.heads * b.head_width, b.kv_heads * b.head_width
        modules = {
            "attention_norm": self._norm(D),
            "attention.query": _linear(D, Q, b.qkv_bias),
            "attention.key": _linear(D, K, b.qkv_bias),
            "attention.value": _linear(D, K, b.qkv_bias),
            "attention.out": _linear(Q, D, b.out_bias),
            "feed_forward_norm": self._norm(D),
            "feed_forward.up": _linear(D, F, b.feed_forward_bias),
            "feed_forward.down": _linear(F, D, b.feed_forward_bias),
        }
        if b.gated:
            modules["feed_forward.gate"] = modules["feed_forward.up"]
        if b.qk_norm:
            modules["attention.query_norm"] = self._norm(b.head_width)
            modules["attention.key_norm"] = self._norm(b.head_width)
        if b.post_norm:
            modules["attention_post_norm"] = self._norm(D)
            modules["feed_forward_post_norm"] = self._norm(D)
        return modules

    def _norm(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"scale": (width,), "bias": (width,)} if self.norm_bias else {"scale": (width,)}


_OF_A_BLOCK = {field.name for field in dataclasses.fields(Block)}


def _divided(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of a block, and the rest."""
    of_a_block = {name: value for name, value in attributes.items() if name in _OF_A_BLOCK}
    return of_a_block, {name: value for name, value in attributes.items() if name not in of_a_block}


def _unequal(own: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    for field in dataclasses.fields(own):
        name = "layers" if field.name == "blocks" else field.name
        a, b = getattr(own, name), getattr(theirs, name)
        # A scale is a square root, which a gin file gives to as many digits as float32 has.
        is_same = math.isclose(a, b, rel_tol=1e-6) if name.endswith("_scale") else a == b
        if not is_same and name != "context":
            yield name, a, b


def _linear(inputs: int, outputs: int, has_bias: bool) -> dict[str, tuple[int, ...]]:
    kernel: dict[str, tuple[int, ...]] = {"kernel": (inputs, outputs)}
    return kernel | {"bias": (outputs,)} if has_bias else kernel

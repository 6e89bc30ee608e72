"""What a model computes, in the terms that our layers and the published families share."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from paxlite.layers import Rotary

# From a module's path, joined by dots, to the shape of each of its weights.
Modules = dict[str, dict[str, tuple[int, ...]]]
Setting = Any  # The value of one of the attributes below.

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
class Mixture:
    """Experts in place of the feed-forward layer. But for the last, its fields are `Experts`'."""

    num_experts: int
    experts_per_token: int
    scoring: str = "softmax"
    renormalise: bool = True
    routed_scale: float = 1.0
    num_groups: int = 1
    groups_per_token: int | None = None
    shared_experts: int = 0
    router_bias: bool = False

    def plainest(self) -> "Mixture":
        """Groups that are all open to a token are no groups."""
        if self.groups_per_token in (None, self.num_groups):
            return dataclasses.replace(self, num_groups=1, groups_per_token=None)
        return self


@dataclasses.dataclass(frozen=True)
class Latents:
    """`LatentAttention` in place of `Attention`, by its fields."""

    query_rank: int | None
    key_value_rank: int
    plain_dims: int
    rotary_dims: int
    value_dims: int
    interleaved: bool
    epsilon: float = 1e-6


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer. What it leaves unsaid is as in Llama."""

    hidden: int  # With a mixture, of one expert.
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
    mixture: Mixture | None = None
    latents: Latents | None = None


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
    # These two are about its training, and leave the logits as they are.
    balance_loss: float = dataclasses.field(default=0.0, compare=False)
    prediction_layers: int = dataclasses.field(default=0, compare=False)  # For later tokens.

    @classmethod
    def of_like_layers(cls, layers: int, **attributes: Setting) -> "Architecture":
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

    @property
    def mixture(self) -> Mixture | None:
        """That of its first layer with experts."""
        return next((block.mixture for block in self.blocks if block.mixture), None)

    def get(self, attribute: str) -> Setting:
        """Its own attribute, or its first block's."""
        return getattr(self.blocks[0] if attribute in _OF_A_BLOCK else self, attribute)

    def changed(self, **attributes: Setting) -> "Architecture":
        """With other attributes of its own, or of all its blocks."""
        of_blocks, own = _divided(attributes)
        blocks = tuple(dataclasses.replace(block, **of_blocks) for block in self.blocks)
        return dataclasses.replace(self, blocks=blocks, **own)

    def by_layer(self, attribute: str, value_at: Callable[[int], Setting]) -> "Architecture":
        """With one attribute of each block set from the layer's index."""
        changes = ({attribute: value_at(layer)} for layer in range(self.layers))
        blocks = (dataclasses.replace(b, **c) for b, c in zip(self.blocks, changes, strict=True))
        return dataclasses.replace(self, blocks=tuple(blocks))

    def with_rotary_of(self, other: "Architecture") -> "Architecture":
        """The same weights serve with other rotary settings: that is how context is extended."""
        if len(self.rotaries) == len(other.rotaries) == self.layers:
            return self.by_layer("rotary", other.rotaries.__getitem__)
        return self

    def with_biases_of(self, other: "Architecture") -> "Architecture":
        """A bias of zeros changes nothing."""

        def mixture_at(layer: int) -> Mixture | None:
            own = self.blocks[layer].mixture
            if own and other.mixture and other.mixture.router_bias:
                return dataclasses.replace(own, router_bias=True)
            return own

        padded = self.changed(**{bias: True for bias in BIASES if other.get(bias)})
        return padded.by_layer("mixture", mixture_at)

    def differences(self, other: "Architecture") -> list[str]:
        found = [f"{name} is {own}, not {theirs}" for name, own, theirs in _unequal(self, other)]
        pairs = list(zip(self.blocks, other.blocks, strict=False))
        layers_with: dict[tuple[str, Setting, Setting], list[int]] = {}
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
        """All but its experts."""
        b, D = self.blocks[layer], self.width
        modules = self._latent_attention(b.heads, b.latents) if b.latents else self._attention(b)
        modules["attention_norm"] = modules["feed_forward_norm"] = self._norm(D)
        if b.post_norm:
            modules["attention_post_norm"] = modules["feed_forward_post_norm"] = self._norm(D)
        if not b.mixture:
            modules["feed_forward.up"] = _linear(D, b.hidden, b.feed_forward_bias)
            modules["feed_forward.down"] = _linear(b.hidden, D, b.feed_forward_bias)
            if b.gated:
                modules["feed_forward.gate"] = modules["feed_forward.up"]
        return modules

    def expert_weights(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Their shapes, by their paths within `feed_forward`. Every family's experts are gated."""
        mixture = self.blocks[layer].mixture
        if not mixture:
            return {}
        D, E, F = self.width, mixture.num_experts, self.blocks[layer].hidden
        weights: dict[str, tuple[int, ...]] = {"router.kernel": (D, E)}
        weights |= {"gate.kernel": (E, D, F), "up.kernel": (E, D, F), "down.kernel": (E, F, D)}
        if mixture.router_bias:
            weights["router.bias"] = (E,)
        if shared := mixture.shared_experts * F:
            weights["shared.gate.kernel"] = weights["shared.up.kernel"] = (D, shared)
            weights["shared.down.kernel"] = (shared, D)
        return weights

    def _attention(self, b: Block) -> Modules:
        D, Q, K = self.width, b.heads * b.head_width, b.kv_heads * b.head_width
        modules = {
            "attention.query": _linear(D, Q, b.qkv_bias),
            "attention.key": _linear(D, K, b.qkv_bias),
            "attention.value": _linear(D, K, b.qkv_bias),
            "attention.out": _linear(Q, D, b.out_bias),
        }
        if b.qk_norm:
            modules["attention.query_norm"] = self._norm(b.head_width)
            modules["attention.key_norm"] = self._norm(b.head_width)
        return modules

    def _latent_attention(self, heads: int, latents: Latents) -> Modules:
        D, R = self.width, latents.key_value_rank
        Q = heads * (latents.plain_dims + latents.rotary_dims)
        modules: Modules = {
            "attention.key_value_down": _linear(D, R + latents.rotary_dims),
            "attention.key_value_norm": {"scale": (R,)},
            "attention.key_value_up": _linear(R, heads * (latents.plain_dims + latents.value_dims)),
            "attention.out": _linear(heads * latents.value_dims, D),
        }
        if latents.query_rank is None:
            return modules | {"attention.query": _linear(D, Q)}
        return modules | {
            "attention.query_down": _linear(D, latents.query_rank),
            "attention.query_norm": {"scale": (latents.query_rank,)},
            "attention.query_up": _linear(latents.query_rank, Q),
        }

    def _norm(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"scale": (width,), "bias": (width,)} if self.norm_bias else {"scale": (width,)}


_OF_A_BLOCK = {field.name for field in dataclasses.fields(Block)}


def _divided(attributes: dict[str, Setting]) -> tuple[dict[str, Setting], dict[str, Setting]]:
    """Those of a block, and the rest."""
    of_a_block = {name: value for name, value in attributes.items() if name in _OF_A_BLOCK}
    return of_a_block, {name: value for name, value in attributes.items() if name not in of_a_block}


def _unequal(own: Setting, theirs: Setting) -> Iterator[tuple[str, Setting, Setting]]:
    for field in dataclasses.fields(own):
        name = "layers" if field.name == "blocks" else field.name
        a, b = getattr(own, name), getattr(theirs, name)
        # A scale is a square root, which a gin file gives to as many digits as float32 has.
        is_same = math.isclose(a, b, rel_tol=1e-6) if name.endswith("_scale") else a == b
        if isinstance(a, Mixture | Latents) and b:
            yield from ((f"{name}.{part}", x, y) for part, x, y in _unequal(a, b))
        elif not is_same and field.compare and name != "context":
            yield name, a, b


def _linear(inputs: int, outputs: int, has_bias: bool = False) -> dict[str, tuple[int, ...]]:
    kernel: dict[str, tuple[int, ...]] = {"kernel": (inputs, outputs)}
    return kernel | {"bias": (outputs,)} if has_bias else kernel

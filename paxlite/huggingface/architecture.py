"""What a model computes, in the terms that our layers and the published families share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax

from paxlite.errors import InputError
from paxlite.layers import Attention, DecoderBlock, FeedForward, Rotary
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.kernels import (
    CudnnAttention,
    Kernel,
    MosaicGpuAttention,
    PlatformAttention,
    SplashAttention,
)
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.positions import LearnedPositions, RotaryScaling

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
class Architecture:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    vocab: int
    context: int = dataclasses.field(compare=False)  # With learned positions, a tensor shows it.
    tied: bool
    epsilon: float
    activation: tuple[str, bool]
    rms_norm: bool = True
    gated: bool = True
    rotary: Rotary | None = None  # None: learned positions.
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    feed_forward_bias: bool = False
    norm_bias: bool = False

    def differences(self, other: "Architecture") -> list[str]:
        names = (field.name for field in dataclasses.fields(self) if field.compare)
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in names)
        return [f"{name} is {own}, not {theirs}" for name, own, theirs in pairs if own != theirs]

    def with_rotary_of(self, other: "Architecture") -> "Architecture":
        """The same weights serve with other rotary settings: that is how context is extended."""
        if self.rotary and other.rotary:
            return dataclasses.replace(self, rotary=other.rotary)
        return self


def of_model(model: LanguageModel) -> Architecture:
    block: Any = _stock(model.block, "BLOCK", DecoderBlock)
    attention = _stock(block.attention, "the block's attention", Attention)
    feed_forward = _stock(block.feed_forward, "the block's feed-forward layer", FeedForward)
    norm = _stock(model.norm, "NORM", nn.LayerNorm, nn.RMSNorm)
    if (
        block.norm != norm
        or not norm.use_scale
        or (norm.reduction_axes, norm.feature_axes) != (-1, -1)
    ):
        raise _unlike("its norms differ, lack a scale, or go over other axes than the last")
    if (model.positions is None) == (attention.rotary is None):
        raise _unlike("it has both learned and rotary positions, or neither")
    positions = model.positions and _stock(model.positions, "its positions", LearnedPositions)
    if attention.rotary:
        rotary = _stock(attention.rotary, "its rotary embedding", Rotary)
        if rotary.scaling:
            _stock(rotary.scaling, "its rotary scaling", RotaryScaling)
    function = getattr(feed_forward.activation, "func", feed_forward.activation)
    names = [name for name, _ in ACTIVATIONS.values() if getattr(jax.nn, name) is function]
    if not names:
        raise _unlike("its activation is none of gelu, relu and silu")
    is_approximate = getattr(feed_forward.activation, "keywords", {}).get("approximate", True)
    return Architecture(
        *(model.num_layers, model.model_dims, feed_forward.hidden_dims),
        *attention.head_shape(model.model_dims),
        vocab=model.vocab_size,
        context=positions.max_length if positions else model.max_seq_len,
        tied=model.tie_embeddings,
        epsilon=norm.epsilon,
        activation=(names[0], is_approximate),
        rms_norm=isinstance(norm, nn.RMSNorm),
        gated=feed_forward.gated,
        rotary=attention.rotary,
        window=attention.window,
        qkv_bias=attention.use_bias or attention.qkv_bias,
        out_bias=attention.use_bias,
        feed_forward_bias=feed_forward.use_bias,
        norm_bias=getattr(norm, "use_bias", False),
    )  # type: ignore[misc]


def unknown_kernels(kernel: Kernel) -> Iterator[Kernel]:
    """The user's own among those that `kernel` may call. Each of ours is plain causal attention."""
    if type(kernel) is PlatformAttention:
        for each in (kernel.tpu, kernel.gpu, kernel.other):
            yield from unknown_kernels(each)
    elif type(kernel) in (CudnnAttention, MosaicGpuAttention, SplashAttention):
        yield from unknown_kernels(kernel.fallback)  # type: ignore[attr-defined]
    elif type(kernel) is not BlockwiseAttention:
        yield kernel


def as_gin(a: Architecture) -> list[str]:
    """The bindings that make `of_model` give `a`, after base.gin."""
    settings: dict[str, Any] = {
        "NUM_LAYERS": a.layers,
        "MODEL_DIMS": a.width,
        "HIDDEN_DIMS": a.hidden,
        "NUM_HEADS": a.heads,
        "NUM_KV_HEADS": a.kv_heads,
        "DIMS_PER_HEAD": a.head_width,
        "VOCAB_SIZE": a.vocab,
        "TIE_EMBEDDINGS": a.tied,
        "USE_BIAS": a.out_bias,
        f"nn.{'RMSNorm' if a.rms_norm else 'LayerNorm'}.epsilon": a.epsilon,
        "FeedForward.activation": f"@jax.nn.{a.activation[0]}",
    }
    unusual = {
        "jax.nn.gelu.approximate": (a.activation[1], True),
        "FeedForward.use_bias": (a.feed_forward_bias, a.out_bias),
        "Attention.qkv_bias": (a.qkv_bias, a.out_bias),
        "Attention.window": (a.window, None),
    }
    settings |= {name: value for name, (value, usual) in unusual.items() if value != usual}
    if not a.rotary:
        settings["LearnedPositions.max_length"] = a.context
    else:
        settings["Rotary.base"] = a.rotary.base
        if scaling := a.rotary.scaling:
            settings["Rotary.scaling"] = "@RotaryScaling()"
            settings |= {f"RotaryScaling.{name}": value for name, value in vars(scaling).items()}
    lines = [f"{name} = {value}" for name, value in settings.items()]
    # With `gin/`, since the user may have saved an earlier import as llama.gin.
    return ["include 'gin/llama.gin'", *lines] if a.gated else lines


def _stock(part: Any, what: str, *kinds: type) -> Any:
    if type(part) not in kinds:
        raise _unlike(f"{what} is a {type(part).__name__}, not a {kinds[0].__name__}")
    return part


def _unlike(reason: str) -> InputError:
    return InputError(f"this model is like no Hugging Face family that paxlite knows: {reason}.")

"""The `Architecture` of one of our models, if it is made of parts that families have."""

from typing import Any

import flax.linen as nn
import jax

from paxlite.errors import InputError
from paxlite.huggingface.architecture import ACTIVATIONS, Architecture, Block
from paxlite.huggingface.rope import SCALINGS
from paxlite.layers import Attention, DecoderBlock, FeedForward, Rotary
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.norms import OffsetRMSNorm
from paxlite.layers.positions import LearnedPositions


def architecture_of(model: LanguageModel) -> Architecture:
    norm = _stock(model.norm, "NORM", nn.LayerNorm, nn.RMSNorm, OffsetRMSNorm)
    if not isinstance(norm, OffsetRMSNorm) and (
        not norm.use_scale or (norm.reduction_axes, norm.feature_axes) != (-1, -1)
    ):
        raise _unlike("its norms lack a scale, or go over other axes than the last")
    blocks = tuple(_block(model.block_at(i), model) for i in range(model.num_layers))
    positions = model.positions and _stock(model.positions, "its positions", LearnedPositions)
    return Architecture(
        blocks,
        width=model.model_dims,
        vocab=model.vocab_size,
        context=positions.max_length if positions else model.max_seq_len,
        tied=model.tie_embeddings,
        epsilon=norm.epsilon,
        norm=type(norm).__name__,
        norm_bias=getattr(norm, "use_bias", False),
        embedding_scale=model.embedding_scale,
        logits_soft_cap=model.logits_soft_cap,
    )


def _block(given: nn.Module, model: LanguageModel) -> Block:
    block = _stock(given, "BLOCK", DecoderBlock)
    attention = _stock(block.attention, "the block's attention", Attention)
    feed_forward = _stock(block.feed_forward, "the block's feed-forward layer", FeedForward)
    norms = {
        "DecoderBlock.norm": block.norm,
        "DecoderBlock.post_norm": block.post_norm,
        "Attention.qk_norm": nn.RMSNorm() if attention.qk_norm is True else attention.qk_norm,
    }
    for name, norm in norms.items():
        if norm and norm != model.norm:
            raise _unlike(f"its norms differ, if only in epsilon. Set {name} = %NORM")
    if (model.positions is None) == (attention.rotary is None):
        raise _unlike("it has both learned and rotary positions, or neither")
    if attention.rotary:
        rotary = _stock(attention.rotary, "its rotary embedding", Rotary)
        if rotary.scaling:
            _stock(rotary.scaling, "its rotary scaling", *(s.kind for s in SCALINGS.values()))
    heads, kv_heads, head_width = attention.head_shape(model.model_dims)
    return Block(
        hidden=feed_forward.hidden_dims,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        query_scale=attention.query_scale or head_width**-0.5,
        activation=_activation(feed_forward),
        gated=feed_forward.gated,
        rotary=attention.rotary,
        window=attention.window,
        soft_cap=attention.soft_cap,
        qk_norm=bool(attention.qk_norm),
        post_norm=bool(block.post_norm),
        qkv_bias=attention.use_bias or attention.qkv_bias,
        out_bias=attention.use_bias,
        feed_forward_bias=feed_forward.use_bias,
    )


def _activation(feed_forward: FeedForward) -> tuple[str, bool]:
    function = getattr(feed_forward.activation, "func", feed_forward.activation)
    names = [name for name, _ in ACTIVATIONS.values() if getattr(jax.nn, name) is function]
    if not names:
        raise _unlike("its activation is none of gelu, relu and silu")
    return names[0], getattr(feed_forward.activation, "keywords", {}).get("approximate", True)


def _stock(part: Any, what: str, *kinds: type) -> Any:
    if type(part) not in kinds:
        raise _unlike(f"{what} is a {type(part).__name__}, not a {kinds[0].__name__}")
    return part


def _unlike(reason: str) -> InputError:
    return InputError(f"this model is like no Hugging Face family that paxlite knows: {reason}.")

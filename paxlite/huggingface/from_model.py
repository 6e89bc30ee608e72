"""The `Architecture` of one of our models, if it is made of parts that families have."""

import dataclasses
import inspect
from typing import TypeVar, cast

import flax.linen as nn
import jax

from paxlite.errors import InputError
from paxlite.huggingface.architecture import ACTIVATIONS, Architecture, Block, Latents, Mixture
from paxlite.huggingface.rope import SCALINGS
from paxlite.layers import Attention, DecoderBlock, Experts, FeedForward, LatentAttention, Rotary
from paxlite.layers.attention import SelfAttention
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.norms import OffsetRMSNorm
from paxlite.layers.positions import LearnedPositions

T = TypeVar("T")


def architecture_of(model: LanguageModel) -> Architecture:
    norm = _stock(model.norm, "NORM", nn.LayerNorm, nn.RMSNorm, OffsetRMSNorm)
    if not isinstance(norm, OffsetRMSNorm) and (
        not norm.use_scale or (norm.reduction_axes, norm.feature_axes) != (-1, -1)
    ):
        raise _unlike("its norms lack a scale, or go over other axes than the last")
    blocks = tuple(_block(model.block_at(i), model) for i in range(model.num_layers))
    positions = model.positions and _stock(model.positions, "its positions", LearnedPositions)
    balance_losses = (part.balance_loss for part, _ in model.parts if isinstance(part, Experts))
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
        balance_loss=next(balance_losses, 0.0),
    )


def _block(given: nn.Module, model: LanguageModel) -> Block:
    block = _stock(given, "BLOCK", DecoderBlock)
    attention = _stock(block.attention, "the block's attention", Attention, LatentAttention)
    experts = block.feed_forward if type(block.feed_forward) is Experts else None
    dense = experts.expert if experts else block.feed_forward
    feed_forward = _stock(dense, "the block's feed-forward layer", FeedForward)
    _check_norm("DecoderBlock.norm", block.norm, model)
    _check_norm("DecoderBlock.post_norm", block.post_norm, model)
    if (model.positions is None) == (attention.rotary is None):
        raise _unlike("it has both learned and rotary positions, or neither")
    if attention.rotary:
        rotary = _stock(attention.rotary, "its rotary embedding", Rotary)
        if rotary.scaling:
            _stock(rotary.scaling, "its rotary scaling", *(s.kind for s in SCALINGS.values()))
    heads, kv_heads, head_width = attention.head_shape(model.model_dims)
    common = Block(
        hidden=experts.expert_width if experts else feed_forward.hidden_dims,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        query_scale=head_width**-0.5,
        activation=_activation(feed_forward),
        gated=feed_forward.gated,
        rotary=attention.rotary,
        post_norm=bool(block.post_norm),
        feed_forward_bias=feed_forward.use_bias,
        mixture=_mixture(experts) if experts else None,
    )
    return _with_attention(common, attention, model)


def _with_attention(block: Block, attention: SelfAttention, model: LanguageModel) -> Block:
    if isinstance(attention, LatentAttention):
        return dataclasses.replace(block, latents=_from_fields(Latents, attention))
    assert isinstance(attention, Attention)
    qk_norm = nn.RMSNorm() if attention.qk_norm is True else attention.qk_norm
    _check_norm("Attention.qk_norm", qk_norm or None, model)
    return dataclasses.replace(
        block,
        query_scale=attention.query_scale or block.query_scale,
        window=attention.window,
        soft_cap=attention.soft_cap,
        qk_norm=bool(qk_norm),
        qkv_bias=attention.use_bias or attention.qkv_bias,
        out_bias=attention.use_bias,
    )


def _mixture(experts: Experts) -> Mixture:
    return _from_fields(Mixture, experts, router_bias=experts.bias_rate is not None).plainest()


def _from_fields(kind: type[T], layer: nn.Module, **given: object) -> T:
    names = (name for name in inspect.signature(kind).parameters if name not in given)
    return kind(**{name: getattr(layer, name) for name in names}, **given)


def _check_norm(name: str, norm: nn.Module | None, model: LanguageModel) -> None:
    if norm and norm != model.norm:
        raise _unlike(f"its norms differ, if only in epsilon. Set {name} = %NORM")


def _activation(feed_forward: FeedForward) -> tuple[str, bool]:
    function = getattr(feed_forward.activation, "func", feed_forward.activation)
    names = [name for name, _ in ACTIVATIONS.values() if getattr(jax.nn, name) is function]
    if not names:
        raise _unlike("its activation is none of gelu, relu and silu")
    return names[0], getattr(feed_forward.activation, "keywords", {}).get("approximate", True)


def _stock(part: object, what: str, *kinds: type[T]) -> T:
    if type(part) not in kinds:
        raise _unlike(f"{what} is a {type(part).__name__}, not a {kinds[0].__name__}")
    return cast(T, part)


def _unlike(reason: str) -> InputError:
    return InputError(f"this model is like no Hugging Face family that paxlite knows: {reason}.")

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxlite.layers import Attention, DecoderBlock, FeedForward, Rotary
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.norms import OffsetRMSNorm
from tests.plain import assert_close, largest_array, product_flops


def textbook(q, k, v, segment_ids, window=None, soft_cap=None, scale=None):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("btnh,bsnh->bnts", q, k) * (scale or q.shape[-1] ** -0.5)
    logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
    visible = jnp.tril(segment_ids[:, :, None] == segment_ids[:, None, :])
    visible = jnp.triu(visible, 1 - window) if window else visible
    weights = jax.nn.softmax(jnp.where(visible[:, None], logits, -jnp.inf))
    return jnp.einsum("bnts,bsnh->btnh", weights, v)


def inputs(length, heads=4, kv_heads=2):
    random = np.random.default_rng(length)
    qkv = [
        random.normal(size=(2, length, n, 8)).astype(np.float32)
        for n in (heads, kv_heads, kv_heads)
    ]
    segment_ids = np.sort(random.integers(1, 4, size=(2, length)), axis=1)
    segment_ids[1, length * 3 // 4 :] = 0
    return qkv, segment_ids


def value_and_gradients(kernel, qkv, segment_ids):
    context, pullback = jax.vjp(lambda *qkv: kernel(*qkv, segment_ids), *qkv)
    return context, pullback(jnp.cos(context))


@pytest.mark.parametrize(
    ("length", "block", "kv_heads"), [(1, 4, 4), (12, 4, 4), (13, 4, 2), (7, 128, 1)]
)
def test_blockwise_attention_is_the_textbook_formula(length, block, kv_heads):
    run, given = jax.jit(value_and_gradients, static_argnums=0), inputs(length, 4, kv_heads)
    assert_close(run(BlockwiseAttention(block), *given), run(textbook, *given), 1e-4)


@pytest.mark.parametrize(("window", "tiles"), [(1, 4), (5, 7), (6, 9), (99, 10)])
def test_a_window_hides_old_keys_and_skips_their_tiles(window, tiles):
    run, given = jax.jit(value_and_gradients, static_argnums=0), inputs(16)
    kernel = functools.partial(BlockwiseAttention(4), window=window)
    assert_close(run(kernel, *given), run(functools.partial(textbook, window=window), *given), 1e-4)
    assert product_flops(kernel, *given[0], given[1]) == tiles * 2 * (2 * 2 * 4 * 4 * 4 * 8)


def test_blockwise_attention_caps_its_logits():
    run, given = jax.jit(value_and_gradients, static_argnums=0), inputs(13)
    kernels = (BlockwiseAttention(4), textbook)
    assert_close(
        *(run(functools.partial(f, window=6, soft_cap=0.7), *given) for f in kernels), 1e-4
    )


def test_blockwise_attention_in_bfloat16_is_close():
    run, (qkv, segment_ids) = jax.jit(value_and_gradients, static_argnums=0), inputs(12)
    low = run(BlockwiseAttention(4), [x.astype(jnp.bfloat16) for x in qkv], segment_ids)
    assert {x.dtype.name for x in jax.tree.leaves(low)} == {"bfloat16"}
    assert_close(low, run(textbook, qkv, segment_ids), 0.03)


def test_memory_is_linear_in_the_length():
    both_passes = lambda *given: value_and_gradients(BlockwiseAttention(16), *given)
    assert largest_array(both_passes, *inputs(1024)) == 4 * largest_array(both_passes, *inputs(256))


def test_fused_projections_have_the_same_weights_and_results():
    x = jax.random.normal(jax.random.key(1), (2, 6, 16))
    results = []
    for fused in (False, True):
        layer = Attention(4, 2, use_bias=True, init_std=0.3, fused_qkv=fused, rotary=Rotary())
        variables = jax.tree.map(lambda w: w + 0.1, jax.jit(layer.init)(jax.random.key(0), x))
        loss = lambda variables, layer=layer: jnp.sin(layer.apply(variables, x)).sum()
        results.append(jax.jit(jax.value_and_grad(loss))(variables))
    assert_close(*results, 1e-4)


def rms_norm(x, scale):
    return x * scale / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def random_weights(layer, x):
    shapes = nn.meta.unbox(jax.eval_shape(layer.init, jax.random.key(0), x))["params"]
    random = np.random.default_rng(0)
    return jax.tree.map(lambda w: random.normal(0, 0.5, w.shape).astype(w.dtype), shapes)


@pytest.mark.parametrize(("qk_norm", "offset"), [(True, 0), (OffsetRMSNorm(), 1)])
def test_a_block_with_every_option_is_the_plain_formula(qk_norm, offset):
    attention = Attention(4, 2, rotary=Rotary(), qk_norm=qk_norm, query_scale=0.9, soft_cap=1.5)
    block = DecoderBlock(nn.RMSNorm(), attention, FeedForward(8), post_norm=OffsetRMSNorm())
    x = np.random.default_rng(1).normal(size=(2, 6, 16)).astype(np.float32)

    def plainly(weights, x):
        own, y = weights["attention"], rms_norm(x, weights["attention_norm"]["scale"])
        q, k, v = ((y @ own[n]["kernel"]).reshape(2, 6, -1, 4) for n in ("query", "key", "value"))
        q = Rotary()(rms_norm(q, offset + own["query_norm"]["scale"]), np.arange(6)[None])
        k = Rotary()(rms_norm(k, offset + own["key_norm"]["scale"]), np.arange(6)[None])
        context = textbook(q, k, v, np.ones((2, 6)), soft_cap=1.5, scale=0.9)
        y = context.reshape(x.shape) @ own["out"]["kernel"]
        x += rms_norm(y, 1 + weights["attention_post_norm"]["scale"])
        own, y = weights["feed_forward"], rms_norm(x, weights["feed_forward_norm"]["scale"])
        y = jax.nn.gelu(y @ own["up"]["kernel"]) @ own["down"]["kernel"]
        return x + rms_norm(y, 1 + weights["feed_forward_post_norm"]["scale"])

    def both_passes(function):
        loss = lambda weights, x: jnp.sin(function(weights, x)).sum()
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(random_weights(block, x), x)

    ours = both_passes(lambda weights, x: block.apply({"params": weights}, x))
    assert_close(ours, both_passes(plainly), 1e-4)


def test_the_offset_norm_starts_as_the_plain_one_and_adds_its_one_in_float32():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(64, 8)), jnp.bfloat16)
    weights = OffsetRMSNorm().init(jax.random.key(0), x)
    assert not weights["params"]["scale"].any()
    found = OffsetRMSNorm().apply({"params": {"scale": jnp.full(8, 0.003)}}, x)
    assert found.dtype == x.dtype
    assert (found == rms_norm(x.astype(jnp.float32), 1.003).astype(x.dtype)).all()


def test_rotary_is_a_complex_rotation():
    x = np.random.default_rng(0).normal(size=(1, 5, 1, 8)).astype(np.float32)
    positions = np.array([[0, 1, 2, 0, 9]])
    angles = positions[..., None, None] * 500.0 ** (-np.arange(0, 8, 2) / 8)
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    assert_close(Rotary(500.0)(x, positions), np.concatenate([turned.real, turned.imag], axis=-1))

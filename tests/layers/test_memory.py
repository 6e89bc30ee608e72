"""By the compiler's own figure, scratch grows as the length does, not as its square."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from paxlite import CheckpointPolicy
from paxlite.layers import Attention, DecoderBlock, FeedForward, Repeat, Rotary, loss
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.kernels import CudnnAttention
from tests import emulated_cudnn
from tests.layers.test_kernels import on_cpu

LENGTHS = 4096, 16384  # The layers are so narrow that one byte for each pair would be most of it.


def scratch_of_a_gradient(stack, length):
    x = jax.ShapeDtypeStruct((1, length, 16), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
    variables = nn.meta.unbox(jax.eval_shape(lambda x: stack.init(jax.random.key(0), x), x))

    def total(variables, x, ids):
        return stack.apply(variables, x, ids, ids).astype(jnp.float32).sum()

    compiled = jax.jit(jax.value_and_grad(total)).lower(variables, x, ids).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def block(kernel):
    attention = Attention(2, 1, rotary=Rotary(), kernel=kernel)
    return DecoderBlock(nn.RMSNorm(), attention, FeedForward(16))


@pytest.mark.parametrize(
    ("policy", "scan"),
    [
        (CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS, True),
        pytest.param(CheckpointPolicy.SAVE_EVERYTHING, True, marks=pytest.mark.slow),
        pytest.param(CheckpointPolicy.SAVE_NOTHING, False, marks=pytest.mark.slow),
    ],
)
def test_blockwise_layers(policy, scan):
    stack = Repeat(block(BlockwiseAttention()), 2, policy, scan)
    short, long = (scratch_of_a_gradient(stack, length) for length in LENGTHS)
    assert long <= 4.4 * short


def test_no_band_of_cudnns_mask_is_lifted_out_of_a_scan(monkeypatch):
    emulated_cudnn.install(monkeypatch)
    stack, ids = Repeat(block(CudnnAttention(band_size=64)), 2), jnp.ones((1, 256), jnp.int32)
    x = jnp.ones((1, 256, 16), jnp.bfloat16)
    variables = nn.meta.unbox(jax.eval_shape(stack.init, jax.random.key(0), x))
    with on_cpu(1, 1, 1, 1):
        traced = jax.make_jaxpr(lambda v: jax.vjp(stack.apply, v, x, ids, ids))(variables)
    assert "dot_product_attention" in str(traced)
    outside = [var.aval for eqn in traced.jaxpr.eqns for var in eqn.outvars]
    assert not [aval for aval in outside if aval.shape[-2:] in [(64, 64), (64, 256), (256, 256)]]


def test_the_loss_holds_one_slice_of_logits_at_any_length():
    def scratch(length):
        shape = jax.ShapeDtypeStruct
        table = shape((8, 4096), jnp.float32)
        part = (
            shape((1, length, 8), jnp.float32),
            shape((1, length), "i4"),
            shape((1, length), bool),
        )
        both = lambda w, part: loss.Objective(0.0).sums_and_gradients(
            lambda w, x: x @ w, w, part, 256, w
        )
        return jax.jit(both).lower(table, part).compile().memory_analysis().temp_size_in_bytes

    short, long = map(scratch, LENGTHS)
    assert long <= 1.1 * short

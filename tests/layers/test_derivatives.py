"""The layers that have a backward pass of their own, under JAX's other transformations."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxlite import CheckpointPolicy
from paxlite.layers import Attention, DecoderBlock, FeedForward, Pipeline, Repeat, Rotary
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.derivatives import with_backward
from paxlite.layers.linear import product
from tests.layers.test_attention import inputs, random_weights, textbook
from tests.plain import assert_close


def total(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


def of_each_row(function):
    return lambda x, matrix: jax.vmap(jax.jit(function), (1, None))(x, matrix)


TRANSFORMATIONS = {
    "forward": lambda f: jax.jacfwd(f, (0, 1)),
    "forward, by the matrix alone": lambda f: jax.jacfwd(f, 1),
    "forward over reverse": lambda f: jax.hessian(total(f), (0, 1)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(total(f), 1), (0, 1)),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(total(f), 1), (0, 1)),
    "reverse over vmap": lambda f: jax.grad(total(of_each_row(f)), (0, 1)),
    "forward over vmap": lambda f: jax.jacfwd(of_each_row(f), (0, 1)),
    "reverse over a batched tangent": lambda f: (
        lambda x, m: jax.grad(total(jax.vmap(lambda dx: jax.jvp(f, (x, m), (dx, m))[1])))(
            jnp.stack([x, 2 * x])
        )
    ),
    "a transposed batch of tangents": lambda f: (
        lambda x, m: jax.linear_transpose(
            jax.vmap(jax.linearize(f, x, m)[1], (0, None)), jnp.stack([x, x]), m
        )(jnp.stack([x @ m, jnp.cos(x @ m)]))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_the_product_has_every_derivative_of_a_plain_one(name):
    random, transform = np.random.default_rng(0), TRANSFORMATIONS[name]
    x, matrix = random.normal(size=(2, 3, 4)), random.normal(size=(4, 5))
    ours = functools.partial(product, dtype=jnp.float32)
    assert_close(*(jax.jit(transform(f))(x, matrix) for f in (ours, jnp.matmul)))


def test_reverse_mode_takes_the_given_backward_pass_and_forward_mode_does_not():
    square = with_backward(lambda x: (x * x, (x + 1,)), lambda kept, dy: [kept[1] * dy])
    assert (jax.grad(square)(3.0), jax.jvp(square, [3.0], [1.0])[1]) == (4, 6)


def test_a_matrix_that_is_not_differentiated_adds_nothing_to_keep():
    x, matrix = jnp.ones((2, 4)), jnp.ones((4, 5))
    _, pullback = jax.vjp(lambda x: product(x, matrix, x.dtype), x)
    assert [kept.shape for kept in jax.tree.leaves(pullback)].count(matrix.shape) == 1


def test_blockwise_attention_has_the_tangent_of_the_textbook_formula():
    qkv, segment_ids = inputs(13)

    def tangent(kernel):
        attend = lambda *qkv: kernel(*qkv, segment_ids, 6, soft_cap=2.0)
        return jax.jit(lambda qkv: jax.jvp(attend, qkv, [jnp.cos(x) for x in qkv]))(qkv)

    assert_close(tangent(BlockwiseAttention(4)), tangent(textbook), 1e-4)


@pytest.mark.slow
def test_a_nest_of_blocks_has_the_tangent_that_its_gradient_implies():
    attention = Attention(2, fused_qkv=True, rotary=Rotary())
    block = DecoderBlock(nn.RMSNorm(), attention, FeedForward(8, gated=True))
    nest = Pipeline(Repeat(block, 2), 2, 2, CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS)
    x = np.random.default_rng(1).normal(size=(2, 6, 8)).astype(np.float32)
    at = random_weights(nest, x), x
    along = jax.tree.map(np.cos, at)
    loss = total(lambda weights, x: nest.apply({"params": weights}, x))
    _, slope = jax.jit(functools.partial(jax.jvp, loss))(at, along)
    gradients = jax.jit(jax.grad(loss, (0, 1)))(*at)
    assert_close(slope, sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, along))), 1e-3)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxlite.checks import mesh as mesh_checks
from paxlite.errors import InputError
from paxlite.layers import LatentAttention, Rotary, remat
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.kernels import Problem
from paxlite.layers.positions import YarnScaling
from paxlite.policy import CheckpointPolicy
from tests import plain
from tests.layers.test_attention import random_weights, rms_norm, textbook

SIZES = {"key_value_rank": 6, "plain_dims": 3, "rotary_dims": 4, "value_dims": 5}
BINDINGS = {"DecoderBlock.attention": "@LatentAttention()"}
BINDINGS |= {f"LatentAttention.{name}": size for name, size in SIZES.items()}
X = np.random.default_rng(1).normal(size=(2, 6, 16)).astype(np.float32)
SEGMENT_IDS = np.array([[1, 1, 2, 2, 2, 2], [1, 1, 1, 1, 0, 0]])
POSITIONS = np.array([[0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 0, 0]])


def plainly(layer, weights, x, sharpening):
    def project(name, x):
        return x @ weights[name]["kernel"]

    def turned(x):
        halves = np.arange(4).reshape(2, 2)
        order = halves.T.ravel() if layer.interleaved else halves.ravel()
        return layer.rotary(x[..., order], POSITIONS)

    if layer.query_rank:
        q = project("query_up", rms_norm(project("query_down", x), weights["query_norm"]["scale"]))
    else:
        q = project("query", x)
    q, narrow = q.reshape(2, 6, 2, 7), project("key_value_down", x)
    latent = rms_norm(narrow[..., :6], weights["key_value_norm"]["scale"])
    wide = project("key_value_up", latent).reshape(2, 6, 2, -1)
    q = jnp.concatenate([q[..., :3], turned(q[..., 3:])], -1)
    k = jnp.concatenate([wide[..., :3], turned(narrow[:, :, None, 6:]).repeat(2, axis=2)], -1)
    context = textbook(q, k, wide[..., 3:], SEGMENT_IDS, scale=sharpening**2 / 7**0.5)
    return project("out", context.reshape(2, 6, -1))


@pytest.mark.parametrize(
    ("settings", "sharpening"),
    [
        ({"value_dims": 9}, 1),
        (
            {"query_rank": 5, "interleaved": True}
            | {"rotary": Rotary(50.0, YarnScaling(4, 2, mscale=0.7, mscale_all_dim=2))},
            1 + 0.2 * np.log(4),
        ),
    ],
)
def test_it_is_the_plain_formula(settings, sharpening):
    layer = LatentAttention(2, **SIZES | settings, kernel=BlockwiseAttention(4))

    def both_passes(function):
        loss = lambda weights, x: jnp.sin(function(weights, x)).sum()
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(random_weights(layer, X), X)

    ours = both_passes(lambda w, x: layer.apply({"params": w}, x, SEGMENT_IDS, POSITIONS))
    plain.assert_close(ours, both_passes(lambda w, x: plainly(layer, w, x, sharpening)), 1e-4)


@pytest.mark.parametrize("value_dims", [5, 9])
def test_its_kernel_is_checked_on_what_it_is_given_and_padding_is_not_counted(value_dims):
    given = []

    def kernel(q, k, v, segment_ids, window):
        given.append(Problem.of(q, k, window, None))
        assert q.shape == k.shape == v.shape
        return v

    layer = LatentAttention(2, **SIZES | {"value_dims": value_dims}, kernel=kernel)
    random_weights(layer, X)
    assert given == [layer.problem(6, 16, X.dtype)]
    assert layer.mixing_flops(6, 16) == 2 * 2 * (7 + value_dims) * 6 / 2


def test_a_policy_that_saves_the_products_computes_none_again():
    layer = LatentAttention(2, query_rank=5, **SIZES)

    def flops(policy):
        run = remat.checkpoint(lambda w, x: layer.apply({"params": w}, x), policy, False)
        gradient = jax.grad(lambda w, x: run(w, x).sum(), (0, 1))
        return plain.product_flops(gradient, random_weights(layer, X), X)

    least = flops(CheckpointPolicy.SAVE_EVERYTHING)
    assert flops(CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS) == least
    assert flops(CheckpointPolicy.SAVE_CONTEXT) > least


def test_heads_that_cannot_be_turned_or_shared_out_are_refused():
    with pytest.raises(InputError, match="rotary_dims is 3"):
        plain.experiment(**BINDINGS | {"LatentAttention.rotary_dims": 3})
    with pytest.raises(InputError, match="NUM_HEADS is 3, which the mesh's model axis, 2"):
        mesh_checks.check(plain.experiment(**BINDINGS, NUM_HEADS=3, ICI_MESH_SHAPE=[1, 1, 1, 2]), 2)

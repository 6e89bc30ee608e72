"""`Experts` against the plain formula: every expert on every token, and a loop for the choices."""

import fractions
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxlite.errors import InputError
from paxlite.hardware import mesh
from paxlite.layers import Experts, FeedForward, Pipeline, Repeat
from paxlite.layers.experts.tile_loop import TileLoop
from tests.plain import assert_close, product_flops

B, T, D, F = 4, 10, 8, 6
RANDOM = np.random.default_rng(0)
X, DY = RANDOM.standard_normal((2, B, T, D), np.float32)
IDS = (np.arange(T) < np.array([T, 0, 7, 1])[:, None]).astype(np.int32)  # One row is all padding.

PLAIN = FeedForward(F, init_std=0.5)
GATED = FeedForward(F, jax.nn.silu, gated=True, init_std=0.5)
layer = functools.partial(Experts, balance_loss=0.1, kernel=TileLoop((4,)))
LIKE_MIXTRAL = layer(GATED, 4, 2)
LIKE_DEEPSEEK = layer(
    *(GATED, 12, 3),
    scoring="sigmoid",
    routed_scale=2.5,
    num_groups=4,
    groups_per_token=2,
    shared_experts=2,
    bias_rate=0.0,
)
DROPPING = layer(PLAIN, 8, 2, hidden_dims=4, renormalise=False, capacity=1.2)


def weights_of(module, bias=None):
    weights = nn.meta.unbox(jax.jit(module.init)(jax.random.key(0), X)["params"])
    if module.bias_rate is not None:
        some = np.random.default_rng(1).normal(0, 0.2, module.num_experts)
        weights["router"]["bias"] = np.float32(some if bias is None else bias)
    return weights


def scores_of(module, weights, x):
    return getattr(jax.nn, module.scoring)(x @ weights["router"]["kernel"])


def choose(module, weights):
    """Which experts each token chooses, and which of them take it."""
    E, K = module.num_experts, module.experts_per_token
    scores = np.asarray(scores_of(module, weights, X) + weights["router"].get("bias", 0))
    chosen, taken = np.zeros((2, B, T, E))
    for b, t in zip(*np.nonzero(IDS), strict=True):
        groups = np.split(np.arange(E), module.num_groups)
        groups.sort(key=lambda group, own=scores[b, t]: -np.sort(own[group])[-2:].sum())
        allowed = np.concatenate(groups[: module.groups_per_token])
        share = fractions.Fraction(str(module.capacity or E)) * K * int(IDS[b].sum()) / E
        for expert in allowed[np.argsort(-scores[b, t, allowed])[:K]]:
            chosen[b, t, expert] = 1
            taken[b, t, expert] = taken[b, :, expert].sum() < math.ceil(share)
    return chosen, taken


def plain(module, chosen, taken, weights, x):
    def feed_forward(own):
        widen = lambda name: x[..., None, None, :] @ own[name]["kernel"]
        hidden = jax.nn.silu(widen("gate")) * widen("up") if "gate" in own else None
        hidden = jax.nn.gelu(widen("up")) if hidden is None else hidden
        return (hidden @ own["down"]["kernel"])[..., 0, :]

    scores = scores_of(module, weights, x)
    total = (scores * chosen).sum(-1, keepdims=True) + (1 - IDS[..., None])
    gates = module.routed_scale * scores * taken / (total if module.renormalise else 1)
    y = (gates[..., None] * feed_forward(weights)).sum(axis=2)
    y += feed_forward(weights["shared"])[:, :, 0] if module.shared_experts else 0

    tokens = np.maximum(IDS.sum(axis=1, keepdims=True), 1)
    mean = (IDS[..., None] * scores / scores.sum(-1, keepdims=True)).sum(axis=1) / tokens
    load = module.num_experts * chosen.sum(axis=1) / (module.experts_per_token * tokens)
    figures = {
        "balance": module.balance_loss * (load * mean).sum(axis=1, keepdims=True),
        "dropped": (chosen - taken).sum(axis=-1) / module.experts_per_token,
        "counts": chosen.sum(axis=1),
    }
    return y, figures


def ours(module, weights, x):
    y, sown = module.apply({"params": weights}, x, IDS, mutable=["losses", "metrics", "loads"])
    return y, {name: v for each in sown.values() for name, (v,) in each["router"].items()}


def values_and_gradients(function, weights):
    def minimised(weights, x):
        y, figures = function(weights, x)
        return (y * DY).sum() + figures["balance"].sum(), (y, figures)

    return jax.jit(jax.grad(minimised, (0, 1), has_aux=True))(weights, X)


@functools.cache
def expected(module, bias=None):
    weights = weights_of(module, bias)
    formula = functools.partial(plain, module, *choose(module, weights))
    return weights, jax.device_get(values_and_gradients(formula, weights))


def assert_as_plain(module, bias=None):
    weights, wanted = expected(module, bias)
    assert_close(values_and_gradients(functools.partial(ours, module), weights), wanted)
    return wanted[1][1]


@pytest.mark.parametrize("module", [LIKE_MIXTRAL, LIKE_DEEPSEEK, DROPPING])
def test_values_gradients_and_figures_are_the_plain_formulas(module):
    assert assert_as_plain(module)["dropped"].any() == bool(module.capacity)


def test_an_expert_may_have_no_tokens_or_all_of_them():
    counts = assert_as_plain(layer(PLAIN, 4, 1, renormalise=False, bias_rate=0), (0, 0, 9, 0))
    assert counts["counts"].sum(axis=0).tolist() == [0, 0, IDS.sum(), 0]


@pytest.mark.parametrize(
    ("module", "sizes"),
    [
        (LIKE_DEEPSEEK, {"data": 2, "expert": 2, "model": 2}),
        (DROPPING, {"expert": 4, "model": 2}),
        pytest.param(DROPPING, {"data": 2, "expert": 2}, marks=pytest.mark.slow),
        pytest.param(LIKE_MIXTRAL, {"expert": 8}, marks=pytest.mark.slow),  # It divides nothing.
    ],
)
def test_a_mesh_changes_nothing(module, sizes):
    expected(module, None)
    shape = mesh.Shape(**sizes)
    with jax.set_mesh(mesh.mesh_of(np.reshape(jax.devices()[: shape.size], shape))):
        assert_as_plain(module)


def test_an_even_routers_loss_is_its_weight():
    weights = weights_of(LIKE_MIXTRAL)
    weights["router"]["kernel"] *= 0
    figures = jax.jit(ours, static_argnums=0)(LIKE_MIXTRAL, weights, X)[1]
    np.testing.assert_allclose(figures["balance"][:, 0], [0.1, 0, 0.1, 0.1], rtol=1e-6)


def test_the_router_is_float32_among_bfloat16():
    weights, x = weights_of(LIKE_MIXTRAL), X.astype(jnp.bfloat16)
    run = jax.jit(ours, static_argnums=0)
    (y, figures), wide = (run(LIKE_MIXTRAL, weights, x) for x in (x, x.astype(np.float32)))
    assert y.dtype == jnp.bfloat16
    assert_close(figures, wide[1], 1e-6)
    assert_close(y, wide[0], 0.03)


def test_the_products_follow_the_tokens_and_not_the_experts():
    def beside_the_router(experts):
        module = layer(PLAIN, experts, 2)
        weights = nn.meta.unbox(jax.eval_shape(module.init, jax.random.key(0), X))
        return product_flops(module.apply, weights, X) - 2 * B * T * D * experts

    assert beside_the_router(4) == beside_the_router(64) == 2 * B * T * 2 * (2 * D * F)


@pytest.mark.slow
def test_it_can_be_differentiated_forward_and_twice():
    weights = weights_of(LIKE_MIXTRAL)
    formula = functools.partial(plain, LIKE_MIXTRAL, *choose(LIKE_MIXTRAL, weights))

    def derivatives(function):
        total = lambda weights, x: jnp.sin(function(weights, x)[0]).sum()
        steepness = lambda weights: jnp.square(jax.grad(total, 1)(weights, X)).sum()
        return jax.jvp(total, (weights, X), (weights, DY))[1], jax.grad(steepness)(weights)

    run = jax.jit(derivatives, static_argnums=0)
    assert_close(run(functools.partial(ours, LIKE_MIXTRAL)), run(formula), 1e-4)


@pytest.mark.slow
def test_it_runs_in_a_pipeline_as_in_a_repeat():
    repeat, pipeline = Repeat(DROPPING, 2), Pipeline(DROPPING, 2, num_microbatches=2)
    weights = nn.meta.unbox(jax.jit(repeat.init)(jax.random.key(0), X, IDS)["params"])
    run = lambda stack: stack.apply({"params": weights}, X, IDS, mutable=["losses", "loads"])
    assert_close(jax.jit(lambda: run(pipeline))(), jax.jit(lambda: run(repeat))())


@pytest.mark.parametrize("rows", [3, 50])
def test_the_tile_loop_takes_any_sizes(rows):
    random, kernel = np.random.default_rng(0), TileLoop((2, 5, 8))
    x, dy, w = (
        random.standard_normal(shape, np.float32) for shape in [(rows, D), (rows, F), (5, D, F)]
    )

    @jax.jit
    def products(x, dy, w, sizes):
        y, dx = kernel.multiply(x, w, sizes, False), kernel.multiply(dy, w, sizes, True)
        return y, dx, kernel.weight_gradient(x, dy, sizes)

    for _ in range(40):
        sizes = random.multinomial(rows, random.dirichlet(np.full(6, 0.3))).astype(np.int32)
        owner = np.eye(6, 5)[np.repeat(np.arange(6), sizes)]  # The last few rows are no one's.
        wanted = (
            np.einsum("re,ri,eio->ro", owner, x, w),
            np.einsum("re,ro,eio->ri", owner, dy, w),
            np.einsum("re,ri,ro->eio", owner, x, dy),
        )
        spoilt = lambda rows, owner=owner: np.where(owner.any(axis=1)[:, None], rows, np.nan)
        assert_close(products(spoilt(x), spoilt(dy), w, sizes[:5]), wanted)


def test_an_unknown_scoring_is_refused_from_python_too():
    module = Experts(FeedForward(8), num_experts=2, experts_per_token=1, scoring="Softmax")
    with pytest.raises(InputError, match="scoring is 'Softmax'"):
        module.init(jax.random.key(0), np.ones((1, 2, 4), np.float32))

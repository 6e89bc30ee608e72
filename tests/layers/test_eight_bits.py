"""`PRODUCT_DTYPE` against operands that are rounded in NumPy, and against the exact products."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxlite import jaxprs
from paxlite.hardware import mesh
from paxlite.layers import Attention, Experts, FeedForward, LatentAttention, eight_bits
from paxlite.layers.experts.tile_loop import TileLoop
from paxlite.layers.linear import product
from tests import plain, runs
from tests.layers.test_kernels import A100, H100, TPU
from tests.stages.test_contract import take_a_step

KINDS = ["float8", "int8"]
RANDOM = np.random.default_rng(0)
X, DY = RANDOM.standard_normal((2, 4, 8, 16), np.float32)
GATED = FeedForward(32, jax.nn.silu, gated=True, init_std=0.3)


def rounded(x, axis, kind):
    scale = np.abs(x).max(axis, keepdims=True) / np.float32({"float8": 448, "int8": 127}[kind])
    scaled = x / np.where(scale, scale, 1)
    values = scaled.round() if kind == "int8" else scaled.astype(jnp.float8_e4m3fn)
    return values.astype(np.float32) * scale


def both_passes(function, *args):
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, *pullback(DY)

    return jax.jit(run)(*args)


@pytest.fixture(params=[False, True], ids=["widened", "native"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(eight_bits, "target_has", lambda kind: request.param)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", KINDS)
def test_each_product_is_that_of_operands_rounded_along_its_sum(kind):
    w = RANDOM.standard_normal((16, 16), np.float32)
    sizes = np.float32([1, 0, 1e4, 1e-4])[:, None, None]  # No row's scale depends on another's.
    y, dx, dw = both_passes(lambda x, w: product(x, w, x.dtype, product_dtype=kind), X * sizes, w)
    x, dy = ((X * sizes).reshape(-1, 16), DY.reshape(-1, 16))
    wanted_y = (rounded(x, 1, kind) @ rounded(w, 0, kind)).reshape(y.shape)
    plain.assert_close(y / np.maximum(sizes, 1e-4), wanted_y / np.maximum(sizes, 1e-4))
    plain.assert_close(dx.reshape(-1, 16), rounded(dy, 1, kind) @ rounded(w, 1, kind).T)
    plain.assert_close(dw, rounded(x, 0, kind).T @ rounded(dy, 0, kind))


def with_dtype(layer, kind):
    if isinstance(layer, Experts):
        return dataclasses.replace(layer, expert=with_dtype(layer.expert, kind))
    return dataclasses.replace(layer, product_dtype=kind)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", plain.slow_but_the_last(KINDS))
def test_experts_are_near_the_exact_ones_in_both_modes(kind):
    layer = Experts(GATED, 4, 2, kernel=TileLoop((16,)))
    weights = {"params": nn.meta.unbox(jax.jit(layer.init)(jax.random.key(0), X)["params"])}

    def everything(layer):
        tangent = jax.jit(lambda x: jax.jvp(lambda x: layer.apply(weights, x), [x], [DY])[1])(X)
        return jax.tree.leaves([both_passes(layer.apply, weights, X), tangent])

    for found, exact in zip(everything(with_dtype(layer, kind)), everything(layer), strict=True):
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        assert 1e-3 < error < {"float8": 0.12, "int8": 0.03}[kind]


@pytest.mark.parametrize(
    ("layer", "device", "kind", "operands"),
    [
        (GATED, H100, "float8", "float8_e4m3fn"),
        (GATED, A100, "float8", "float32"),
        (Attention(2, fused_qkv=True), A100, "int8", "int8"),
        (LatentAttention(2, 8, 8, 4, 4, 4), H100, "int8", "int8"),
        (Experts(GATED, 4, 2, shared_experts=1), TPU, "int8", "int8"),
    ],
)
def test_hardware_that_has_such_products_is_given_eight_bits(layer, device, kind, operands):
    layer = with_dtype(layer, kind)
    weights = nn.meta.unbox(jax.eval_shape(layer.init, jax.random.key(0), X))
    with jax.sharding.use_abstract_mesh(mesh.mesh_of(np.full(mesh.Shape(), device))):
        traced = jax.make_jaxpr(jax.grad(lambda *a: layer.apply(*a).sum(), (0, 1)))(weights, X)
    products = [eqn for eqn, _ in jaxprs.equations(traced.jaxpr) if jaxprs.is_product(eqn)]
    is_routers = lambda eqn: eqn.params.get("precision") is not None
    projections = [eqn for eqn in products if not (jaxprs.is_batched(eqn) or is_routers(eqn))]
    assert {var.aval.dtype.name for eqn in projections for var in eqn.invars[:2]} == {operands}


@pytest.mark.slow
def test_the_layout_changes_only_the_rounding_of_the_weights_gradients():
    model = {"DecoderBlock.feed_forward": "@Experts()", "PRODUCT_DTYPE": "int8", "NUM_LAYERS": 2}
    layout = {"NUM_STAGES": 2, "NUM_MICROBATCHES": 2, "PIPELINE_SCHEDULE": "zero_bubble"}
    layout |= {"ICI_MESH_SHAPE": {"stage": 2, "expert": 2, "model": 2}, "SHARDING_TOLERANCE": 1}
    one, expected, *_ = take_a_step(plain.experiment(**model))
    many, found, *_ = take_a_step(plain.experiment(**model, **layout))
    plain.assert_close(many["loss"], one["loss"])
    plain.assert_close(found, expected, 0.03)
    plain.assert_close(found["embedding.table"], expected["embedding.table"], 1e-3)


@pytest.mark.slow
def test_it_can_be_turned_on_and_off_at_a_resume_and_a_cpu_warns(paxlite):
    eight_bits.warn_of_no_gain.cache_clear()
    for steps, kind in ((2, None), (4, "float8"), (6, None)):
        macros = {"MAX_STEPS": steps, "PRODUCT_DTYPE": kind, "NUM_LAYERS": 1, "NUM_STAGES": 1}
        status, _, log = paxlite(*runs.flags("run", EVAL_FILES=None, **macros))
        assert (status, log.count("no such products on 'cpu'")) == (0, bool(kind))
    assert [row["step"] for row in runs.history("run")] == [1, 2, 3, 4, 5, 6]


def test_a_plan_counts_on_a_gain_only_where_there_are_such_products(paxlite):
    def seconds(device, kind):
        given = [f"--gin.DEVICE_KIND='{device}'", f"--gin.PRODUCT_DTYPE={kind}", "--json"]
        sizes = ["--gin.NUM_LAYERS=8", "--gin.BATCH_SIZE=1", "--gin.VOCAB_SIZE=256"]
        plan = paxlite("plan", "--gin_file=llama3_8b.gin", *sizes, *given)[1]
        return json.loads(plan)["estimated_step_seconds"]

    assert 1.1 < seconds("TPU v5p", "float8") / seconds("TPU v5p", "int8") < 1.35

"""Which kernel the experts get, and each one's products, as far as a CPU can show them."""

import functools
import importlib
import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice

from paxlite.hardware import mesh
from paxlite.layers import Experts, FeedForward, choosing
from paxlite.layers.experts import kernels
from paxlite.layers.experts.kernels import MosaicGpuExperts, PlatformExperts, Problem, RaggedDot
from paxlite.layers.fused import tokamax_library
from tests.layers.test_kernels import A100, H100, TPU
from tests.plain import assert_close

MIXTRAL = Problem(4096, 14336, np.dtype(jnp.bfloat16))
ROWS = 150
# Empty experts, unused rows, and experts that begin in the middle of a tile.
LOADS = [(70, 0, 41), (0, ROWS, 0), (1, 128, 21), (0, 0, 0)]


@pytest.mark.parametrize(
    ("device", "changes", "has_tokamax", "name", "reason"),
    [
        (H100, {}, True, "mosaic_gpu", ""),
        (H100, {}, False, "tile_loop", 'pip install ".[cuda]"'),
        (H100, {"dtype": np.dtype("float32")}, True, "tile_loop", "needs FPROP_DTYPE"),
        (H100, {"hidden_dims": 96}, True, "tile_loop", "96, to be multiples of 64"),
        (A100, {}, True, "tile_loop", "needs a Hopper"),
        (TPU, {"hidden_dims": 96}, True, "ragged_dot", ""),
        (AbstractDevice("NC_v2", 1, "neuron"), {}, True, "tile_loop", ""),
    ],
)
def test_the_first_kernel_that_can_is_chosen(
    device, changes, has_tokamax, name, reason, monkeypatch
):
    monkeypatch.setattr(tokamax_library, "_is_installed", lambda: has_tokamax)
    choice = kernels.choose(PlatformExperts(), MIXTRAL._replace(**changes), device)
    assert (choice.name, bool(choice.passed_over)) == (name, bool(reason))
    assert reason in str(choice)


def traced_gradient(device, **sizes):
    layer, x = Experts(FeedForward(16, gated=True), 4, 2), jnp.zeros((2, 8, 8))
    weights = nn.meta.unbox(jax.eval_shape(layer.init, jax.random.key(0), x))
    with jax.sharding.use_abstract_mesh(mesh.mesh_of(np.full(mesh.Shape(**sizes), device))):
        return jax.jit(jax.grad(lambda *a: layer.apply(*a).sum(), (0, 1))).trace(weights, x)


@pytest.mark.parametrize("sizes", [{}, {"expert": 2, "model": 2}])
def test_on_a_tpu_every_product_is_one_instruction(sizes):
    text = traced_gradient(TPU, **sizes).lower(lowering_platforms=("tpu",)).as_text()
    # Each of three matrices has three products, but the gradients do not need the layer's result.
    assert (text.count("#chlo.ragged_dot<"), "stablehlo.while" in text) == (8, False)


def test_falling_back_to_the_tile_loop_warns_once(caplog, monkeypatch):
    monkeypatch.setattr(choosing.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(choosing.logger, "propagate", False)
    choosing._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, choosing.logger.name):
        assert all("TileLoop" in str(traced_gradient(A100).jaxpr) for _ in range(2))
    (message,) = caplog.messages
    assert "The experts fall back" in message
    assert "mosaic_gpu needs a Hopper GPU" in message


def assert_as_plain(kernel, dtype, tolerance):
    random = np.random.default_rng(0)
    shapes = (ROWS, 64), (ROWS, 192), (3, 64, 192)
    x, dy, w = (random.standard_normal(shape).astype(dtype) for shape in shapes)

    @jax.jit
    def products(x, dy, w, sizes):
        y, dx = kernel.multiply(x, w, sizes, False), kernel.multiply(dy, w, sizes, True)
        return y, dx, kernel.weight_gradient(x, dy, sizes)

    plain = lambda axes, *arrays: np.einsum(axes, *map(np.float32, arrays), optimize=True)
    for sizes in LOADS:
        owner = np.eye(4, 3)[np.repeat(np.arange(4), [*sizes, ROWS - sum(sizes)])]
        wanted = (
            plain("re,ri,eio->ro", owner, x, w),
            plain("re,ro,eio->ri", owner, dy, w),
            plain("re,ri,ro->eio", owner, x, dy),
        )
        spoilt = functools.partial(jnp.where, ~owner.any(axis=1, keepdims=True), jnp.nan)
        found = products(spoilt(x), spoilt(dy), w, np.int32(sizes))
        assert {each.dtype for each in found} == {np.dtype(dtype)}
        assert_close(found, wanted, tolerance)


def test_jaxs_grouped_product_gives_the_plain_formulas():
    assert_as_plain(RaggedDot(), np.float32, 1e-5)


@pytest.mark.compiler
def test_tokamaxs_kernel_gives_the_plain_formulas_when_interpreted(monkeypatch):
    """JAX's interpreter runs the Hopper kernel itself, and fills unwritten memory with NaN."""
    tokamax = pytest.importorskip("tokamax")
    interpreter = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.params")
    monkeypatch.setattr("tokamax._src.gpu_utils._compute_capability", lambda device=None: 9.0)
    real = tokamax.ragged_dot_general  # It takes any device that is not NVIDIA's for a TPU.
    for_a_gpu = lambda *a, **named: real(*a, **named | {"implementation": "mosaic_gpu"})
    monkeypatch.setattr(tokamax, "ragged_dot_general", for_a_gpu)
    with interpreter.force_gpu_interpret_mode():
        assert_as_plain(MosaicGpuExperts(), jnp.bfloat16, 0.01)

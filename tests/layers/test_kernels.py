import functools
import importlib.util
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice

from paxlite import CheckpointPolicy, jaxprs
from paxlite.errors import InputError
from paxlite.hardware import mesh
from paxlite.layers import choosing, kernels, remat
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.fused import mosaic_gpu, stand_in, tokamax_library
from paxlite.layers.fused.kernel import first_keys
from paxlite.layers.kernels import CudnnAttention, PlatformAttention, Problem, SplashAttention
from tests import emulated_cudnn, plain, user_code
from tests.layers.test_attention import inputs, textbook, value_and_gradients

H100, A100 = (AbstractDevice(f"NVIDIA {kind}", 1, "gpu") for kind in ("H100", "A100-SXM4-80GB"))
TPU = AbstractDevice("TPU v5 lite", 1, "tpu")
LLAMA = Problem(8192, 32, 8, 128, np.dtype(jnp.bfloat16), None)
run = jax.jit(value_and_gradients, static_argnums=0)


def on_cpu(*shape):
    whole = mesh.Shape(*shape[:3], model=shape[3])
    grid = np.array(jax.devices()[: whole.size]).reshape(whole)
    return jax.set_mesh(mesh.mesh_of(grid))


def on(device):
    return jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device)
    )


@pytest.mark.parametrize(
    ("device", "changes", "has_tokamax", "name", "reason"),
    [
        (H100, {}, True, "mosaic_gpu", ""),
        (H100, {"window": 100, "length": 999}, True, "mosaic_gpu", ""),
        (H100, {}, False, "cudnn", 'pip install ".[cuda]"'),
        (A100, {}, True, "cudnn", "needs a Hopper"),
        (A100, {"width": 256}, True, "blockwise", "DIMS_PER_HEAD, 256, to be a multiple of 8 up"),
        (A100, {"length": 999}, True, "blockwise", "MAX_SEQ_LEN, 999"),
        (H100, {"dtype": np.dtype("float32")}, True, "blockwise", "cudnn needs FPROP_DTYPE"),
        (AbstractDevice("AMD Instinct MI300X", 1, "gpu"), {}, True, "blockwise", "an NVIDIA GPU"),
        (H100, {"soft_cap": 50.0}, True, "mosaic_gpu", ""),
        (A100, {"soft_cap": 50.0}, True, "blockwise", "cudnn needs Attention.soft_cap to be None"),
        (TPU, {"soft_cap": 50.0}, True, "splash", ""),
        (TPU, {}, True, "splash", ""),
        (TPU, {"length": 12}, True, "blockwise", "splash needs MAX_SEQ_LEN, 12,"),
        (AbstractDevice("NC_v2", 1, "neuron"), {}, True, "blockwise", ""),
    ],
)
def test_the_first_kernel_that_can_is_chosen(
    device, changes, has_tokamax, name, reason, monkeypatch
):
    monkeypatch.setattr(tokamax_library, "_is_installed", lambda: has_tokamax)
    choice = kernels.choose(PlatformAttention(), LLAMA._replace(**changes), device)
    assert (choice.name, bool(choice.passed_over)) == (name, bool(reason))
    assert reason in str(choice)


@pytest.mark.parametrize("device", [TPU, H100], ids=["tpu", "gpu"])
def test_falling_back_to_blockwise_warns_once(device, caplog, monkeypatch):
    monkeypatch.setattr(choosing.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(choosing.logger, "propagate", False)
    choosing._warn_once.cache_clear()
    qkv, segment_ids = inputs(12)
    trace = lambda kernel: str(jax.make_jaxpr(lambda: kernel(*qkv, segment_ids, None))())
    with on(device), caplog.at_level(logging.WARNING, choosing.logger.name):
        traces = [trace(PlatformAttention()) for _ in range(2)]
        assert traces == [trace(BlockwiseAttention())] * 2
    (message,) = caplog.messages
    assert "can take most of a step. To get a fused one" in message


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (SplashAttention(128), {"window": 100}),
        pytest.param(
            SplashAttention(128), {"window": 100, "soft_cap": 0.7}, marks=pytest.mark.slow
        ),
        pytest.param(
            SplashAttention(128, fused_backward=True), {"window": None}, marks=pytest.mark.slow
        ),
    ],
)
def test_splash_is_the_textbook_formula_on_packed_rows_with_grouped_queries(kernel, options):
    with on_cpu(1, 1, 2, 2):
        splash = run(functools.partial(kernel, **options), *inputs(256))
    plain.assert_close(splash, run(functools.partial(textbook, **options), *inputs(256)), 1e-4)


def test_splash_computes_a_large_block_in_parts():
    sizes = SplashAttention(2048)._blocks(3072)
    assert (sizes["block_q"], sizes["block_kv"], sizes["block_kv_compute"]) == (1536, 1536, 512)


@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        (CudnnAttention(), None),
        (CudnnAttention(band_size=6), None),
        (CudnnAttention(band_size=4), 5),
        (CudnnAttention(packed=False), 5),
    ],
    ids=["one mask", "bands", "bands and a window", "no mask"],
)
def test_cudnn_is_the_textbook_formula_under_vmap(kernel, window, monkeypatch):
    emulated_cudnn.install(monkeypatch)
    qkv, segment_ids = inputs(16)
    qkv = [x.astype(jnp.bfloat16) for x in qkv]
    segment_ids = segment_ids if kernel.packed else np.ones_like(segment_ids)

    def as_two_replicas(*arrays):
        by_replica = jax.vmap(functools.partial(kernel, window=window))
        return by_replica(*(x[:, None] for x in arrays))[:, 0]

    with on_cpu(1, 1, 1, 2):
        assert "dot_product_attention" in str(jax.make_jaxpr(as_two_replicas)(*qkv, segment_ids))
        found = run(as_two_replicas, qkv, segment_ids)
    exact = [x.astype(np.float32) for x in qkv]
    plain.assert_close(
        found, run(functools.partial(textbook, window=window), exact, segment_ids), 0.02
    )


def test_cudnn_leaves_a_cap_to_its_fallback(monkeypatch):
    emulated_cudnn.install(monkeypatch)
    qkv, segment_ids = inputs(16)
    qkv = [x.astype(jnp.bfloat16) for x in qkv]
    capped = lambda kernel: functools.partial(kernel, window=None, soft_cap=0.7)
    with on_cpu(1, 1, 1, 1):
        found = run(capped(CudnnAttention()), qkv, segment_ids)
    exact = [x.astype(np.float32) for x in qkv]
    plain.assert_close(found, run(capped(textbook), exact, segment_ids), 0.03)


def swallows_keywords(*arguments, **keywords):
    return user_code.plain_kernel(*arguments)


@pytest.mark.parametrize("own", [user_code.plain_kernel, swallows_keywords])
def test_a_kernel_that_declares_no_cap_is_refused_one(own):
    qkv, segment_ids = inputs(16)
    message = f"soft_cap is 50, but the attention kernel {own.__name__} has no parameter soft_cap"
    for kernel in (PlatformAttention(other=own), CudnnAttention(fallback=own)):
        with pytest.raises(InputError, match=message):
            kernel(*qkv, segment_ids, None, soft_cap=50.0)
    with pytest.raises(InputError, match=message):
        kernels.choose(PlatformAttention(tpu=own), LLAMA._replace(soft_cap=50.0), TPU)


@pytest.mark.compiler
@pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="It needs the cuda extra.")
@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (5, None), (5, 0.7)])
def test_tokamax_is_given_the_right_mask_and_cap(window, soft_cap):
    """Its plain attention takes the options that its kernel does."""
    from tokamax._src.ops.attention import base

    def by_tokamax(q, k, v, segment_ids):
        options = mosaic_gpu.options(first_keys(segment_ids, window), soft_cap)
        return base.DotProductAttention()(q, k, v, **options)

    expected = run(functools.partial(textbook, window=window, soft_cap=soft_cap), *inputs(16))
    plain.assert_close(run(by_tokamax, *inputs(16)), expected, 1e-4)


@pytest.mark.parametrize("window", [None, 1, 5])
def test_first_keys_say_what_a_mask_would(window):
    _, segment_ids = inputs(16)
    visible = np.tril(segment_ids[:, :, None] == segment_ids[:, None, :])
    visible = np.triu(visible, 1 - window) if window else visible
    np.testing.assert_array_equal(
        jax.jit(first_keys, static_argnums=1)(segment_ids, window), visible.argmax(-1)
    )


@pytest.mark.parametrize(
    ("device", "primitive"),
    [(TPU, "pallas_call"), (H100, "ffi_call"), (A100, "ffi_call")],
    ids=["splash", "mosaic_gpu", "cudnn"],
)
def test_a_kernel_runs_once_and_offloads_its_result_alone(device, primitive, monkeypatch):
    monkeypatch.setattr(tokamax_library, "_is_installed", lambda: True)
    qkv, segment_ids = inputs(256)
    qkv = [x.astype(jnp.bfloat16) for x in qkv]
    layer = lambda qkv, x: PlatformAttention()(x, *qkv[1:], segment_ids, None)
    layer = remat.checkpoint(layer, CheckpointPolicy.OFFLOAD_ATTENTION, fills_scan=False)
    with on(device), stand_in.in_use():
        both = jax.jit(jax.value_and_grad(lambda qkv: layer(qkv, qkv[0]).sum())).trace(qkv).jaxpr
        forward = jax.make_jaxpr(lambda x: jax.vjp(layer, qkv, x))(qkv[0])
    calls = sum(eqn.primitive.name == primitive for eqn in needed(both.jaxpr))
    assert calls == (3 if device is TPU else 2)  # Splash has two backward kernels.
    on_host = [a.size for a in forward.out_avals if a.memory_space is jax.memory.Space.Host]
    assert on_host == [qkv[0].size]
    assert max(a.size for a in forward.out_avals) == qkv[0].size


def needed(jaxpr):
    """Its equations at any depth, without those whose results nothing uses."""
    jaxpr, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from needed(jaxprs.opened(inner)[0])

"""Runs cuDNN's two calls on the CPU, in plain arithmetic. All that JAX puts round them is real."""

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from paxlite.hardware import accelerators


def install(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92200)
    monkeypatch.setattr(accelerators, "cuda_generation", lambda device: 8)


def _logits(q, k, bias, *, scale, mask_type, sliding_window_length, variadic_args, **others):
    logits = scale * jnp.einsum("btnh,bsnh->bnts", q, k)
    if variadic_args[0]:
        assert bias.shape == (len(q), 1, *logits.shape[2:])
        logits += bias
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    if mask_type is cudnn.MaskType.CAUSAL:
        logits = jnp.where(distance >= 0, logits, -jnp.inf)
    return jnp.where(distance < (sliding_window_length or jnp.inf), logits, -jnp.inf)


def _in_float32(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return (x.astype(jnp.float32) for x in (q, k, v))


def _forward(query, key, value, bias, *unused, is_training, **options):
    q, k, v = _in_float32(query, key, value)
    logits = _logits(q, k, bias, **options)
    peak = logits.max(axis=-1)
    log_total = peak + jnp.log(jnp.exp(logits - peak[..., None]).sum(axis=-1))
    context = jnp.einsum("bnts,bsnh->btnh", jnp.exp(logits - log_total[..., None]), v)
    return [context.astype(query.dtype), log_total][: 1 + is_training]


def _backward(query, key, value, bias, *rest, **options):
    """As cuDNN does, it trusts the statistics and the result that it is given."""
    log_total, context, d_context = (x.astype(jnp.float32) for x in rest[6:9])
    q, k, v = _in_float32(query, key, value)
    weights = jnp.exp(_logits(q, k, bias, **options) - log_total[..., None])
    mean = jnp.einsum("btnh,btnh->bnt", context, d_context)[..., None]
    d_logits = options["scale"] * weights * (jnp.einsum("btnh,bsnh->bnts", d_context, v) - mean)
    shared = lambda x: x.reshape(*key.shape[:3], -1, key.shape[3]).sum(axis=3)
    dq = jnp.einsum("bnts,bsnh->btnh", d_logits, k)
    dk = shared(jnp.einsum("bnts,btnh->bsnh", d_logits, q))
    dv = shared(jnp.einsum("bnts,btnh->bsnh", weights, d_context))
    gradients = [x.astype(query.dtype) for x in (dq, dk, dv)]
    return gradients + [jnp.zeros_like(bias)] * options["variadic_args"][1]


mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")

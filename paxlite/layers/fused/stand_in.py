"""Takes a GPU kernel's place in a program that is only traced, for its shapes.

Tracing the real ones needs NVIDIA's libraries, and a plan must do without those.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from paxlite.trees import Tree

_wanted = contextvars.ContextVar("stand_in", default=False)


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def is_in_use() -> bool:
    return _wanted.get()


@jax.custom_vjp
def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
    """It reads, writes and keeps what a fused kernel does, and cannot run."""
    return _forward(q, k, v, mask)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> Tree:
    B, T, N, _ = q.shape
    log_total = jax.ShapeDtypeStruct((B, N, T), jnp.float32)
    context, statistics = _opaque([q, log_total], q, k, v, mask)
    return context, (q, k, v, mask, context, statistics)


def _backward(residuals: Tree, d_context: jax.Array) -> tuple[Tree, ...]:
    q, k, v, *_ = residuals
    return *_opaque([q, k, v], *residuals, d_context), None


attend.defvjp(_forward, _backward)


def _opaque(like: list[Tree], *operands: jax.Array | None) -> Tree:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    call = jax.ffi.ffi_call("stand_in", shapes, vmap_method="expand_dims")
    return call(*jax.tree.leaves(operands))

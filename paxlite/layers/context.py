"""Attention where the mesh's `context` axis has cut the rows along their length.

An all-to-all gives each device the whole length of fewer heads, and another undoes that. So a
kernel sees whole rows, and its masks, windows and packing are those of one device.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from paxlite.hardware import sharding
from paxlite.hardware.sharding import BY_HEADS, BY_LENGTH
from paxlite.layers.derivatives import with_transpose

_LENGTH, _HEADS = 1, 2  # The arrays' axes.


def on_whole_rows(
    attend: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKH: jax.Array,
) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh().shape
    parts, (_, length, heads, _) = mesh.get("context", 1), q_BTNH.shape
    ways = parts * mesh.get("model", 1)
    if parts == 1 or length % parts or heads % ways:
        return attend(q_BTNH, k_BTKH, v_BTKH)
    repeats = shared_kv_heads(k_BTKH.shape[_HEADS], ways) // k_BTKH.shape[_HEADS]
    qkv = q_BTNH, *(jnp.repeat(x, repeats, _HEADS) for x in (k_BTKH, v_BTKH))
    to_heads = with_transpose(_to_heads, _to_length)
    context_BTNH = attend(*(to_heads(x, None) for x in qkv))
    return with_transpose(_to_length, _to_heads)(context_BTNH, None)


def shared_kv_heads(kv_heads: int, ways: int) -> int:
    """How many there are once they are repeated, so that each of `ways` devices has whole ones."""
    return math.lcm(kv_heads, ways)


def _to_heads(x_BTNH: jax.Array, _: None) -> jax.Array:
    return _exchanged(x_BTNH, BY_LENGTH, BY_HEADS, split_axis=_HEADS, concat_axis=_LENGTH)


def _to_length(x_BTNH: jax.Array, _: None) -> jax.Array:
    return _exchanged(x_BTNH, BY_HEADS, BY_LENGTH, split_axis=_LENGTH, concat_axis=_HEADS)


def _exchanged(
    x: jax.Array, before: sharding.Names, after: sharding.Names, split_axis: int, concat_axis: int
) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh().shape
    spec = functools.partial(sharding.partition_spec, x.shape, mesh_shape=mesh)
    exchange = lambda x: jax.lax.all_to_all(x, "context", split_axis, concat_axis, tiled=True)
    return sharding.on_each_device(exchange, (spec(before),), spec(after))(x)

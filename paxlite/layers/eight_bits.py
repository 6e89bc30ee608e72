"""Operands of eight bits for a matrix product.

Each is scaled by its present largest magnitude, so there is no state. A scale can come out of a sum
only if it is the same all along it, so it is taken over just the axes that the product sums over.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from paxlite.hardware import accelerators
from paxlite.layers import choosing

logger = logging.getLogger(__name__)

ProductDtype = Literal["float8", "int8"]

_DTYPES = {"float8": jnp.float8_e4m3fn, "int8": jnp.int8}
_LARGEST = {"float8": 448, "int8": 127}
_TINY = 1e-30  # The least magnitude that is scaled up, so that zeros stay zeros.


class Scaled(NamedTuple):
    """It stands for `values * scale`."""

    values: jax.Array
    scale: jax.Array  # In float32, without the axes that are summed over.


def rounded(
    x: jax.Array,
    summed: Sequence[int],
    kind: ProductDtype,
    is_native: bool,
    split_over: str | None = None,
) -> Scaled:
    """`x` for a product that sums over the axes `summed`.

    Args:
        is_native: whether the product takes eight bits. If not, it gets the same values in the
            dtype of `x`, which holds them exactly.
        split_over: within a `shard_map`, the mesh axis that has the rest of the summed axes.
    """
    largest = jnp.abs(x).max(axis=summed).astype(jnp.float32)
    if split_over:
        largest = jax.lax.pmax(largest, split_over)
    scale = jnp.maximum(largest, _TINY) / _LARGEST[kind]
    scaled = x / jnp.expand_dims(scale, summed)
    values = (jnp.round(scaled) if kind == "int8" else scaled).astype(_DTYPES[kind])
    return Scaled(values if is_native else values.astype(x.dtype), scale)


def tensordot(
    a: jax.Array, b: jax.Array, axes: Sequence[Sequence[int]], kind: ProductDtype, dtype: DTypeLike
) -> jax.Array:
    """`jnp.tensordot`, as `dtype`. `b` has one axis beside the summed ones."""
    is_native = target_has(kind)
    left, right = rounded(a, axes[0], kind, is_native), rounded(b, axes[1], kind, is_native)
    # Devices add their sums up before they are scaled. Those of int8 must have 32 bits for that.
    wide = {"float8": dtype, "int8": np.int32}[kind] if is_native else np.float32
    sums = jnp.tensordot(left.values, right.values, axes, preferred_element_type=wide)
    return (sums * left.scale[..., None] * right.scale).astype(dtype)


def sums_dtype(operands: DTypeLike) -> np.dtype:
    """What a product of such operands gives."""
    dtype = np.dtype(operands)
    if dtype.itemsize > 1:
        return dtype
    return np.dtype(np.int32 if dtype == np.int8 else np.float32)


def target_has(kind: ProductDtype) -> bool:
    """Whether the device that a layer is traced for has such products. If not, it warns."""
    if not (device := choosing.target()):
        return False
    accelerator = accelerators.find(device.device_kind)
    if accelerator and kind in accelerator.eight_bits:
        return True
    warn_of_no_gain(kind, f"paxlite knows of no such products on {device.device_kind!r}")
    return False


@functools.cache
def warn_of_no_gain(kind: ProductDtype, reason: str) -> None:
    logger.warning(
        "PRODUCT_DTYPE is %r, but %s. The operands are rounded to eight bits there and multiplied "
        "in FPROP_DTYPE, which is slower than PRODUCT_DTYPE = None.",
        kind,
        reason,
    )

"""The grouped product as one call of a library, and JAX's own, which is a kernel on a TPU."""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import RaggedDotDimensionNumbers
from jax.sharding import AbstractDevice

from paxlite.layers.choosing import AcceleratorKernel
from paxlite.layers.eight_bits import sums_dtype
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.tile_loop import ON_AN_ACCELERATOR

# The axes that are summed over, the one that is cut into groups, and the matrices' expert axis.
_PLAIN = RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_TRANSPOSED = RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
_OVER_ROWS = RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


class Problem(NamedTuple):
    """One device's part of an expert's matrix, which is used both ways round."""

    model_dims: int
    hidden_dims: int
    dtype: np.dtype


class RaggedKernel(AcceleratorKernel, GroupedKernel):
    """Made of a function that is like `lax.ragged_dot_general`.

    Such a function is not trusted with the rows past the last group. Tokamax's leaves them
    unwritten in a result, and multiplies them by zero in a gradient, where a NaN would spread.
    """

    fallback: GroupedKernel

    @abc.abstractmethod
    def ragged_dot(
        self, a: jax.Array, b: jax.Array, sizes_E: jax.Array, axes: RaggedDotDimensionNumbers
    ) -> jax.Array: ...

    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        y_RO = self.ragged_dot(x_RI, w, sizes_E, _TRANSPOSED if transposed else _PLAIN)
        return _used(y_RO[: len(x_RI)], sizes_E)

    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        return self.ragged_dot(_used(x_RI, sizes_E), _used(dy_RO, sizes_E), sizes_E, _OVER_ROWS)


@dataclasses.dataclass(frozen=True)
class RaggedDot(RaggedKernel):
    fallback: GroupedKernel = ON_AN_ACCELERATOR

    name = "ragged_dot"

    def obstacle(self, problem: Problem, device: AbstractDevice) -> str | None:
        # Elsewhere, XLA multiplies every row by every expert's matrix.
        return None if device.platform == "tpu" else "needs a TPU"

    def ragged_dot(
        self, a: jax.Array, b: jax.Array, sizes_E: jax.Array, axes: RaggedDotDimensionNumbers
    ) -> jax.Array:
        return jax.lax.ragged_dot_general(
            a, b, sizes_E, axes, preferred_element_type=sums_dtype(a.dtype)
        )


def _used(rows: jax.Array, sizes_E: jax.Array) -> jax.Array:
    """With zeros past the last expert's rows."""
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes_E.sum(), rows, 0)

"""The grouped product on Hopper, by Tokamax's Mosaic GPU kernel.

On Ampere and Blackwell, Tokamax has no such kernel for the weights' gradient.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import RaggedDotDimensionNumbers
from jax.sharding import AbstractDevice

from paxlite.hardware import accelerators
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.ragged import Problem, RaggedKernel
from paxlite.layers.experts.tile_loop import ON_AN_ACCELERATOR
from paxlite.layers.fused import tokamax_library

_TILE = 64  # The kernel fetches 128 bytes of a row at a time, and it transposes some operands.


@dataclasses.dataclass(frozen=True)
class MosaicGpuExperts(RaggedKernel):
    fallback: GroupedKernel = ON_AN_ACCELERATOR

    name = "mosaic_gpu"
    takes_eight_bits = False  # On Hopper, Tokamax widens such rows again before it multiplies.

    def obstacle(self, problem: Problem, device: AbstractDevice) -> str | None:
        if accelerators.cuda_generation(device) != 9:
            return "needs a Hopper GPU"
        if problem.dtype != jnp.bfloat16:
            return "needs FPROP_DTYPE 'bfloat16'"
        if problem.model_dims % _TILE or problem.hidden_dims % _TILE:
            return (
                f"needs MODEL_DIMS, {problem.model_dims}, and an expert's width on one device, "
                f"{problem.hidden_dims}, to be multiples of {_TILE}"
            )
        return tokamax_library.obstacle()

    def ragged_dot(
        self, a: jax.Array, b: jax.Array, sizes_E: jax.Array, axes: RaggedDotDimensionNumbers
    ) -> jax.Array:
        import tokamax

        tokamax_library.quieten()
        a = _in_whole_tiles(a)
        b = _as_stored(b) if axes.rhs_group_dimensions else _in_whole_tiles(b)
        # Given one implementation, it raises where it would otherwise go on to XLA's dense form.
        return tokamax.ragged_dot_general(
            a, b, sizes_E, axes, precision="default", implementation="mosaic"
        )


def _in_whole_tiles(rows: jax.Array) -> jax.Array:
    return jnp.pad(rows, ((0, -len(rows) % _TILE), (0, 0)))


def _as_stored(matrices: jax.Array) -> jax.Array:
    """Tokamax transposes by copying. Else XLA makes the copy before a scan, of all its layers."""
    return with_layout_constraint(matrices, Layout(major_to_minor=(0, 1, 2)))

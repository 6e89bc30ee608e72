"""The grouped product on any device, as loops of plain products over tiles of rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxlite.errors import InputError, Size
from paxlite.layers.experts.grouped import GroupedKernel


class _Tile(NamedTuple):
    """Neighbouring rows, among which are some of one expert's."""

    expert: jax.Array
    first: jax.Array
    is_own_R1: jax.Array

    def of(self, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(
            rows, self.first, len(self.is_own_R1), allow_negative_indices=False
        )


@dataclasses.dataclass(frozen=True)
class TileLoop(GroupedKernel):
    """An expert's rows fill tiles of the largest size, and the rest take the least that holds them.

    A small tile multiplies slowly, and a large one is partly wasted. Each size is compiled apart.
    """

    tile_sizes: tuple[Size, ...] = (32, 64, 128)

    name = "tile_loop"

    def __post_init__(self) -> None:
        if not self.tile_sizes:
            raise InputError("TileLoop.tile_sizes is []. Give one size or more, such as [128].")

    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        def write(y_RO: jax.Array, tile: _Tile) -> jax.Array:
            product = jnp.tensordot(tile.of(x_RI), w[tile.expert], (1, int(transposed)))
            own = jnp.where(tile.is_own_R1, product, tile.of(y_RO))
            return jax.lax.dynamic_update_slice_in_dim(
                y_RO, own, tile.first, 0, allow_negative_indices=False
            )

        zeros = jnp.zeros((len(x_RI), w.shape[1 if transposed else 2]), x_RI.dtype)
        return self._over_tiles(write, zeros, sizes_E, len(x_RI))

    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        def add(dw_EIO: jax.Array, tile: _Tile) -> jax.Array:
            x, dy = (jnp.where(tile.is_own_R1, tile.of(rows), 0) for rows in (x_RI, dy_RO))
            total = dw_EIO[tile.expert] + jnp.dot(x.T, dy, preferred_element_type=jnp.float32)
            return jax.lax.dynamic_update_index_in_dim(dw_EIO, total, tile.expert, 0)

        zeros = jnp.zeros((len(sizes_E), x_RI.shape[1], dy_RO.shape[1]), jnp.float32)
        return self._over_tiles(add, zeros, sizes_E, len(x_RI)).astype(x_RI.dtype)

    def _over_tiles(
        self,
        step: Callable[[jax.Array, _Tile], jax.Array],
        result: jax.Array,
        sizes_E: jax.Array,
        rows: int,
    ) -> jax.Array:
        """One loop for each size, over only the tiles that are in use."""
        ladder = sorted({min(size, rows) for size in self.tile_sizes})
        ends_E, rest_E = sizes_E.cumsum(), sizes_E % ladder[-1]
        for smaller, size in zip([0, *ladder], ladder, strict=False):
            takes_rest_E = (smaller < rest_E) & (rest_E <= size)
            if size < ladder[-1]:
                result = _loop(step, result, rows, size, ends_E - rest_E, ends_E, takes_rest_E)
            else:
                tiles_E = sizes_E // size + takes_rest_E
                result = _loop(step, result, rows, size, ends_E - sizes_E, ends_E, tiles_E)
        return result


def _loop(
    step: Callable[[jax.Array, _Tile], jax.Array],
    result: jax.Array,
    rows: int,
    size: int,
    starts_E: jax.Array,
    ends_E: jax.Array,
    tiles_E: jax.Array,
) -> jax.Array:
    """Over `tiles_E` tiles for each expert, which lie one after another from its `starts_E`."""
    so_far_E = tiles_E.cumsum()
    origins_E = starts_E - (so_far_E - tiles_E) * size

    def one_tile(index: jax.Array, result: jax.Array) -> jax.Array:
        expert = (so_far_E <= index).sum()
        start = origins_E[expert] + index * size
        first = jnp.minimum(start, rows - size)  # The last tile cannot reach past the rows.
        row_R1 = first + jnp.arange(size)[:, None]
        return step(result, _Tile(expert, first, (start <= row_R1) & (row_R1 < ends_E[expert])))

    return jax.lax.fori_loop(0, so_far_E[-1], one_tile, result)

"""The grouped product on any device, as loops of plain products over tiles of rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxlite.errors import InputError, Size
from paxlite.layers.eight_bits import sums_dtype
from paxlite.layers.experts.grouped import GroupedKernel


class _Tile(NamedTuple):
    """Neighbouring rows, among which are some of one expert's."""

    expert: jax.Array
    first: jax.Array
    is_own_R1: jax.Array
    may_follow: bool  # Whether another tile of that expert can have come before it.

    def of(self, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(
            rows, self.first, len(self.is_own_R1), allow_negative_indices=False
        )


@dataclasses.dataclass(frozen=True)
class TileLoop(GroupedKernel):
    """An expert's rows fill tiles of the largest size, and the rest take the least that holds them.

    A small tile multiplies slowly, and a large one is partly wasted. Each size is compiled apart.
    """

    tile_sizes: tuple[Size, ...] = (24, 48, 72, 96, 120, 144, 168, 192)

    name = "tile_loop"

    def __post_init__(self) -> None:
        if not self.tile_sizes:
            raise InputError("TileLoop.tile_sizes is []. Give one size or more, such as [128].")

    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        dtype, axes = sums_dtype(x_RI.dtype), (1, int(transposed))

        def write(y_RO: jax.Array, tile: _Tile) -> jax.Array:
            operands = tile.of(x_RI), w[tile.expert]
            product = jnp.tensordot(*operands, axes, preferred_element_type=dtype)
            own = jnp.where(tile.is_own_R1, product, tile.of(y_RO))
            return jax.lax.dynamic_update_slice_in_dim(
                y_RO, own, tile.first, 0, allow_negative_indices=False
            )

        zeros = _own_zeros((len(x_RI), w.shape[1 if transposed else 2]), x_RI, sizes_E)
        return self._over_tiles(write, zeros.astype(dtype), sizes_E, len(x_RI))

    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        wide = jnp.int32 if x_RI.dtype == jnp.int8 else jnp.float32

        def add(dw_EIO: jax.Array, tile: _Tile) -> jax.Array:
            x, dy = (jnp.where(tile.is_own_R1, tile.of(rows), 0) for rows in (x_RI, dy_RO))
            total = jnp.dot(x.T, dy, preferred_element_type=wide)
            if tile.may_follow:
                total += dw_EIO[tile.expert]
            return jax.lax.dynamic_update_index_in_dim(dw_EIO, total, tile.expert, 0)

        zeros = _own_zeros((len(sizes_E), x_RI.shape[1], dy_RO.shape[1]), x_RI, sizes_E)
        sums_EIO = self._over_tiles(add, zeros.astype(wide), sizes_E, len(x_RI))
        return sums_EIO.astype(sums_dtype(x_RI.dtype))

    def _over_tiles(
        self,
        step: Callable[[jax.Array, _Tile], jax.Array],
        result: jax.Array,
        sizes_E: jax.Array,
        rows: int,
    ) -> jax.Array:
        """One loop for each size, from the least, over only the tiles that are in use."""
        ladder = sorted({min(size, rows) for size in self.tile_sizes})
        ends_E, rest_E = sizes_E.cumsum(), sizes_E % ladder[-1]
        for smaller, size in zip([0, *ladder], ladder, strict=False):
            takes_rest_E = (smaller < rest_E) & (rest_E <= size)
            if size < ladder[-1]:
                tiles = _Tiles(size, ends_E - rest_E, ends_E, takes_rest_E, may_follow=False)
            else:
                counts_E = sizes_E // size + takes_rest_E
                tiles = _Tiles(size, ends_E - sizes_E, ends_E, counts_E, may_follow=True)
            result = tiles.loop(step, result, rows)
        return result


# For where a fused kernel cannot run. An accelerator needs many more rows to be kept busy.
ON_AN_ACCELERATOR = TileLoop((128, 256, 512, 1024))


class _Tiles(NamedTuple):
    """Of one size. Each expert has `counts_E`, which lie one after another from its `starts_E`."""

    size: int
    starts_E: jax.Array
    ends_E: jax.Array
    counts_E: jax.Array
    may_follow: bool

    def loop(
        self, step: Callable[[jax.Array, _Tile], jax.Array], result: jax.Array, rows: int
    ) -> jax.Array:
        so_far_E = self.counts_E.cumsum()
        origins_E = self.starts_E - (so_far_E - self.counts_E) * self.size

        def one_tile(index: jax.Array, result: jax.Array) -> jax.Array:
            expert = (so_far_E <= index).sum()
            start = origins_E[expert] + index * self.size
            first = jnp.minimum(start, rows - self.size)  # No tile can reach past the rows.
            row_R1 = first + jnp.arange(self.size)[:, None]
            is_own_R1 = (start <= row_R1) & (row_R1 < self.ends_E[expert])
            return step(result, _Tile(expert, first, is_own_R1, self.may_follow))

        return jax.lax.fori_loop(0, so_far_E[-1], one_tile, result)


def _own_zeros(shape: tuple[int, ...], x_RI: jax.Array, sizes_E: jax.Array) -> jax.Array:
    """They seem to depend on `x_RI`, and so are written just before its loops.

    Of constant zeros, XLA makes one array for all of a program's products, and copies it for each.
    """
    return jnp.full(shape, jnp.where(sizes_E[0] < 0, x_RI[0, 0], 0))

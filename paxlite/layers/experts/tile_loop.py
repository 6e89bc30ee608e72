"""The grouped product on any device, as a loop of plain products over tiles of rows."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from paxlite.errors import Size


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """Each tile belongs to one expert, and the loop goes over those that are in use."""

    tile_size: Size = 64

    name = "tile_loop"

    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        def one_tile(
            y_RO: jax.Array, expert: jax.Array, first: jax.Array, is_own: jax.Array
        ) -> jax.Array:
            x, old = (jax.lax.dynamic_slice_in_dim(a, first, len(is_own)) for a in (x_RI, y_RO))
            y = jnp.tensordot(x, w[expert], (1, int(transposed)))
            return jax.lax.dynamic_update_slice_in_dim(y_RO, jnp.where(is_own, y, old), first, 0)

        zeros = jnp.zeros((len(x_RI), w.shape[1 if transposed else 2]), x_RI.dtype)
        return self._over_tiles(one_tile, zeros, sizes_E, len(x_RI))

    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        def one_tile(
            dw: jax.Array, expert: jax.Array, first: jax.Array, is_own: jax.Array
        ) -> jax.Array:
            x, dy = (
                jnp.where(is_own, jax.lax.dynamic_slice_in_dim(a, first, len(is_own)), 0)
                for a in (x_RI, dy_RO)
            )
            return dw.at[expert].add(jnp.dot(x.T, dy, preferred_element_type=jnp.float32))

        zeros = jnp.zeros((len(sizes_E), x_RI.shape[1], dy_RO.shape[1]), jnp.float32)
        return self._over_tiles(one_tile, zeros, sizes_E, len(x_RI)).astype(x_RI.dtype)

    def _over_tiles(
        self, one_tile: Callable[..., jax.Array], start: jax.Array, sizes_E: jax.Array, rows: int
    ) -> jax.Array:
        size = min(self.tile_size, rows)
        ends_E, tiles_E = sizes_E.cumsum(), -(-sizes_E // size)
        last_tiles_E = tiles_E.cumsum()

        def step(tile: jax.Array, result: jax.Array) -> jax.Array:
            expert = (last_tiles_E <= tile).sum()
            own_first = (
                ends_E[expert]
                - sizes_E[expert]
                + (tile - last_tiles_E[expert] + tiles_E[expert]) * size
            )
            first = jnp.minimum(own_first, rows - size)
            row = first + jnp.arange(size)[:, None]
            return one_tile(result, expert, first, (own_first <= row) & (row < ends_E[expert]))

        return jax.lax.fori_loop(0, last_tiles_E[-1], step, start)

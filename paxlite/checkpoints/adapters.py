"""Ways to read weights that turn a base into a model with adapters, and back."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from paxlite.checkpoints.pieces import Fill, Piece, name_of, owner_and_rest
from paxlite.layers import lora


def with_new(base: Fill, layers_key: jax.Array) -> Fill:
    """Each adapter is as at the start of a run that has that key."""

    def fill(wanted: list[Piece], holders: int) -> None:
        if frozen := [piece for piece in wanted if not lora.is_adapter(piece.path)]:
            base(frozen, holders)
        for piece in (piece for piece in wanted if lora.is_adapter(piece.path)):
            (_, layer), path = owner_and_rest(piece.path)
            whole = lora.first_value(layers_key, int(layer), path, piece.shape)
            piece.data[...] = np.asarray(whole)[piece.where]

    return fill


def merged(apart: Fill, shapes: Mapping[str, Sequence[int]], scale: float) -> Fill:
    """Each kernel has its adapter's product added. `shapes` has those of the arrays, by name.

    A piece takes its own rows of A and columns of B, so `apart` sees whole copies of those too.
    """

    def fill(wanted: list[Piece], holders: int) -> None:
        apart(wanted, holders)
        for piece in wanted:
            *linear, weight = piece.path
            if weight != lora.KERNEL or name_of((*linear, lora.A)) not in shapes:
                continue
            inputs, rank = shapes[name_of((*linear, lora.A))]
            (rows, columns), (height, width) = piece.where, piece.data.shape
            a_shape, b_shape, every = (inputs, rank), (rank, piece.shape[1]), slice(None)
            a = Piece((*linear, lora.A), a_shape, (rows, every), np.empty((height, rank), "f4"))
            b = Piece((*linear, lora.B), b_shape, (every, columns), np.empty((rank, width), "f4"))
            apart([a, b], holders)
            piece.data[...] = piece.data + scale * _exact_product(a.data, b.data)

    return fill


def _exact_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Its bits do not depend on how the matrix is cut, since merged weights may be a base.

    A library adds a product's terms in an order that goes by the shapes. With each row of `a` and
    each column of `b` rounded to whole multiples of one power of two, float64 holds every partial
    sum exactly. That rounds by a few millionths of the largest entry at most.
    """
    bits = (53 - (a.shape[1] - 1).bit_length()) // 2

    def rounded(x: np.ndarray, axis: int) -> np.ndarray:
        _, exponent = np.frexp(np.abs(x).max(axis=axis, keepdims=True))
        unit = np.ldexp(np.float64(1), exponent - bits)
        return np.round(x / unit) * unit

    return rounded(a, axis=1) @ rounded(b, axis=0)

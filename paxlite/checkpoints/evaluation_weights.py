"""Reads a checkpoint's weights as its optimizer means them to be used, with no config."""

import functools

import jax.numpy as jnp
import numpy as np

from paxlite.checkpoints.checked import Arrays
from paxlite.checkpoints.pieces import Fill, Index, Piece, name_of, owner_and_rest
from paxlite.optimizer import shadows
from paxlite.trees import Path


def filled_by(fill: Fill, arrays: Arrays) -> Fill:
    """Fills pieces of weights, from what `fill` reads. `arrays` is the manifest's.

    A shadow is read in the same pieces as its weight and for as many holders, so `fill` sees whole
    copies of it too, and its checksum is checked with the rest.
    """

    @functools.cache
    def shadows_of(owner: Path) -> dict[str, shadows.Shadow]:
        start = f"{name_of(('optimizer', *owner))}."
        return shadows.find([name for name in arrays if name.startswith(start)])

    def blank(name: str, where: Index, shape: tuple[int, ...]) -> Piece:
        data = np.empty(shape, jnp.dtype(arrays[name]["dtype"]))
        return Piece(tuple(name.split(".")), tuple(arrays[name]["shape"]), where, data)

    def fill_for_evaluation(wanted: list[Piece], holders: int) -> None:
        fill(wanted, holders)
        for piece in (piece for piece in wanted if piece.path[0] == "weights"):
            owner, weight = owner_and_rest(piece.path)
            if shadow := shadows_of(owner).get(name_of(weight)):
                copy = blank(shadow.copy, piece.where, piece.data.shape)
                axes = len(arrays[shadow.scalar]["shape"])  # Each expert has its own.
                scalar = blank(shadow.scalar, piece.where[:axes], piece.data.shape[:axes])
                fill([copy, scalar], holders)
                widened = copy.data.astype(piece.data.dtype, copy=False)
                piece.data[...] = shadow.evaluated(piece.data, widened, scalar.data)

    return fill_for_evaluation

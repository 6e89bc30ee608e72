"""Adds up the checksums of what is read, piece by piece and process by process."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from paxlite.checkpoints import checksum
from paxlite.checkpoints.pieces import Fill, Piece, name_of
from paxlite.hardware import cluster
from paxlite.storage.json_values import Json

Arrays = Mapping[str, Mapping[str, Json]]  # By name: each one's shape, dtype and checksum.


class _Read(NamedTuple):
    where: str
    size: int
    checksum: checksum.Checksum


class Checked:
    """Reads through `fill`. Every process must ask for `checksums` or `first_wrong` together."""

    def __init__(self, fill: Fill, dtype_of: Callable[[str], np.dtype]) -> None:
        """An array is read and summed in the dtype for its name, and then cast as it is wanted."""
        self._fill, self._dtype_of = fill, dtype_of
        self._reads: dict[str, list[_Read]] = collections.defaultdict(list)

    def fill(self, wanted: list[Piece], holders: int) -> None:
        as_stored = [_in_dtype(piece, self._dtype_of(name_of(piece.path))) for piece in wanted]
        self._fill(as_stored, holders)
        for piece, stored in zip(wanted, as_stored, strict=True):
            read = _Read(str(piece.where), piece.data.size, checksum.of_piece(stored))
            self._reads[name_of(piece.path)] += [read] * holders
            if stored is not piece:
                piece.data[...] = stored.data

    def checksums(self) -> dict[str, checksum.Checksum]:
        """Of each array that has been read, with one copy of each piece."""
        reads = self._gathered()
        distinct = {name: {r.where: r.checksum for r in own} for name, own in reads.items()}
        return cluster.on_leader(
            lambda: {n: checksum.total(d.values()) for n, d in distinct.items()}
        )

    def first_wrong(self, arrays: Arrays) -> str | None:
        """Every device's copy counts, so an array that is read n times adds up to n checksums."""
        reads = self._gathered()

        def is_wrong(name: str) -> bool:
            own, entry = reads.get(name, []), arrays[name]
            copies = sum(read.size for read in own) // math.prod(entry["shape"])
            found = checksum.total(read.checksum for read in own)
            return found != checksum.total([entry["checksum"]] * copies)

        return cluster.on_leader(lambda: next(filter(is_wrong, arrays), None))

    def _gathered(self) -> dict[str, list[_Read]]:
        """All processes' reads, on the leader."""
        reads: dict[str, list[_Read]] = collections.defaultdict(list)
        for of_a_process in cluster.gather_on_leader(self._reads).values():
            for name, own in of_a_process.items():
                reads[name] += [_Read(*read) for read in own]
        return reads


def _in_dtype(piece: Piece, dtype: np.dtype) -> Piece:
    if piece.data.dtype == dtype:
        return piece
    return piece._replace(data=np.empty(piece.data.shape, dtype))

"""Rows by their index, and the batches that they make."""

import abc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from paxlite.data.batch import Batch
from paxlite.data.windows import PackedRows, WholeRows


class Rows(abc.ABC):
    length: int
    count: int | None  # None: without end.
    fingerprint: str  # Of the tokens, wherever their files lie.

    @abc.abstractmethod
    def row(self, index: int) -> Batch: ...

    def batch(self, start: int, size: int, wanted: Sequence[int] | None = None) -> Batch:
        """The rows from `start` on. Those past the end, and those not `wanted`, are padding."""
        zeros = (np.zeros((size, self.length), np.int32) for _ in Batch._fields)
        batch = Batch(*zeros)._replace(counted=np.zeros((size, self.length), bool))
        for offset in range(size) if wanted is None else wanted:
            if self.count is None or start + offset < self.count:
                for field, value in zip(batch, self.row(start + offset), strict=True):
                    field[offset] = value
        return batch

    def batches(
        self, size: int, start: int = 0, wanted: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """One batch after another. Each is read while the one before it is in use."""
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self.batch, start, size, wanted)
            while self.count is None or start < self.count:
                start += size
                current, upcoming = upcoming, reader.submit(self.batch, start, size, wanted)
                yield current.result()


class OnceInOrder(Rows):
    def __init__(self, rows: PackedRows | WholeRows) -> None:
        self._rows = rows
        self.length, self.count, self.fingerprint = rows.length, len(rows), rows.corpus.fingerprint

    def row(self, index: int) -> Batch:
        return self._rows[index]

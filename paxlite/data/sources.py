"""A source of training rows: it has epochs of its own, each in an order of its own."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from paxlite.data.batch import Batch
from paxlite.data.windows import PackedRows, WholeRows


class Source(Protocol):
    name: str
    fingerprint: str  # Of its tokens.
    files: Mapping[str, int]  # Each one's count of tokens, by their digest.
    length: int
    packed: bool
    epoch_rows: int
    epoch_tokens: int

    def row(self, seed: int, number: int) -> Batch:
        """The row that comes after `number` others."""


def name_of(patterns: object) -> str:
    """A source goes by its first path, so that it keeps its name when others are added."""
    return str(patterns[0] if isinstance(patterns, list | tuple) else patterns)


class ShuffledRows:
    def __init__(self, name: str, rows: PackedRows | WholeRows, packed: bool) -> None:
        self.name, self._rows, self.length, self.packed = name, rows, rows.length, packed
        self.fingerprint = rows.corpus.fingerprint
        self.files: Mapping[str, int] = {s.digest: s.tokens.size for s in rows.corpus.shards}
        self.epoch_rows, self.epoch_tokens = len(rows), rows.num_tokens

    def row(self, seed: int, number: int) -> Batch:
        epoch, place = divmod(number, self.epoch_rows)
        return self._rows[shuffled(place, self.epoch_rows, (seed + epoch) % 2**32)]


def shuffled(place: int, count: int, seed: int) -> int:
    """What lies at `place` in a permutation of `range(count)`."""
    from grain.experimental import index_shuffle  # Here, so that random tokens do without.

    last = count - 1
    # Grain's cipher is a bit too narrow where the last index is 4**8 or a higher power of 4. It
    # then permutes the others among themselves, and gives the last the value of the first.
    if place == last >= 4**8 and last == 4 ** (last.bit_length() // 2):
        return last
    return index_shuffle(place, max_index=last, seed=seed, rounds=4)


class RandomRows:
    """Full rows of uniform tokens, in one epoch that no run finishes."""

    name, fingerprint, packed, epoch_rows = "random tokens", "random", True, 2**64

    def __init__(self, length: int, vocab_size: int) -> None:
        self.length, self._vocab_size = length, vocab_size
        self.files: Mapping[str, int] = {}
        self.epoch_tokens = length * self.epoch_rows

    def row(self, seed: int, number: int) -> Batch:
        random = np.random.default_rng([seed, number])
        tokens = random.integers(self._vocab_size, size=self.length + 1, dtype=np.int32)
        ones, positions = np.ones(self.length, np.int32), np.arange(self.length, dtype=np.int32)
        return Batch(tokens[:-1], tokens[1:], ones > 0, ones, positions)

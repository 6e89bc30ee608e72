"""Cuts a corpus into rows. A row is a window of its tokens, found by its index alone.

Neighbouring windows share one token, which is the last target of one and the first input of the
next. So every token but a document's first is a target exactly once.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paxlite.data.batch import Batch
from paxlite.data.shards import Shard
from paxlite.data.stored_arrays import StoredArray


class _Window(NamedTuple):
    tokens: np.ndarray
    is_last: np.ndarray  # Of its document.
    is_prompt: np.ndarray


class Corpus:
    """Shards end to end, as one run of tokens."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.tokens.size]
        self.starts = np.cumsum([0, *(shard.tokens.size for shard in self.shards)])
        self.num_tokens = int(self.starts[-1])
        self.num_targets = self.num_tokens - sum(shard.ends.size for shard in self.shards)
        digests = " ".join(shard.digest for shard in self.shards)
        self.fingerprint = hashlib.sha256(digests.encode()).hexdigest()

    def row(self, start: int, stop: int, length: int) -> Batch:
        """The tokens from `start` to `stop`, padded to `length`. No example may cross `start`."""
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        parts = [
            _window(self.shards[index], start - self.starts[index], stop - self.starts[index])
            for index in range(first, last + 1)
        ]
        tokens, is_last, is_prompt = map(np.concatenate, zip(*parts, strict=True))
        offsets = np.arange(len(tokens) - 1, dtype=np.int32)
        is_first = np.append(True, is_last[:-2])
        row = Batch(
            tokens=tokens[:-1],
            targets=tokens[1:],
            counted=~is_last[:-1] & ~is_prompt[1:],
            segment_ids=np.cumsum(is_first, dtype=np.int32),
            positions=offsets - np.maximum.accumulate(offsets * is_first),
        )
        return Batch(*(np.pad(field, (0, length - len(field))) for field in row))


class PackedRows:
    """Rows that run on from one document to the next."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length = corpus, length
        self.num_tokens = len(self) * length

    def __len__(self) -> int:
        return -(-(self.corpus.num_tokens - 1) // self.length)

    def __getitem__(self, index: int) -> Batch:
        start = index * self.length
        stop = min(start + self.length + 1, self.corpus.num_tokens)
        return self.corpus.row(start, stop, self.length)


class WholeRows:
    """Rows that start where a document does. `bounds` has the start and the stop of each."""

    def __init__(self, corpus: Corpus, length: int, bounds: StoredArray) -> None:
        self.corpus, self.length, self._bounds = corpus, length, bounds
        self.num_tokens = corpus.num_tokens

    def __len__(self) -> int:
        return self._bounds.size // 2

    def __getitem__(self, index: int) -> Batch:
        start, stop = self._bounds.read(2 * index, 2 * index + 2)
        return self.corpus.row(start, stop, self.length)


def _window(shard: Shard, start: int, stop: int) -> _Window:
    """The part of the shard that lies from `start` to `stop`."""
    start = max(0, start)
    tokens = shard.tokens.read(start, stop).astype(np.int32)
    is_last, is_prompt = np.zeros((2, len(tokens)), bool)

    first = shard.ends.count_up_to(start)
    ends = shard.ends.read(first, first + len(tokens)) - start
    ends = ends[ends <= len(tokens)]
    is_last[ends - 1] = True
    if shard.prompts:
        prompts = shard.prompts.read(first, first + len(ends))
        for document_start, count in zip([0, *ends], prompts, strict=False):
            is_prompt[document_start : document_start + max(0, count)] = True
    if shard.uncounted:
        is_prompt |= shard.uncounted.read(start, stop)
    return _Window(tokens, is_last, is_prompt)

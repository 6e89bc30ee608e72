"""Where the rows lie that start at documents, as a folder in the cache.

Long text goes on in further rows; an example cannot, and is left out. If rows are packed, the
documents that follow join a row while they fit it whole.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paxlite.data.shards import NO_PROMPT
from paxlite.data.stored_arrays import StoredArray
from paxlite.data.windows import Corpus

_STRIDE = 1 << 16  # Documents in memory at a time.


@dataclasses.dataclass(frozen=True)
class RowIndex:
    bounds: StoredArray  # Each row's start, and then its stop.
    left_out: int
    longest_left_out: int  # The length of a row that would hold it.


class _Groups(NamedTuple):
    """A group is a run of documents that share a row, or one that has rows to itself."""

    starts: np.ndarray
    stops: np.ndarray
    is_example: np.ndarray  # Of its first document.


def read(folder: Path) -> RowIndex | None:
    """The index in `folder`, if there is a whole one."""
    try:
        record = json.loads((folder / "rows.json").read_bytes())
        bounds = StoredArray.find(folder / "bounds.bin", "<i8", 2 * record["rows"])
        return RowIndex(bounds, record["left_out"], record["longest_left_out"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write(folder: Path, corpus: Corpus, length: int, packed: bool) -> None:
    total = left_out = longest = 0
    with (folder / "bounds.bin").open("wb") as out:
        for starts, stops, is_example in _groups(corpus, length, packed):
            targets = stops - starts - 1
            is_too_long = is_example & (targets > length)
            left_out += int(is_too_long.sum())
            longest = targets[is_too_long].max(initial=longest)

            rows = np.where(is_too_long, 0, -(-targets // length))
            earlier_in_group = np.arange(rows.sum()) - np.repeat(np.cumsum(rows) - rows, rows)
            row_starts = np.repeat(starts, rows) + length * earlier_in_group
            row_stops = np.minimum(row_starts + length + 1, np.repeat(stops, rows))
            out.write(np.stack([row_starts, row_stops], axis=1).astype("<i8").tobytes())
            total += len(row_starts)
    record = {"rows": total, "left_out": left_out, "longest_left_out": int(longest)}
    (folder / "rows.json").write_text(json.dumps(record))


def _groups(corpus: Corpus, length: int, packed: bool) -> Iterator[_Groups]:
    bounds, is_example = np.zeros(1, np.int64), np.zeros(0, bool)
    for ends, prompts in _documents(corpus):
        bounds, is_example = np.append(bounds, ends), np.append(is_example, prompts != NO_PROMPT)
        firsts = _firsts_packed(bounds, length) if packed else np.arange(len(is_example))
        yield _Groups(bounds[firsts[:-1]], bounds[firsts[1:]], is_example[firsts[:-1]])
        # The last group may have room for the documents to come.
        bounds, is_example = bounds[firsts[-1] :], is_example[firsts[-1] :]
    yield _Groups(bounds[:1], bounds[-1:], is_example[:1])


def _firsts_packed(bounds: np.ndarray, length: int) -> np.ndarray:
    """The documents that start a group."""
    first_beyond = (np.searchsorted(bounds, bounds + length + 1, side="right") - 1).tolist()
    firsts, document = [], 0
    while document < len(bounds) - 1:
        firsts.append(document)
        document = max(first_beyond[document], document + 1)
    return np.array(firsts)


def _documents(corpus: Corpus) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Where each ends in the corpus, and the length of its prompt, some at a time."""
    for offset, shard in zip(corpus.starts, corpus.shards, strict=False):
        for start in range(0, shard.ends.size, _STRIDE):
            ends = shard.ends.read(start, start + _STRIDE)
            if shard.prompts:
                yield offset + ends, shard.prompts.read(start, start + _STRIDE)
            else:
                yield offset + ends, np.full(len(ends), NO_PROMPT)

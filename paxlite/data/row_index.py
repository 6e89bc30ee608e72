"""Where the rows lie that start at documents, as a folder in the cache.

Long text goes on in further rows; an example cannot, and is left out. A long conversation keeps
its first row, if that has anything to count. If rows are packed, the documents that follow join a
row while they fit it whole.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paxlite.data.shards import CONVERSATION, NO_PROMPT
from paxlite.data.stored_arrays import StoredArray
from paxlite.data.windows import Corpus

_STRIDE = 1 << 16  # Documents in memory at a time.


@dataclasses.dataclass
class TooLong:
    """The documents that a row cannot hold."""

    examples: int = 0
    longest_example: int = 0  # The length of a row that would hold it.
    conversations: int = 0
    longest_conversation: int = 0
    with_nothing_to_count: int = 0  # Those of the conversations that are left out.


@dataclasses.dataclass(frozen=True)
class RowIndex:
    bounds: StoredArray  # Each row's start, and then its stop.
    too_long: TooLong


class _Groups(NamedTuple):
    """A group is a run of documents that share a row, or one that has rows to itself."""

    starts: np.ndarray
    stops: np.ndarray
    prompts: np.ndarray  # Of its first document, as in a shard.


def read(folder: Path) -> RowIndex | None:
    """The index in `folder`, if there is a whole one."""
    try:
        record = json.loads((folder / "rows.json").read_bytes())
        bounds = StoredArray.find(folder / "bounds.bin", "<i8", 2 * record["rows"])
        return RowIndex(bounds, TooLong(**record["too_long"]))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write(folder: Path, corpus: Corpus, length: int, packed: bool) -> None:
    total, too_long = 0, TooLong()
    with (folder / "bounds.bin").open("wb") as out:
        for groups in _groups(corpus, length, packed):
            starts, stops, _ = groups
            rows = _rows_of(groups, corpus, length, too_long)
            earlier_in_group = np.arange(rows.sum()) - np.repeat(np.cumsum(rows) - rows, rows)
            row_starts = np.repeat(starts, rows) + length * earlier_in_group
            row_stops = np.minimum(row_starts + length + 1, np.repeat(stops, rows))
            out.write(np.stack([row_starts, row_stops], axis=1).astype("<i8").tobytes())
            total += len(row_starts)
    record = {"rows": total, "too_long": dataclasses.asdict(too_long)}
    (folder / "rows.json").write_text(json.dumps(record))


def _rows_of(groups: _Groups, corpus: Corpus, length: int, tally: TooLong) -> np.ndarray:
    """How many rows each group has. Those that lose tokens are added to `tally`."""
    targets = groups.stops - groups.starts - 1
    rows = -(-targets // length)

    examples = np.flatnonzero((groups.prompts >= 0) & (targets > length))
    rows[examples] = 0
    tally.examples += len(examples)
    tally.longest_example = int(targets[examples].max(initial=tally.longest_example))

    for group in np.flatnonzero((groups.prompts == CONVERSATION) & (targets > length)):
        start = groups.starts[group]
        rows[group] = corpus.row(start, start + length + 1, length).counted.any()
        tally.conversations += 1
        tally.with_nothing_to_count += not rows[group]
        tally.longest_conversation = max(tally.longest_conversation, int(targets[group]))
    return rows


def _groups(corpus: Corpus, length: int, packed: bool) -> Iterator[_Groups]:
    bounds, prompts = np.zeros(1, np.int64), np.zeros(0, np.int64)
    for ends, more in _documents(corpus):
        bounds, prompts = np.append(bounds, ends), np.append(prompts, more)
        firsts = _firsts_packed(bounds, length) if packed else np.arange(len(prompts))
        yield _Groups(bounds[firsts[:-1]], bounds[firsts[1:]], prompts[firsts[:-1]])
        # The last group may have room for the documents to come.
        bounds, prompts = bounds[firsts[-1] :], prompts[firsts[-1] :]
    yield _Groups(bounds[:1], bounds[-1:], prompts[:1])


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

"""How far a run has read each source, and what that comes to after the sources have changed.

A source is known by its tokens, wherever it lies and whatever its place in the mixture. If they
have changed, it is known by the files that it still has, or else by its name.
"""

import dataclasses
import heapq
import logging
from collections.abc import Sequence
from typing import NamedTuple

from paxlite.data.sources import Source

logger = logging.getLogger(__name__)

_SAMPLE_SIZE, _DIGITS = 64, 12


@dataclasses.dataclass(frozen=True)
class Position:
    """It is stored in checkpoints."""

    name: str
    order: int  # Added to the run's seed for this source's shuffle. It never changes.
    rows: int  # Consumed, in all its epochs.
    tokens: int  # The same, at the source's mean for a row.
    # What those are rows of.
    fingerprint: str
    length: int
    packed: bool
    some_files: list[str]  # The start of their digests. The lowest are a fair sample.

    @classmethod
    def of(cls, source: Source, order: int, rows: int) -> "Position":
        tokens = rows * source.epoch_tokens // source.epoch_rows
        sample = [digest[:_DIGITS] for digest in heapq.nsmallest(_SAMPLE_SIZE, source.files)]
        cut = source.fingerprint, source.length, source.packed
        return cls(source.name, order, rows, tokens, *cut, sample)


class Carried(NamedTuple):
    active: list[Position]  # One for each source.
    resting: list[Position]  # Those of sources that have left the mixture, and may come back.


def carry_over(stored: Sequence[Position], sources: Sequence[Source]) -> Carried:
    unclaimed = list(stored)
    own = _claim_by_tokens(unclaimed, sources)
    active, inherited, recut = [], [], []
    for place, source in enumerate(sources):
        if place in own and (own[place].length, own[place].packed) == (
            source.length,
            source.packed,
        ):
            active.append(Position.of(source, own[place].order, own[place].rows))
            continue
        shares = [(own[place], 1.0)] if place in own else _forerunners(source, unclaimed)
        if not shares:
            logger.info("%s is a new source, and is read from its start.", source.name)
            active.append(Position.of(source, place, 0))
            continue
        tokens = round(sum(position.tokens * share for position, share in shares))
        rows = round(tokens * source.epoch_rows / source.epoch_tokens)
        active.append(Position.of(source, shares[0][0].order, rows))
        inherited += [position for position, _ in shares]
        if tokens:
            recut.append(_describe(source, tokens, rows))
    if recut:
        logger.warning(
            "The files, the tokenizer, MAX_SEQ_LEN or PACKED_INPUT have changed, so rows are cut "
            "and shuffled anew. In the rest of the epoch, text that was seen may come again, and "
            "as much is passed over until the next:%s",
            "".join(recut),
        )
    return Carried(active, [position for position in unclaimed if position not in inherited])


def _claim_by_tokens(unclaimed: list[Position], sources: Sequence[Source]) -> dict[int, Position]:
    """By each source's place, the position in the very same tokens. It leaves `unclaimed`."""
    own: dict[int, Position] = {}
    for needs_name in (True, False):  # Two sources can have the same tokens.
        for place, source in enumerate(sources):
            for position in unclaimed if place not in own else ():
                is_named = position.name == source.name
                if position.fingerprint == source.fingerprint and (is_named or not needs_name):
                    own[place] = position
                    unclaimed.remove(position)
                    break
    return own


def _forerunners(source: Source, unclaimed: Sequence[Position]) -> list[tuple[Position, float]]:
    """The positions that `source` takes over, each with the share of its files that it has."""
    files = {digest[:_DIGITS] for digest in source.files}
    shares = [
        (position, sum(file in files for file in position.some_files) / len(position.some_files))
        for position in unclaimed
        if not files.isdisjoint(position.some_files)
    ]
    namesakes = [(position, 1.0) for position in unclaimed if position.name == source.name]
    return shares or namesakes[:1]


def _describe(source: Source, tokens: int, rows: int) -> str:
    epoch, place = divmod(rows, source.epoch_rows)
    return (
        f"\n  {source.name} goes on after {tokens:,} tokens, "
        f"{place / source.epoch_rows:.0%} of the way through epoch {epoch + 1}"
    )

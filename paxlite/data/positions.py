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
    epoch_tokens: int = 0
    # The tokens of a fair sample of its files, by the start of their digests: the lowest.
    some_files: dict[str, int] = dataclasses.field(default_factory=dict)
    is_handed_on: bool = False  # To a source with other files, which counts these tokens.

    @classmethod
    def of(cls, source: Source, order: int, rows: int) -> "Position":
        tokens = rows * source.epoch_tokens // source.epoch_rows
        lowest = heapq.nsmallest(_SAMPLE_SIZE, source.files)
        sample = {digest[:_DIGITS]: source.files[digest] for digest in lowest}
        cut = source.fingerprint, source.length, source.packed
        return cls(source.name, order, rows, tokens, *cut, source.epoch_tokens, sample)


class Carried(NamedTuple):
    active: list[Position]  # One for each source.
    resting: list[Position]  # Those of sources that have left the mixture, and may come back.


def carry_over(stored: Sequence[Position], sources: Sequence[Source]) -> Carried:
    unclaimed = list(stored)
    own = _claim_by_tokens(unclaimed, sources)
    active, inherited, recut = [], [], []
    for place, source in enumerate(sources):
        same = own.get(place)
        if same and (same.length, same.packed) == (source.length, source.packed):
            active.append(Position.of(source, same.order, same.rows))
            if same.is_handed_on:  # Its text has been read since, in other rows.
                recut.append(_describe(source, same.tokens, same.rows))
            continue
        shares = [(same, 1.0)] if same else _forerunners(source, unclaimed)
        if not shares:
            logger.info("%s is a new source, and is read from its start.", source.name)
            active.append(Position.of(source, place, 0))
            continue
        tokens = round(sum(position.tokens * share for position, share in shares))
        rows = round(tokens * source.epoch_rows / source.epoch_tokens)
        active.append(Position.of(source, shares[0][0].order, rows))
        inherited += [position for position, share in shares if share > 0.5]
        if tokens:
            recut.append(_describe(source, tokens, rows))
    if recut:
        logger.warning(
            "The files, the tokenizer, MAX_SEQ_LEN or PACKED_INPUT have changed, so rows are cut "
            "and shuffled anew. In the rest of the epoch, text that was seen may come again, and "
            "as much is passed over until the next:%s",
            "".join(recut),
        )
    resting = [
        dataclasses.replace(position, is_handed_on=True) if position in inherited else position
        for position in unclaimed
    ]
    return Carried(active, resting)


def _claim_by_tokens(unclaimed: list[Position], sources: Sequence[Source]) -> dict[int, Position]:
    """By each source's place, the position in the very same tokens. It leaves `unclaimed`."""
    own: dict[int, Position] = {}
    for needs_name in (True, False):  # Two sources can have the same tokens.
        for place, source in enumerate(sources):
            alike = [each for each in unclaimed if each.fingerprint == source.fingerprint]
            if needs_name:
                alike = [each for each in alike if each.name == source.name]
            if alike and place not in own:
                own[place] = alike[0]
                unclaimed.remove(alike[0])
    return own


def _forerunners(source: Source, unclaimed: Sequence[Position]) -> list[tuple[Position, float]]:
    """The positions that `source` takes over, each with the share of its tokens that it has."""
    files = {digest[:_DIGITS] for digest in source.files}
    candidates = [position for position in unclaimed if not position.is_handed_on]
    shares = []
    for position in candidates:
        shared = sum(tokens for file, tokens in position.some_files.items() if file in files)
        share = shared / max(1, sum(position.some_files.values()))
        # Two corpora with the same licence in them are not one.
        if share > 0.5 or share * position.epoch_tokens > 0.5 * source.epoch_tokens:
            shares.append((position, share))
    namesakes = [(position, 1.0) for position in candidates if position.name == source.name]
    return shares or namesakes[:1]


def _describe(source: Source, tokens: int, rows: int) -> str:
    epoch, place = divmod(rows, source.epoch_rows)
    return (
        f"\n  {source.name} goes on after {tokens:,} tokens, "
        f"{place / source.epoch_rows:.0%} of the way through epoch {epoch + 1}"
    )

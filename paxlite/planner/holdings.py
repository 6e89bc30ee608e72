"""What one stage holds for its microbatches, action by action.

The schedule alone says how many wait, and which of them are on the host. So one `Holdings` serves
for chunks of any size and any policy.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paxlite.planner.footprints import Footprint
from paxlite.stages.actions import Action, Kind, Schedule
from paxlite.stages.copies import Trip, Trips

Pieces = Sequence[Footprint]  # Those of one chunk, each with all its units together.

F, B, W = Kind
ACTIVATIONS, WAITING, SCRATCH, HOST = range(4)  # The parts of what is held.
_PART_FOR = {B: ACTIVATIONS, W: WAITING}  # By the kind of action that it waits for.


class Usage(NamedTuple):
    """One device's bytes, as `[action, part]`."""

    highest: np.ndarray  # Each part at its own peak within the action.
    at_peak: np.ndarray  # At the moment of the action when the device is fullest.


class _Batch(NamedTuple):
    """What one microbatch has left in a chunk, for an action of the kind `needed_by`."""

    chunk: int  # Among the stage's.
    needed_by: Kind
    trip: Trip


class _Situation(NamedTuple):
    """All that tells one action from another, but for the microbatches that merely wait."""

    chunk: int
    kind: Kind
    uses: _Batch | None
    makes: _Batch | None
    going_out: _Batch | None  # What the action before has made, if its last piece is on its way.
    coming_in: _Batch | None  # What the next one uses, if its first piece is fetched meanwhile.


class Holdings:
    def __init__(self, schedule: Schedule, stage: int, chunks: Sequence[int]) -> None:
        trips, actions = Trips(schedule), schedule[stage]

        def batch(user: Action | None) -> _Batch | None:
            if user is None or user.kind is F:
                return None
            return _Batch(chunks.index(user.chunk), user.kind, trips.before(user))

        uses, makes = [*map(batch, actions), None], [*map(batch, map(trips.user_of, actions)), None]
        travels = lambda batch: batch if batch and batch.trip is Trip.ALL else None
        numbers: dict[_Situation, int] = collections.defaultdict(lambda: len(numbers))
        self._situation_of, self._others = [], np.zeros((len(actions), len(chunks), 2))
        waiting = np.zeros((len(chunks), 2))
        for i, action in enumerate(actions):
            if used := uses[i]:
                waiting[used.chunk, _PART_FOR[used.needed_by]] -= 1
            self._others[i] = waiting
            if made := makes[i]:
                waiting[made.chunk, _PART_FOR[made.needed_by]] += 1
            own = chunks.index(action.chunk), action.kind, used, made
            situation = _Situation(*own, travels(makes[i - 1]), travels(uses[i + 1]))
            self._situation_of.append(numbers[situation])
        self._situations, self._made = list(numbers), collections.Counter(filter(None, makes))

    def usage(self, chunks: Sequence[Pieces]) -> Usage:
        sizes = [_Sizes.of(pieces) for pieces in chunks]
        # A microbatch that waits while another runs has made the whole trip.
        staying = np.einsum("acp,cp->ap", self._others, [each.staying.sum(1) for each in sizes])
        on_host = np.einsum("acp,cp->a", self._others, [each.leaving.sum(1) for each in sizes])
        others = np.column_stack([staying, np.zeros(len(staying)), on_host])
        by_piece = [_piece_by_piece(situation, sizes) for situation in self._situations]
        highest = np.array([own.max(axis=1) for own in by_piece])
        at_peak = np.array([own[:, own[:HOST].sum(axis=0).argmax()] for own in by_piece])
        return Usage(others + highest[self._situation_of], others + at_peak[self._situation_of])

    def bytes_out(self, chunks: Sequence[Pieces]) -> float:
        """What goes to the host in a step. As much comes back."""
        sizes = [_Sizes.of(pieces) for pieces in chunks]
        return sum(count * sizes[b.chunk].on_host(b) for b, count in self._made.items())


class _Sizes(NamedTuple):
    """A chunk's, for one microbatch. The first two are `[part, piece]`, in the order of making."""

    staying: np.ndarray
    leaving: np.ndarray
    scratch: np.ndarray  # `[kind, piece]`, in the model's order.

    @classmethod
    def of(cls, pieces: Pieces) -> "_Sizes":
        return cls(
            np.array([[p.activations for p in pieces], [p.waiting for p in pieces[::-1]]]),
            np.array(
                [[p.host_activations for p in pieces], [p.host_waiting for p in pieces[::-1]]]
            ),
            np.array([p.scratch for p in pieces]).T,
        )

    def travelling(self, batch: _Batch) -> np.ndarray:
        leaving = self.leaving[_PART_FOR[batch.needed_by]]
        return leaving * batch.trip.of(len(leaving))

    def on_host(self, batch: _Batch) -> float:
        return self.travelling(batch).sum()

    def on_device(self, batch: _Batch) -> np.ndarray:
        """While each piece is made, or is used. The one made before it is then on its way."""
        part, travelling = _PART_FOR[batch.needed_by], self.travelling(batch)
        held = (self.staying[part] + self.leaving[part] - travelling).cumsum() + travelling
        held[1:] += travelling[:-1]
        return held


def _piece_by_piece(situation: _Situation, sizes: Sequence[_Sizes]) -> np.ndarray:
    """`[part, turn]`: what an action's own microbatch takes, with the copies on either side."""
    own = sizes[situation.chunk]
    scratch = own.scratch[list(Kind).index(situation.kind)]
    held = np.zeros((4, len(scratch)))
    held[SCRATCH] = scratch[::-1] if situation.kind is B else scratch
    for batch, order in ((situation.makes, 1), (situation.uses, -1)):
        if batch:
            held[_PART_FOR[batch.needed_by]] += own.on_device(batch)[::order]
            travelling = own.travelling(batch)
            has_come_back = travelling * (batch is situation.uses)
            held[HOST] += (travelling.cumsum() - has_come_back)[::order]
    for batch, turn in ((situation.going_out, 0), (situation.coming_in, -1)):
        if batch:
            held[_PART_FOR[batch.needed_by], turn] += sizes[batch.chunk].travelling(batch)[-1]
    return held

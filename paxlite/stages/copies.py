"""Offload as steps of a schedule: what goes to the host, and when it comes back.

A chunk that offloads is run piece by piece. What a piece leaves for B, or for W, is copied out
while the stage runs its next piece, and back while it runs the one before the piece that needs it.
So a device holds two pieces' worth each way, however many microbatches wait.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from paxlite.policy import offloads
from paxlite.stages.actions import Action, Kind, Schedule, split_chunks
from paxlite.stages.layout import Layout


class Direction(enum.StrEnum):
    OUT = "out"
    IN = "in"


class Copy(NamedTuple):
    """Of what waits for the action of kind `needed_by`, between a device and its host."""

    kind: Direction
    chunk: int
    microbatch: int
    needed_by: Kind

    @classmethod
    def of(cls, direction: Direction, user: Action) -> "Copy":
        return cls(direction, user.chunk, user.microbatch, user.kind)

    @property
    def user(self) -> Action:
        return Action(self.needed_by, self.chunk, self.microbatch)

    def __str__(self) -> str:
        return f"copy {self.kind} for {self.user}"


class Trip(enum.Enum):
    """Which of an action's pieces send their results to the host."""

    NONE = enum.auto()
    ALL_BUT_THE_LAST = enum.auto()
    ALL = enum.auto()

    def of(self, pieces: int) -> list[bool]:
        """For each piece, in the order that the action runs them."""
        return [self is not Trip.NONE] * (pieces - 1) + [self is Trip.ALL]


class Trips:
    """What an offloading stage does with each action's results, under one schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self._next = {a: b for actions in schedule for a, b in itertools.pairwise(actions)}
        self._split, self._is_one_stage = split_chunks(schedule), len(schedule) == 1

    def user_of(self, action: Action) -> Action | None:
        """The action that its results wait for."""
        if action.kind is Kind.FORWARD:
            return action._replace(kind=Kind.BACKWARD)
        has_w = action.kind is Kind.BACKWARD and action.chunk in self._split
        return action._replace(kind=Kind.WEIGHTS) if has_w else None

    def after(self, action: Action) -> Trip:
        """A microbatch that would come straight back stays.

        With one stage every microbatch would, so there that goes for the last piece alone.
        """
        if (user := self.user_of(action)) is None:
            return Trip.NONE
        if self._next.get(action) != user:
            return Trip.ALL
        return Trip.ALL_BUT_THE_LAST if self._is_one_stage else Trip.NONE

    def before(self, action: Action) -> Trip:
        """The trip that it ends. It takes the pieces in the opposite order."""
        if action.kind is Kind.FORWARD:
            return Trip.NONE
        maker = Kind.FORWARD if action.kind is Kind.BACKWARD else Kind.BACKWARD
        return self.after(action._replace(kind=maker))


def piece_by_piece(
    layout: Layout, schedule: Schedule, timed: Iterable[tuple[float, float, Action]]
) -> list[Action | Copy]:
    """All the stages' steps by their times. A step's `chunk` counts the layout's pieces.

    `timed` has each of the schedule's actions with its start and its end, by the first.
    """
    trips, steps, leaving = Trips(schedule), list[tuple[float, Action]](), dict[Action, Action]()
    counts = [len(chunk.pieces) for chunk in layout.chunks]
    firsts = list(itertools.accumulate(counts, initial=0))
    for start, end, action in timed:
        pieces = range(firsts[action.chunk], firsts[action.chunk + 1])
        in_order = pieces[::-1] if action.kind is Kind.BACKWARD else pieces
        trip = trips.after(action) if offloads(layout.chunks[action.chunk].policy) else Trip.NONE
        for turn, (piece, leaves) in enumerate(zip(in_order, trip.of(len(pieces)), strict=True)):
            step = action._replace(chunk=piece)
            steps.append((start + (end - start) * turn / len(pieces), step))
            if leaves and (user := trips.user_of(action)):
                leaving[step] = user._replace(chunk=piece)
    order = [step for _, step in sorted(steps, key=lambda timed_step: timed_step[0])]
    return list(_with_copies(order, [piece.stage for piece in layout.pieces], leaving))


def _with_copies(
    order: list[Action], stage_of: list[int], leaving: dict[Action, Action]
) -> Iterator[Action | Copy]:
    by_stage = sorted(order, key=lambda step: stage_of[step.chunk])
    # A stage's first step is an F, for which nothing is fetched.
    following, fetched = dict(itertools.pairwise(by_stage)), set(leaving.values())
    for step in order:
        yield step
        if following.get(step) in fetched:
            yield Copy.of(Direction.IN, following[step])
        if step in leaving:
            yield Copy.of(Direction.OUT, leaving[step])

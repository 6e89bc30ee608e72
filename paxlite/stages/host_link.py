"""The simulator's model of the link between a stage's devices and their host."""

from collections.abc import Sequence
from typing import NamedTuple

from paxlite.stages.actions import Action, Kind
from paxlite.stages.copies import Copy, Direction, Trips


class Cargo(NamedTuple):
    """What a chunk offloads for a microbatch, as the time that each piece's copy takes one way."""

    for_backward: Sequence[float]
    for_weights: Sequence[float]

    def in_order_of(self, action: Action, needed_by: Kind) -> Sequence[float]:
        seconds = self.for_backward if needed_by is Kind.BACKWARD else self.for_weights
        return seconds[::-1] if action.kind is Kind.BACKWARD else seconds


class HostLink:
    """One stage's. It carries one copy at a time in each direction, beside the arithmetic."""

    def __init__(self, trips: Trips) -> None:
        self.copies: list[tuple[float, float, Copy]] = []  # Each with its start and its end.
        self._trips = trips
        self._free_at = dict.fromkeys(Direction, 0.0)
        self._on_host: dict[Action, list[float]] = {}  # When each piece gets there, by its user.
        self._piece_started = 0.0
        # A piece waits until all but the latest copy are out. Else they would fill the device.
        self._has_room_at = 0.0

    def run(
        self, action: Action, cargo: Cargo, ready: float, seconds: float
    ) -> tuple[float, float]:
        """The start and the end of an action that could start at `ready`, and takes `seconds`."""
        pieces, user = len(cargo.for_backward), self._trips.user_of(action)
        fetches = self._trips.before(action).of(pieces)[::-1]
        sends = self._trips.after(action).of(pieces)
        now, starts = ready, []
        for turn in range(pieces):
            if fetches[turn]:
                earliest = max(self._piece_started, self._on_host[action].pop())
                length = cargo.in_order_of(action, action.kind)[turn]
                now = max(now, self._carry(Copy.of(Direction.IN, action), earliest, length))
            self._piece_started = max(now, self._has_room_at)
            starts.append(self._piece_started)
            now = self._piece_started + seconds / pieces
            if user and sends[turn]:
                self._has_room_at = self._free_at[Direction.OUT]
                length = cargo.in_order_of(action, user.kind)[turn]
                arrives = self._carry(Copy.of(Direction.OUT, user), now, length)
                self._on_host.setdefault(user, []).append(arrives)
        return starts[0], now

    def _carry(self, copy: Copy, earliest: float, seconds: float) -> float:
        start = max(earliest, self._free_at[copy.kind])
        self._free_at[copy.kind] = start + seconds
        self.copies.append((start, start + seconds, copy))
        return start + seconds

"""Cuts a sequence of layers into runs, each of which can be scanned."""

from collections.abc import Sequence
from typing import NamedTuple

LONGEST_PERIOD = 32


class Run(NamedTuple):
    """From `start` on, `period` layers that come `repeats` times."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    @property
    def places(self) -> list[slice]:
        """For each place in the period, the layers that stand there."""
        return [slice(self.start + place, self.stop, self.period) for place in range(self.period)]


def runs_of(kinds: Sequence[object]) -> list[Run]:
    """The runs that leave the fewest layers to compile. Only one period of each is."""
    count = len(kinds)
    cost, first_run = {count: (0, 0)}, {}  # Of the layers from an index on: periods, then runs.
    matching = [0] * (LONGEST_PERIOD + 1)  # By period, how many from here on recur a period later.
    for start in reversed(range(count)):
        options = []
        for period in range(1, min(LONGEST_PERIOD, count - start) + 1):
            recurs = start + period < count and kinds[start] == kinds[start + period]
            matching[period] = matching[period] + 1 if recurs else 0
            run = Run(start, period, repeats=1 + matching[period] // period)
            if period == 1 or run.repeats > 1:
                periods, runs = cost[run.stop]
                options.append(((periods + period, runs + 1), run))
        cost[start], first_run[start] = min(options)
    found, start = [], 0
    while start < count:
        found.append(first_run[start])
        start = first_run[start].stop
    return found

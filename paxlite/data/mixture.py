"""Mixes sources by their weights, without end.

A row depends on the seed, the weights and the sources' positions, and on nothing else.
"""

from collections.abc import Sequence

from paxlite.data import positions
from paxlite.data.batch import Batch
from paxlite.data.positions import Position
from paxlite.data.rows import Rows
from paxlite.data.sources import Source


class Interleaving:
    """Whose turn it is. It deals as Grain's `mix` does, but can also say how the turns stand."""

    def __init__(self, weights: Sequence[float]) -> None:
        scale = 100 / min(weights)
        self._shares = [int(weight * scale) for weight in weights]

    def counts(self, turns: int) -> list[int]:
        """How many of the first `turns` go to each source."""
        counts, remaining = [], sum(self._shares)
        for share in self._shares:
            counts.append(-(-turns * share // remaining))  # Its share of what is left, rounded up.
            turns, remaining = turns - counts[-1], remaining - share
        return counts

    def turn(self, index: int) -> tuple[int, int]:
        """The source that has this turn, and how many it has had before."""
        before, after = self.counts(index), self.counts(index + 1)
        source = next(place for place, count in enumerate(after) if count > before[place])
        return source, before[source]


class Mixture(Rows):
    def __init__(self, sources: Sequence[Source], weights: Sequence[float], seed: int) -> None:
        """Every source is at its start."""
        self.sources, self.weights, self._seed = sources, weights, seed
        self.length, self.count = sources[0].length, None
        self.fingerprint = " ".join(source.fingerprint for source in sources)
        self._interleaving = Interleaving(weights)
        self._orders = list(range(len(sources)))
        self._ahead = [0] * len(sources)  # Each source's rows, less its turns at these weights.
        self._resting: list[Position] = []

    def resume(self, stored: Sequence[Position], index: int) -> None:
        """From row `index` on, each source goes on from its position."""
        active, self._resting = positions.carry_over(stored, self.sources)
        turns = self._interleaving.counts(index)
        self._orders = [position.order for position in active]
        self._ahead = [position.rows - had for position, had in zip(active, turns, strict=True)]

    def positions(self, index: int) -> list[Position]:
        """Where the sources stand before row `index`."""
        turns = self._interleaving.counts(index)
        active = [
            Position.of(source, self._orders[place], self._ahead[place] + turns[place])
            for place, source in enumerate(self.sources)
        ]
        return active + self._resting

    def row(self, index: int) -> Batch:
        place, turns = self._interleaving.turn(index)
        seed = self._seed + self._orders[place]
        return self.sources[place].row(seed, self._ahead[place] + turns)

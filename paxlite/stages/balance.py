"""Splits the layers among the chunks so that the slowest stage is as fast as can be."""

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence

Split = tuple[int, ...]  # Each chunk's count of layers.


def balanced_split(
    route: Sequence[int], layer_costs: Sequence[Sequence[float]], head_cost: float
) -> Split:
    """`layer_costs` has each layer's on each stage, whose policy it depends on."""
    mean_costs = [statistics.fmean(costs) for costs in layer_costs]
    split = _of_alike_layers(len(layer_costs[0]), route, mean_costs, head_cost)
    if all(len(set(costs)) == 1 for costs in layer_costs):
        return split
    totals = [list(itertools.accumulate(costs, initial=0.0)) for costs in layer_costs]

    def loads(split: Split) -> tuple[list[float], list[float]]:
        """The stages', and then the chunks', each with the heaviest first."""
        bounds = itertools.pairwise(itertools.accumulate(split, initial=0))
        chunks = [totals[s][b] - totals[s][a] for s, (a, b) in zip(route, bounds, strict=True)]
        chunks[-1] += head_cost
        stages = [0.0] * len(totals)
        for stage, load in zip(route, chunks, strict=True):
            stages[stage] += load
        return sorted(stages, reverse=True), sorted(chunks, reverse=True)

    filled = _with_the_least_limit([totals[stage] for stage in route], head_cost)
    split = min(_at_the_same_shares(split, totals[0]), filled, key=loads)
    while (better := min([split, *with_a_layer_moved(split)], key=loads)) != split:
        split = better
    return split


def with_a_layer_moved(split: Split) -> Iterator[Split]:
    for source, target in itertools.permutations(range(len(split)), 2):
        if split[source]:
            yield tuple(n - (i == source) + (i == target) for i, n in enumerate(split))


def _of_alike_layers(
    num_layers: int, route: Sequence[int], layer_costs: Sequence[float], head_cost: float
) -> Split:
    """A tie goes to the later chunk, which has fewer microbatches in flight."""
    split, load = [0] * len(route), [0.0] * len(layer_costs)
    load[route[-1]] = head_cost

    def loads_with_one_more(chunk: int) -> tuple[float, float, int]:
        cost = layer_costs[route[chunk]]
        own = split[chunk] * cost + head_cost * (chunk == len(route) - 1)
        return load[route[chunk]] + cost, own, -chunk

    for _ in range(num_layers):
        chunk = min(range(len(route)), key=loads_with_one_more)
        split[chunk] += 1
        load[route[chunk]] += layer_costs[route[chunk]]
    return tuple(split)


def _at_the_same_shares(split: Split, totals: Sequence[float]) -> Split:
    """Gives each chunk the share of the layers' cost that `split` gives it of their number."""
    count = sum(split)
    shares = (before / count for before in itertools.accumulate(split[:-1]))
    cuts = [0, *(bisect.bisect_left(totals, share * totals[-1]) for share in shares), count]
    return tuple(b - a for a, b in itertools.pairwise(cuts))


def _with_the_least_limit(totals: Sequence[Sequence[float]], head_cost: float) -> Split:
    """The split whose heaviest chunk is lightest: the best, where each stage has one chunk.

    `totals` has, for each chunk, what the layers before each cut would cost there.
    """

    def filled_to(limit: float) -> Split:
        """From the last chunk to the first. It lacks the layers that found no room."""
        split, end, room = [], len(totals[0]) - 1, limit - head_cost
        for own in reversed(totals):
            start = bisect.bisect_left(own, own[end] - room, hi=end)
            split.append(end - start)
            end, room = start, limit
        return tuple(reversed(split))

    too_low, enough = head_cost, head_cost + 2 * totals[-1][-1]
    while enough - too_low > 1e-9 * enough:
        limit = (too_low + enough) / 2
        if sum(filled_to(limit)) == len(totals[0]) - 1:
            enough = limit
        else:
            too_low = limit
    return filled_to(enough)

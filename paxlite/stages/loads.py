"""How often a step's whole batch has chosen each expert, and what follows from that.

The counts are among a unit's sums, one `[layers, experts]` array for each router of each bank. So
they add up over microbatches and devices as the rest do, and no layout changes them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paxlite import trees
from paxlite.layers.contract import Sums
from paxlite.layers.experts.router import bias_name
from paxlite.layers.sown import LOADS, Sown
from paxlite.stages.units import Bank, Unit
from paxlite.trees import Weights

Counts = Mapping[str, jax.Array]  # A bank's, by the router's name.


class Fullest(NamedTuple):
    """The most tokens that an expert has been chosen by."""

    load: jax.Array  # Over the mean for its router.
    collapse: jax.Array  # From 0 at that mean, to 1 if they are all the tokens.


def shapes(banks: Sequence[Bank]) -> dict[str, tuple[int, ...]]:
    """Of one replica's counts, by their names among the sums."""
    return {
        _name(place, name): (len(bank.layers), router.num_experts)
        for place, bank in enumerate(banks)
        for name, router in bank.routers.items()
    }


def counted(banks: Sequence[Bank], sown: Sequence[Sown]) -> Sums:
    """From what each bank's layers have kept for some rows."""
    return {
        _name(place, name): kept[LOADS][name].sum(axis=1)
        for place, (bank, kept) in enumerate(zip(banks, sown, strict=True))
        for name in bank.routers
    }


def of_the_batch(units: Sequence[Unit], sums: Sequence[Sums]) -> dict[Bank, Counts]:
    """From the units' sums, which have a replica axis."""
    return {
        bank: {name: own[_name(place, name)].sum(axis=0) for name in bank.routers}
        for unit, own in zip(units, sums, strict=True)
        for place, bank in enumerate(unit.banks)
    }


def fullest(counts: Mapping[Bank, Counts]) -> Fullest:
    """Among all these layers."""
    over_mean, of_the_way = [jnp.float32(0)], [jnp.float32(0)]
    for bank, own in counts.items():
        for name, router in bank.routers.items():
            counts_LE = own[name]
            load = (counts_LE.max(axis=1) / jnp.maximum(counts_LE.mean(axis=1), 1e-9)).max()
            over_mean.append(load)
            if (highest := router.num_experts / router.experts_per_token) > 1:
                of_the_way.append((load - 1) / (highest - 1))
    return Fullest(jnp.stack(over_mean).max(), jnp.stack(of_the_way).max())


def with_biases_moved(bank: Bank, weights: Weights, counts: Counts, is_taken: jax.Array) -> Weights:
    """Each router's bias goes a step up for an expert below the mean, and down for one above."""
    old, moved = trees.by_name(weights), {}
    for name, router in bank.routers.items():
        if (bias := bias_name(name)) in bank.assignment.biases:
            counts_LE = counts[name]
            direction_LE = jnp.sign(
                counts_LE.sum(axis=1, keepdims=True) - counts_LE * router.num_experts
            )
            moved[bias] = old[bias] + jnp.where(is_taken, router.bias_rate or 0, 0) * direction_LE
    return trees.replaced(weights, moved)


def _name(place: int, router: str) -> str:
    """By the bank's place in its unit, so that it is the same for units that share programs."""
    return f"{LOADS}/{place}/{router}"

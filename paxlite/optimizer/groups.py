"""Which weights are trained, and with which settings: `FROZEN` and `PARAMETER_GROUPS`.

Both are regular expressions, searched for in a weight's path. A path starts with the weight's
owner: `embedding`, `head`, or a layer such as `layers/3`.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import optax

from paxlite import trees
from paxlite.optimizer.factories import Factory
from paxlite.trees import Weights


@dataclasses.dataclass(frozen=True)
class Group:
    """Settings for the weights that `expression` matches. None: as for the rest.

    Groups with the same settings are equal, so that layers which they treat alike can be stacked.
    """

    expression: str = dataclasses.field(compare=False)
    learning_rate_scale: float = 1.0
    weight_decay: float | None = None
    factory: Factory | None = None


Groups = tuple[Group, ...]

REST = Group("")  # It comes after the others, and matches every path.


class Members(NamedTuple):
    """One owner's weights in one group. They have an optimizer's state together."""

    group: Group
    names: frozenset[str]  # As `trees.by_name` gives them.
    # How many experts they have along their first axis, each with a state of its own. Or None.
    experts: int | None = None


class ExpertWeights(NamedTuple):
    """Those of an owner's weights that experts make special, by name."""

    stacked: Mapping[str, int]  # With how many experts each has.
    biases: frozenset[str]  # Routers'. They follow the loads, not a gradient.


NO_EXPERTS = ExpertWeights({}, frozenset())


class GroupStates(NamedTuple):
    """The state of an owner with weights in several groups. With one, it is that group's alone."""

    groups: tuple[optax.OptState, ...]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """How one owner's weights are trained. It is equal for layers that are treated alike."""

    members: tuple[Members, ...]  # In the groups' order. A group with no weight here is left out.
    biases: frozenset[str] = frozenset()  # Those of its routers that are not frozen.

    @functools.cached_property
    def trained(self) -> frozenset[str]:
        """The weights that have a gradient."""
        return frozenset(name for members in self.members for name in members.names)

    @property
    def changed(self) -> frozenset[str]:
        """The weights that are not frozen."""
        return self.trained | self.biases

    def joined(self, states: Sequence[optax.OptState]) -> optax.OptState | None:
        """The owner's state, from one for each of `members`."""
        if not states:
            return None
        return states[0] if len(states) == 1 else GroupStates(tuple(states))

    def split(self, state: optax.OptState | None) -> Sequence[optax.OptState]:
        if state is None and not self.members:
            return ()
        return state.groups if isinstance(state, GroupStates) else (state,)


def assign(
    frozen: Sequence[str], groups: Groups, owner: str, weights: Weights, special: ExpertWeights
) -> Assignment:
    """A weight that is not frozen goes to the first group that matches it."""
    groups = (*groups, REST)
    expressions = [group.expression for group in groups]
    names: dict[tuple[int, int], set[str]] = {}  # By the group's place, and the number of experts.
    free = {n: p for n, p in paths(owner, weights).items() if first_match(frozen, p) is None}
    for name, path in free.items():
        place = first_match(expressions, path)
        if place is not None and name not in special.biases:
            names.setdefault((place, special.stacked.get(name, 0)), set()).add(name)
    members = (
        Members(groups[place], frozenset(names[place, experts]), experts or None)
        for place, experts in sorted(names)
    )
    return Assignment(tuple(members), special.biases.intersection(free))


def paths(owner: str, weights: Weights) -> dict[str, str]:
    """By each weight's name, the path that expressions are searched for in."""
    return {
        trees.name_of(keys): f"{owner}/{jax.tree_util.keystr(keys, simple=True, separator='/')}"
        for keys, _ in jax.tree.leaves_with_path(weights)
    }


def first_match(expressions: Sequence[str], path: str) -> int | None:
    return next((i for i, text in enumerate(expressions) if _compiled(text).search(path)), None)


_compiled = functools.cache(re.compile)  # The cache in `re` holds fewer than a model has layers.

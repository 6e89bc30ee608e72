"""Fits a stored optimizer's state to a run with another `FROZEN` or other `PARAMETER_GROUPS`.

It goes by the arrays' names and shapes alone, as any resume does. A weight keeps its state if its
old group and its new one hold the same arrays for it, wherever those groups come in the list.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping

from paxlite.checkpoints.checked import Arrays
from paxlite.checkpoints.pieces import Fill, Piece, name_of, owner_and_rest
from paxlite.optimizer.groups import GroupStates
from paxlite.trees import Path


@dataclasses.dataclass
class CarryOver:
    """Where each array of the run's optimizer comes from, and what that means for each weight."""

    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # The rest start afresh.
    # Weights, by the paths that `FROZEN` is searched for in.
    kept: list[str] = dataclasses.field(default_factory=list)
    fresh: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)
    # Those that would share a count of steps with weights that have taken another number.
    out_of_step: list[str] = dataclasses.field(default_factory=list)
    # The stored arrays that belong to the weights in `kept`.
    in_use: set[str] = dataclasses.field(default_factory=set)

    def filled_by(self, fill: Fill, fresh: Mapping[Path, list[Piece]]) -> Fill:
        """Fills pieces of the run's state: from `fresh`, or what `fill` reads by the old names."""

        def fill_carried(wanted: list[Piece], holders: int) -> None:
            stored = []
            for piece in wanted:
                if piece.path in fresh:
                    (same,) = (other for other in fresh[piece.path] if other.where == piece.where)
                    piece.data[...] = same.data
                elif source := self.sources.get(name_of(piece.path)):
                    stored.append(piece._replace(path=tuple(source.split("."))))
                else:
                    stored.append(piece)
            if stored:
                fill(stored, holders)

        return fill_carried


def plan(stored: Arrays, wanted: Arrays) -> CarryOver:
    """Both list the same weights."""
    carry_over = CarryOver()
    old, new = _states(stored), _states(wanted)
    for owner in new:
        for state in new[owner]:
            _carry(carry_over, state, old[owner])
        has_state = {weight for state in new[owner] for weight in state.own}
        carry_over.dropped += [w for state in old[owner] for w in state.own if w not in has_state]
    return carry_over


def joined_weights(stored: Arrays) -> list[str]:
    """The arrays that hold the state of several weights at once, as after `optax.flatten`."""
    states = (state for own in _states(stored).values() for state in own if not state.own)
    names = (name for state in states for name in state.shared.values())
    return [name for name in names if stored[name]["shape"] and "float" in stored[name]["dtype"]]


@dataclasses.dataclass
class _State:
    """The arrays of one owner in one group, each by its slot: the rest of its name."""

    arrays: Arrays
    shared: dict[str, str] = dataclasses.field(default_factory=dict)  # Such as a count of steps.
    own: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # By the weight.

    def form(self, weight: str | None) -> dict[str, object]:
        """What it holds for `weight`, which tells one optimizer from another."""
        names = self.shared | self.own.get(weight or "", {})
        entries = {slot: self.arrays[name] for slot, name in names.items()}
        return {slot: (entry["dtype"], list(entry["shape"])) for slot, entry in entries.items()}

    @property
    def shared_values(self) -> dict[str, object]:
        return {slot: self.arrays[name]["checksum"] for slot, name in self.shared.items()}


def _carry(carry_over: CarryOver, state: _State, stored: list[_State]) -> None:
    if not state.own:  # It has only a count, or `optax.flatten` has joined its weights.
        if same := [old for old in stored if not old.own and old.form(None) == state.form(None)]:
            carry_over.sources |= _paired(state.shared, same[0].shared)
        return

    origins = {w: old for w in state.own for old in stored if old.form(w) == state.form(w)}
    carry_over.kept += origins
    carry_over.fresh += [weight for weight in state.own if weight not in origins]
    for weight, old in origins.items():
        carry_over.sources |= _paired(state.own[weight], old.own[weight])
        carry_over.in_use.update(old.own[weight].values())
    if origins and state.shared:
        first = next(iter(origins.values()))
        carry_over.sources |= _paired(state.shared, first.shared)
        in_step = {w for w, old in origins.items() if old.shared_values == first.shared_values}
        carry_over.out_of_step += [weight for weight in state.own if weight not in in_step]


def _paired(new: Mapping[str, str], old: Mapping[str, str]) -> dict[str, str]:
    return {name: old[slot] for slot, name in new.items()}


def _states(arrays: Arrays) -> dict[Path, list[_State]]:
    """For each owner of weights, the state of each of its groups."""
    weights: dict[Path, set[Path]] = collections.defaultdict(set)
    for _, owner, keys in _starting_with("weights", arrays):
        weights[owner].add(keys)

    names: dict[tuple[Path, Path], dict[Path, str]] = collections.defaultdict(dict)
    for name, owner, keys in _starting_with("optimizer", arrays):
        group = keys[:2] if keys[:1] == GroupStates._fields else ()
        names[owner, group][keys[len(group) :]] = name

    states: dict[Path, list[_State]] = {owner: [] for owner in weights}
    for (owner, _), by_keys in names.items():
        states.setdefault(owner, []).append(state := _State(arrays))
        for keys, name in by_keys.items():
            weight, slot = _weight_and_slot(keys, by_keys, weights[owner])
            if weight:
                state.own.setdefault("/".join((*owner, *weight)), {})[slot] = name
            else:
                state.shared[slot] = name
    return collections.defaultdict(list, states)


def _starting_with(first: str, names: Iterable[str]) -> list[tuple[str, Path, Path]]:
    paths = {name: tuple(name.split(".")) for name in names if name.startswith(f"{first}.")}
    return [(name, *owner_and_rest(path)) for name, path in paths.items()]


def _weight_and_slot(
    keys: Path, every: Collection[Path], weights: Collection[Path]
) -> tuple[Path, str]:
    """The weight's path among `keys`, if any, and `keys` with a star in its place.

    It starts where the state holds only weights, so Adam's `count` is no weight of that name.
    """

    def leading(keys: Path) -> Path:
        return next((keys[:end] for end in range(1, len(keys) + 1) if keys[:end] in weights), ())

    for start in range(len(keys)):
        beside = (other[start:] for other in every if other[:start] == keys[:start])
        if (weight := leading(keys[start:])) and all(map(leading, beside)):
            return weight, name_of((*keys[:start], "*", *keys[start + len(weight) :]))
    return (), name_of(keys)

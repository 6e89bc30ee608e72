"""Refuses an expression in `FROZEN` or `PARAMETER_GROUPS` that would have no effect."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from paxlite import trees
from paxlite.errors import InputError
from paxlite.layers import lora
from paxlite.layers.embedding import TABLE
from paxlite.optimizer import groups, weight_decay
from paxlite.optimizer.groups import ExpertWeights, Group
from paxlite.optimizer.rule import Optimizer
from paxlite.trees import Weights

_FROZEN, _GROUPS = "FROZEN", "PARAMETER_GROUPS"
_BASE = "the base that LORA_RANK freezes"
_TABLE, _HEADS_TABLE = f"embedding/{TABLE}", f"head/{TABLE}"


def check(
    optimizer: Optimizer,
    owners: Mapping[str, Weights],
    special: Mapping[str, ExpertWeights],
    has_adapters: bool,
) -> None:
    frozen = optimizer.frozen_expressions
    if not frozen and not optimizer.groups:
        return
    is_decayed: dict[str, bool] = {}  # For every weight, by its path.
    biases: set[str] = set()  # Routers', which no optimizer is given.
    for owner, weights in owners.items():
        decayed = trees.by_name(weight_decay.is_decayed(weights))
        paths = groups.paths(owner, weights)
        is_decayed |= {path: decayed[name] for name, path in paths.items()}
        biases |= {paths[name] for name in special[owner].biases}

    taken: dict[str, str] = {}  # By a weight's path, what has matched it first.
    if has_adapters:
        taken = {path: _BASE for path in is_decayed if not lora.is_adapter(path.split("/"))}
    for expression in frozen:
        taken |= dict.fromkeys(_matches(_FROZEN, expression, is_decayed), _FROZEN)
    if taken.keys() | biases == is_decayed.keys():
        raise InputError(
            f"FROZEN is {list(frozen)}, which matches every weight, so nothing would be trained. "
            "Leave some out.",
            _FROZEN,
        )
    for group in optimizer.groups:
        found = _matches(_GROUPS, group.expression, is_decayed)
        found = [path for path in found if path not in biases]
        if not found:
            raise InputError(
                f"the group {group.expression!r} of PARAMETER_GROUPS matches only routers' biases, "
                "which no optimizer is given. Remove it: ROUTER_BIAS_RATE says how they move.",
                _GROUPS,
            )
        own = [path for path in found if path not in taken]
        if not own:
            raise _shadowed(group, [taken[path] for path in found])
        _check_decay(optimizer, group, has_matrix=any(is_decayed[path] for path in own))
        taken |= dict.fromkeys(own, f"the group {group.expression!r}")


def compiled(macro: str, expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{macro} has {expression!r}, which is not a regular expression: {error}. It is "
            "searched for anywhere in a path, so 'attention' needs no *, and any text is '.*'.",
            macro,
        ) from None


def _matches(macro: str, expression: str, paths: Collection[str]) -> list[str]:
    """The paths that `expression` matches, of which there must be one."""
    pattern = compiled(macro, expression)
    if found := [path for path in paths if pattern.search(path)]:
        return found
    if pattern.search(_HEADS_TABLE) and _TABLE in paths:
        raise InputError(
            f"{macro} has {expression!r}, but with TIE_EMBEDDINGS there is no {_HEADS_TABLE}: the "
            f"head uses {_TABLE}. Name that, or set TIE_EMBEDDINGS = False.",
            macro,
        )
    raise InputError(
        f"{macro} has {expression!r}, which matches no weight. Change or remove it. The weights "
        f"have paths such as {', '.join(_examples(expression, list(paths)))}.",
        macro,
    )


def _examples(expression: str, paths: Sequence[str]) -> Collection[str]:
    """The two that are most like `expression`, and those at both ends of the model."""
    nearest = difflib.get_close_matches(expression, paths, n=2, cutoff=0)
    last_layers = [path for path in paths if path.startswith("layers/")][-1:]
    return dict.fromkeys([*nearest, paths[0], *last_layers, paths[-1]])


def _shadowed(group: Group, takers: Sequence[str]) -> InputError:
    if _BASE in takers:
        return InputError(
            f"the group {group.expression!r} of PARAMETER_GROUPS has no weight, since what it "
            f"matches is in {_BASE}. Remove it, or name adapters, as 'lora_[ab]$' does.",
            _GROUPS,
        )
    advice = "narrow FROZEN" if set(takers) == {_FROZEN} else "put it earlier, or narrow the others"
    return InputError(
        f"the group {group.expression!r} of PARAMETER_GROUPS has no weight, since all that it "
        f"matches go to {' or '.join(dict.fromkeys(takers))}. The first match applies, and FROZEN "
        f"comes before any group: remove this one, or {advice}.",
        *([_GROUPS, _FROZEN] if _FROZEN in takers else [_GROUPS]),
    )


def _check_decay(optimizer: Optimizer, group: Group, has_matrix: bool) -> None:
    if group.weight_decay is None:
        return
    fact = f"the group {group.expression!r} has WEIGHT_DECAY {group.weight_decay:g}"
    if group.weight_decay and not has_matrix:
        raise InputError(
            f"{fact}, but only matrices are decayed, and it has none. Remove that key.", _GROUPS
        )
    factory = optimizer.rule(group).description
    if factory.own_decay:
        raise InputError(
            f"{fact}, but {factory.name}.{factory.own_decay} is bound, and takes its place. Remove "
            f"one of them. For another {factory.own_decay} in this group, give it an OPTIMIZER "
            f"with a scope, such as @mine/{factory.name}, and bind it there.",
            _GROUPS,
        )

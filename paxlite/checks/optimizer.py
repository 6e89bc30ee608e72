"""Refuses an optimizer that cannot mean here what its authors meant, and warns of one that differs.

It goes by the types in the state and by what depends on what in a traced update. So it sees through
any factory, and computes nothing.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn, primitives

from paxlite import jaxprs, trees
from paxlite.errors import InputError, blamed_on_input
from paxlite.layers.stack import take
from paxlite.optimizer import shadows, weight_decay
from paxlite.optimizer.factories import Decay
from paxlite.optimizer.groups import ExpertWeights, Group
from paxlite.optimizer.rule import Optimizer, Rule
from paxlite.trees import Tree, Weights

logger = logging.getLogger(__name__)

_RATE = jax.ShapeDtypeStruct((), jnp.float32)
_NEEDS_LOSS = "needs the loss, but an optimizer is given only gradients and weights"
_LINE_SEARCH = (
    "a line search, as optax.lbfgs has, which needs the loss at points of its own choosing. "
    "Choose another optimizer"
)
# By the type of its state: what a transformation is, why it cannot run, and the way out.
_REFUSED = {
    optax.LookaheadState: "optax.lookahead, which needs a fast and a slow set of weights. "
    "Use its fast optimizer alone, or optax.contrib.schedule_free_adamw for averaged weights",
    optax.ScaleByZoomLinesearchState: _LINE_SEARCH,
    optax.ScaleByBacktrackingLinesearchState: _LINE_SEARCH,
    optax.contrib.MomoState: f"optax.contrib.momo, which {_NEEDS_LOSS}. Use optax.sgd",
    optax.contrib.MomoAdamState: f"optax.contrib.momo_adam, which {_NEEDS_LOSS}. Use optax.adamw",
    optax.contrib.ReduceLROnPlateauState: f"optax.contrib.reduce_on_plateau, which {_NEEDS_LOSS}. "
    "Lower the rate with LR_SCHEDULE",
    optax.contrib.HutchinsonState: "optax.contrib.sophia's estimate of the Hessian, which needs to "
    "call the loss. Choose another optimizer",
    optax.contrib.DifferentiallyPrivateAggregateState: "optax.contrib.dpsgd, which needs each "
    "example's gradient. It is given the batch's, so nothing would be private. Choose another "
    "optimizer",
}


class _Source(NamedTuple):
    """An input of an update."""

    what: str  # "rate", "gradient" or "weight".
    weight: str = ""


_Sources = dict[str, frozenset[_Source]]  # By the name of a weight.


def check(
    optimizer: Optimizer, owners: Mapping[str, Weights], special: Mapping[str, ExpertWeights]
) -> None:
    """`owners` has the shapes of the weights of `embedding`, `head`, `layers/0` and so on."""
    doing = "calling LR_SCHEDULE with a traced step (if it makes a schedule, add () to it)"
    with blamed_on_input(doing, "LR_SCHEDULE"):
        jax.eval_shape(lambda: jnp.float32(optimizer.schedule(jnp.int32(0))).reshape(()))

    trials: dict[str, list[_Trial]] = {}  # By what a message calls their optimizer.
    for owner, group, weights in _distinct_uses(optimizer, owners, special):
        rule = optimizer.rule(group)
        macro, setting = "OPTIMIZER", "OPTIMIZER"
        if group.factory:
            macro, setting = "PARAMETER_GROUPS", f"the OPTIMIZER of the group {group.expression!r}"
        name = f"{setting}, {rule.description.name},"
        with blamed_on_input(f"an update with {name} given the weights of {owner} alone,", macro):
            trial = _Trial(rule, weights)
            if reason := next(_obstacles(trial), None):
                raise InputError(f"{name} {reason}.", macro)
        trials.setdefault(name, []).append(trial)
    for name, own in trials.items():
        for difference in _differences(own):
            logger.warning("%s %s.", name, difference)


def _distinct_uses(
    optimizer: Optimizer, owners: Mapping[str, Weights], special: Mapping[str, ExpertWeights]
) -> Iterator[tuple[str, Group, Weights]]:
    """Each tree of weights that a rule is given, with the first owner and group to give it."""
    seen = set()
    for owner, weights in owners.items():
        shapes = {name: (w.shape, w.dtype) for name, w in trees.by_name(weights).items()}
        for group, names, experts in optimizer.assignment(owner, weights, special[owner]).members:
            use = optimizer.rule(group), frozenset((name, shapes[name]) for name in names)
            if use not in seen:
                seen.add(use)
                own = trees.selected(weights, names)
                yield owner, group, jax.eval_shape(lambda w: take(w, 0), own) if experts else own


def _obstacles(trial: "_Trial") -> Iterator[str]:
    """Those that the state shows come first, since with them an update cannot be traced."""
    if trial.rule.description.function is optax.scale_by_rprop:
        yield "is a part of an optimizer, and by itself climbs the loss. Use optax.rprop"
    for state_type, reason in _REFUSED.items():
        if trial.states(state_type):
            yield f"uses {reason}"
    if any(state.cache is None for state in trial.states(optax.contrib.SAMState)):
        yield "uses optax.contrib.sam with opaque_mode, which needs to call the loss. Turn it off"

    shadowed = shadows.find(trees.by_name(trial.state)).keys() & trees.by_name(trial.weights)
    copies = [
        getattr(s, kind.copies) for kind in shadows.KINDS for s in trial.states(kind.state_type)
    ]
    if len(jax.tree.leaves(copies)) != len(shadowed):
        yield (
            "nests or flattens optax.contrib.schedule_free or sam, so the weights for evaluation "
            "cannot be found. Give each weight to one of them, as it is"
        )
    for weight, sources in trial.sources_of_changes.items():
        if weight in shadowed and not sources:
            yield (
                f"freezes {weight} after optax.contrib.schedule_free or sam has moved its own "
                "copy, which evaluation would use. Freeze it with optax.partition"
            )


def _differences(trials: list["_Trial"]) -> Iterator[str]:
    if not any(trial.follows_rate() for trial in trials):
        yield "keeps the first step's rate, so LR_SCHEDULE will not change it"
    if any(trial.looks_across_weights() for trial in trials):
        yield (
            "looks across weights, as clip_by_global_norm and Prodigy do. It sees one layer at a "
            "time, so each layer has its own norm or step size. For clipping, CLIP_NORM is global"
        )
    if twice := next((trial for trial in trials if trial.decays_twice()), None):
        yield (
            f"seems to decay the weights itself, and WEIGHT_DECAY, {twice.rule.weight_decay:g}, is "
            "added to that. For one decay, set WEIGHT_DECAY = 0, or let the factory take "
            "weight_decay and mask and hand them on"
        )
    if any(trial.states(optax.AddNoiseState) for trial in trials):
        yield "starts each layer from the same key, so all layers get the same noise"


@dataclasses.dataclass(frozen=True)
class _Trial:
    """An optimizer, traced on the shapes of one tree of weights."""

    rule: Rule
    weights: Weights

    @functools.cached_property
    def state(self) -> optax.OptState:
        with _without_absls_log():  # `lookahead` complains there, before it can be refused.
            return jax.eval_shape(self.rule.init, self.weights, _RATE)

    def states(self, state_type: type) -> list[optax.OptState]:
        """The parts of the state that have this type, at any depth."""
        return list(_nodes(self.state, state_type))

    @functools.cached_property
    def sources_of_changes(self) -> _Sources:
        """Of the second update, since an estimate that one makes may show only in the next."""

        def second_changes(
            rate: jax.Array, gradients: Weights, weights: Weights, state: optax.OptState
        ) -> dict[str, jax.Array]:
            _, state = self.rule.update(gradients, state, weights, rate)
            own = self.rule.own_update(gradients, state, weights, rate)
            return trees.by_name(own.changes)

        return self._sources(second_changes, _tests_finiteness)

    def follows_rate(self) -> bool:
        return any(_Source("rate") in sources for sources in self.sources_of_changes.values())

    def looks_across_weights(self) -> bool:
        return any(
            source.what != "rate" and source.weight != weight
            for weight, sources in self.sources_of_changes.items()
            for source in sources
        )

    def decays_twice(self) -> bool:
        factory = self.rule.description
        may_hide_decay = factory.decay is Decay.ADDED and not factory.is_known
        return self.rule.adds_decay and may_hide_decay and self._decays()

    def _decays(self) -> bool:
        """Whether a matrix's step depends on its entries. LAMB's depends only on their norm."""

        def steps(
            rate: jax.Array, gradients: Weights, weights: Weights, state: optax.OptState
        ) -> dict[str, jax.Array]:
            return self.rule.own_update(gradients, state, weights, rate).steps()

        sources = self._sources(steps, _reduces)
        matrices = weight_decay.matrices(self.weights)
        return any(_Source("weight", name) in sources[name] for name in matrices)

    def _sources(
        self, function: Callable[..., dict[str, jax.Array]], stops: Callable[[JaxprEqn], bool]
    ) -> _Sources:
        trace = jax.make_jaxpr(function, return_shape=True)
        traced, results = trace(_RATE, self.weights, self.weights, self.state)
        names = trees.by_name(self.weights)
        marks = [frozenset([_Source("rate")])]
        for what in ("gradient", "weight"):
            marks += [frozenset([_Source(what, name)]) for name in names]
        marks += [frozenset()] * len(jax.tree.leaves(self.state))
        found = jaxprs.spread(traced.jaxpr, marks, stops)
        return dict(zip(sorted(results), found, strict=True))


@contextlib.contextmanager
def _without_absls_log() -> Iterator[None]:
    absl, drop = logging.getLogger("absl"), lambda record: False
    absl.addFilter(drop)
    try:
        yield
    finally:
        absl.removeFilter(drop)


def _nodes(tree: Tree, node_type: type) -> Iterator[Tree]:
    if isinstance(tree, node_type):
        yield tree
    children = jax.tree.leaves(tree, is_leaf=lambda node: node is not tree)
    for child in children:
        if child is not tree:
            yield from _nodes(child, node_type)


def _tests_finiteness(eqn: JaxprEqn) -> bool:
    """A step that is not finite never reaches the optimizer, so such a test decides nothing."""
    return eqn.primitive is primitives.is_finite_p


def _reduces(eqn: JaxprEqn) -> bool:
    is_reduction = eqn.primitive in (primitives.reduce_sum_p, primitives.reduce_max_p)
    return is_reduction or jaxprs.is_product(eqn)

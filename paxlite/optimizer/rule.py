"""The update rule: any Optax optimizer, with a schedule, weight decay and global clipping.

`Optimizer` deals an owner's weights out to their groups, and a `Rule` updates those of one group.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

from paxlite import trees
from paxlite.errors import NonNegative, Positive
from paxlite.optimizer import weight_decay
from paxlite.optimizer.factories import Decay, Description, Factory, describe
from paxlite.optimizer.groups import (
    NO_EXPERTS,
    Assignment,
    ExpertWeights,
    Group,
    Groups,
    Members,
    assign,
)
from paxlite.optimizer.schedules import Schedule
from paxlite.optimizer.weight_decay import Update
from paxlite.trees import TreeFunction, Weights


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The update rule's settings.

    Attributes:
        factory: is given each step's learning rate as a scalar. So a schedule follows the run's
            steps, not a count in the optimizer's state, which a skipped step would leave behind.
        weight_decay: on matrices. `factories` says how it reaches each optimizer.
        clip_norm: the limit on the norm of the whole model's gradient. None: no limit.
        offload: keep the state in host memory between updates: for all stages, or for each.
        frozen: regular expressions for the paths of the weights that are not trained.
        groups: other settings for some weights. The first that matches a weight applies.
    """

    factory: Factory
    schedule: Schedule
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = None
    offload: bool | tuple[bool, ...] = False
    frozen: str | tuple[str, ...] = ()
    groups: Groups = ()

    @property
    def frozen_expressions(self) -> tuple[str, ...]:
        return (self.frozen,) if isinstance(self.frozen, str) else self.frozen

    @property
    def expressions(self) -> dict[str, list[str]]:
        """Those that decide which weights have a state together, by the macro that sets any."""
        groups = [group.expression for group in self.groups]
        by_macro = {"FROZEN": list(self.frozen_expressions), "PARAMETER_GROUPS": groups}
        return {macro: listed for macro, listed in by_macro.items() if listed}

    def is_offloaded(self, stage: int) -> bool:
        return self.offload if isinstance(self.offload, bool) else self.offload[stage]

    def assignment(
        self, owner: str, weights: Weights, special: ExpertWeights = NO_EXPERTS
    ) -> Assignment:
        """How the weights of `owner` are trained: `embedding`, `head`, or such as `layers/3`."""
        return assign(self.frozen_expressions, self.groups, owner, weights, special)

    def rule(self, group: Group) -> "Rule":
        decay = self.weight_decay if group.weight_decay is None else group.weight_decay
        return Rule(group.factory or self.factory, decay)

    def init(self, assignment: Assignment, weights: Weights) -> optax.OptState | None:
        """The state for one owner's trained weights. None if it has none."""
        first_rate = jnp.float32(self.schedule(jnp.int32(0)))
        states = []
        for members in assignment.members:
            init = _for(members, self.rule(members.group).init, first_rate)
            states.append(init(trees.selected(weights, members.names)))
        return assignment.joined(states)

    def update(
        self,
        assignment: Assignment,
        gradients: Weights,
        state: optax.OptState | None,
        weights: Weights,
        learning_rate: jax.Array,
    ) -> tuple[Weights, optax.OptState | None]:
        """The changes to one owner's trained weights, and their new state."""
        changes: dict[str, jax.Array] = {}
        states = []
        for members, old in zip(assignment.members, assignment.split(state), strict=True):
            update = _for(members, self.rule(members.group).update, learning_rate)
            own = functools.partial(trees.selected, names=members.names)
            own_changes, new = update(own(gradients), old, own(weights))
            changes |= trees.by_name(own_changes)
            states.append(new)
        return trees.replaced(weights, changes), assignment.joined(states)


def _for(members: Members, method: TreeFunction, rate: jax.Array) -> TreeFunction:
    """A rule's method at the group's rate. Like a layer's, an expert's matrix is seen by itself."""
    at_rate = lambda *arrays: method(*arrays, rate * members.group.learning_rate_scale)
    return jax.vmap(at_rate, axis_size=members.experts) if members.experts else at_rate


@dataclasses.dataclass(frozen=True)
class Rule:
    """One optimizer with its weight decay. It is given one owner's weights in one group."""

    factory: Factory
    weight_decay: float

    @functools.cached_property
    def description(self) -> Description:
        return describe(self.factory)

    @property
    def adds_decay(self) -> bool:
        return bool(self.weight_decay) and self.description.needs_decay_added

    def init(self, weights: Weights, learning_rate: jax.Array) -> optax.OptState:
        return self._transformation(learning_rate).init(weights)

    def update(
        self, gradients: Weights, state: optax.OptState, weights: Weights, learning_rate: jax.Array
    ) -> tuple[Weights, optax.OptState]:
        """The changes to those weights, and their new state."""
        update = self.own_update(gradients, state, weights, learning_rate)
        if not self.adds_decay:
            return update.changes, update.state
        if self.description.decay is Decay.REPLACED and weight_decay.schedule_free(state):
            # Its own decay follows its own warm-up, but has no mask. The compiler keeps only what
            # is used of each update.
            factory = functools.partial(self.factory, weight_decay=self.weight_decay)
            decaying = dataclasses.replace(self, factory=factory)
            other = decaying.own_update(gradients, state, weights, learning_rate)
            update = update.with_matrices_of(other)
        else:
            update = update.decayed(self._shrinkage(update, weights, learning_rate))
        return update.changes, update.state

    def own_update(
        self, gradients: Weights, state: optax.OptState, weights: Weights, learning_rate: jax.Array
    ) -> Update:
        """What the factory's optimizer does, before any decay is added."""
        rule = self._transformation(learning_rate)
        state = _with_current_settings(state, rule, weights)
        changes, new_state = rule.update(gradients, state, weights)
        return Update(changes, state, new_state)

    def _transformation(self, learning_rate: jax.Array) -> optax.GradientTransformation:
        options = self.description.options(self.weight_decay)
        return self.factory(learning_rate=learning_rate, **options)

    def _shrinkage(
        self, update: Update, weights: Weights, learning_rate: jax.Array
    ) -> dict[str, jax.Array]:
        """By name, what the decay takes from each matrix in this update."""
        rate = learning_rate * self.weight_decay
        matrices = weight_decay.matrices(weights)
        if self.description.is_known:
            return {name: rate * matrix for name, matrix in matrices.items()}
        # A step of zero may be the gradient's doing. Where another gradient gives none either, the
        # optimizer leaves the weight alone: for good, or as `MultiSteps` does, for this step.
        ones = jax.tree.map(jnp.ones_like, weights)
        steps = update.steps()
        other_steps = self.own_update(ones, update.old_state, weights, learning_rate).steps()
        shrinkage = {}
        for name, matrix in matrices.items():
            is_trained = steps[name].any() | other_steps[name].any()
            shrinkage[name] = jnp.where(is_trained, rate, 0) * matrix
        return shrinkage


def _with_current_settings(
    state: optax.OptState, rule: optax.GradientTransformation, weights: Weights
) -> optax.OptState:
    """`inject_hyperparams` goes by the settings in its state. They become those made for `rule`."""

    def is_setting(name: str) -> bool:
        *parents, last = name.split(".")
        return last == "learning_rate" or parents[-1:] == ["hyperparams"]

    settings = list(filter(is_setting, trees.by_name(state)))
    if not settings:
        return state
    current = trees.by_name(rule.init(weights))  # The compiler drops the rest of it.
    return trees.replaced(state, {name: current[name] for name in settings})

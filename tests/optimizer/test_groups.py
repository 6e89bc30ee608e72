"""Groups and frozen weights, against one Optax optimizer for each group."""

import functools

import jax
import numpy as np
import optax
from optax import contrib

from paxlite import trees
from paxlite.optimizer import shadows
from paxlite.optimizer.groups import Group
from paxlite.optimizer.rule import Optimizer
from tests import plain
from tests.optimizer.test_optimizer import (
    DECAY,
    WEIGHTS,
    adamw,
    by_optax,
    history,
    is_matrix,
    ours,
    schedule,
    weights_in,
)


def adamw_with(**settings):
    return Optimizer(optax.adamw, schedule, DECAY, **settings)


def trained_by(optimizer):
    assignment = optimizer.assignment("head", WEIGHTS)
    trained = functools.partial(trees.selected, names=assignment.trained)

    def update(gradients, state, weights, rate):
        own = trained(gradients), state, trained(weights)
        changes, state = optimizer.update(assignment, *own, rate)
        return jax.tree.map(np.zeros_like, WEIGHTS) | changes, state

    return history(lambda weights: optimizer.init(assignment, trained(weights)), update)


def test_each_weight_follows_the_first_group_that_matches_it():
    groups = (
        Group("kept", learning_rate_scale=0.25, factory=optax.lion),
        Group("head/ke", weight_decay=0.0),
        Group("scale", learning_rate_scale=3.0, factory=optax.sgd),
    )

    def expected(rate):
        rules = {
            "kept": optax.lion(rate / 4, weight_decay=DECAY, mask=is_matrix),
            "kernel": optax.adam(rate),
            "scale": optax.sgd(3 * rate),
            "unused": adamw(rate),
        }
        return optax.partition(rules, {name: name for name in rules})

    steps = trained_by(adamw_with(groups=groups))
    plain.assert_close(weights_in(steps), weights_in(by_optax(expected)))


def test_a_frozen_weight_has_no_state_whatever_group_matches_it():
    weights, state = trained_by(adamw_with(frozen="kept", groups=(Group("ke"),)))[-1]
    assert not any("kept" in name for name in trees.by_name(state))
    plain.assert_close(weights, by_optax(adamw)[-1][0] | {"kept": WEIGHTS["kept"]})


def test_an_owner_that_is_wholly_frozen_has_no_state():
    optimizer = adamw_with(frozen=("^head",))
    assignment = optimizer.assignment("head", WEIGHTS)
    assert (assignment.trained, optimizer.init(assignment, {})) == (frozenset(), None)
    assert optimizer.update(assignment, {}, None, {}, schedule(0)) == ({}, None)


def test_an_owner_in_one_group_has_optaxs_own_state():
    for optimizer in (adamw_with(), adamw_with(groups=(Group("layers"), Group("head")))):
        state = optimizer.init(optimizer.assignment("head", WEIGHTS), WEIGHTS)
        assert jax.tree.structure(state) == jax.tree.structure(adamw(0.1).init(WEIGHTS))


def test_layers_that_are_treated_alike_have_one_assignment():
    groups = Group("layers/2/", 0.5), Group("layers/3/", 0.5), Group("layers/4/", 0.25)
    optimizer = adamw_with(frozen=("layers/[01]/kept",), groups=groups)
    assignments = [optimizer.assignment(f"layers/{i}", WEIGHTS) for i in (0, 1, 2, 3, 4, 10, 20)]
    assert [assignments.index(assignment) for assignment in assignments] == [0, 0, 2, 2, 4, 5, 5]
    assert len(set(assignments)) == 4


def test_a_schedule_free_group_is_averaged_and_the_rest_is_not():
    group = Group("kernel|scale", factory=contrib.schedule_free_adamw)
    weights, state = trained_by(adamw_with(frozen="kept", groups=(group,)))[-1]
    averaged = shadows.evaluation_weights(*ours(contrib.schedule_free_adamw)[-1])
    expected = weights | {name: averaged[name] for name in ("kernel", "scale")}
    plain.assert_close(shadows.evaluation_weights(weights, state), expected)
    assert np.abs(averaged["kernel"] - weights["kernel"]).max() > 1e-3

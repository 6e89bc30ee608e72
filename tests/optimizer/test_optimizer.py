"""Wrappers and partitions, with weight decay and a schedule, against plain Optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from paxlite.optimizer import shadows
from paxlite.optimizer.rule import Optimizer
from tests import plain

DECAY, STEPS = 0.3, 5
SHAPES = {"kept": (3, 2), "kernel": (2, 3), "scale": (3,), "unused": (2, 2)}
KEPT = {name: name == "kept" for name in SHAPES}


def random_tree(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}


WEIGHTS = random_tree(0)
# One matrix has no gradient, which is no reason for AdamW to spare it.
GRADIENTS = [random_tree(1 + n) | {"unused": np.zeros((2, 2), "float32")} for n in range(STEPS)]


def schedule(steps_taken):
    return jnp.float32(0.1) * (2 + steps_taken % 3)


def is_matrix(weights):
    return jax.tree.map(lambda weight: weight.ndim == 2, weights)


def adamw(rate):
    return optax.adamw(rate, weight_decay=DECAY, mask=is_matrix)


def history(init, update):
    """The weights and the state after each step."""

    @jax.jit
    def step(weights, state, gradients, steps_taken):
        changes, state = update(gradients, state, weights, schedule(steps_taken))
        return optax.apply_updates(weights, changes), state

    after = [(WEIGHTS, jax.jit(init)(WEIGHTS))]
    for steps_taken, gradients in enumerate(GRADIENTS):
        after.append(step(*after[-1], gradients, steps_taken))
    return after[1:]


def ours(factory, weight_decay=DECAY):
    optimizer = Optimizer(factory, schedule, weight_decay)
    assignment = optimizer.assignment("head", WEIGHTS)
    return history(*(functools.partial(f, assignment) for f in (optimizer.init, optimizer.update)))


def by_optax(make):
    def update(gradients, state, weights, rate):
        return make(rate).update(gradients, state, weights)

    return history(make(schedule(0)).init, update)


def weights_in(steps):
    return [weights for weights, _ in steps]


def split(trained, kept):
    return optax.partition({False: trained, True: kept}, KEPT)


FREEZERS = {
    "set_to_zero": lambda inner: split(inner, optax.set_to_zero()),
    "a rate of zero": lambda inner: split(inner, optax.adam(0.0)),
    "selective_transform": lambda inner: optax.selective_transform(inner, freeze_mask=KEPT),
    "freeze, after": lambda inner: optax.chain(inner, optax.freeze(KEPT)),
    "freeze, before": lambda inner: optax.chain(optax.freeze(KEPT), inner),
}
WRAPPERS = {
    "MultiSteps": lambda inner: optax.MultiSteps(inner, 2),
    "conditionally_mask": lambda inner: optax.conditionally_mask(inner, lambda step: step > 1),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 2),
    "clipped": lambda inner: optax.chain(optax.clip(0.5), inner),
}


@pytest.mark.parametrize("name", FREEZERS)
def test_decay_leaves_a_frozen_weight_alone_and_no_other(name):
    weights, _ = ours(lambda learning_rate: FREEZERS[name](optax.adam(learning_rate)))[-1]
    np.testing.assert_array_equal(weights["kept"], WEIGHTS["kept"])
    expected, _ = by_optax(adamw)[-1]
    plain.assert_close(weights, expected | {"kept": WEIGHTS["kept"]})


@pytest.mark.parametrize("name", WRAPPERS)
def test_adam_in_a_wrapper_is_decayed_as_adamw_in_that_wrapper(name):
    wrap = WRAPPERS[name]
    steps = ours(lambda learning_rate: wrap(optax.adam(learning_rate)))
    plain.assert_close(weights_in(steps), weights_in(by_optax(lambda rate: wrap(adamw(rate)))))


def test_a_step_that_only_accumulates_changes_no_bit():
    steps = weights_in(ours(lambda learning_rate: optax.MultiSteps(optax.adam(learning_rate), 2)))
    jax.tree.map(np.testing.assert_array_equal, [steps[0], steps[2]], [WEIGHTS, steps[1]])


def test_adafactors_own_decay_takes_the_place_of_weight_decay():
    factory = functools.partial(optax.adafactor, weight_decay_rate=0.01)
    plain.assert_close(ours(factory), by_optax(factory))


def test_injected_rates_keep_their_ratios_and_follow_the_schedule():
    def two_rates(sgd, learning_rate):
        return split(sgd(learning_rate), sgd(learning_rate / 10))

    steps = ours(functools.partial(two_rates, optax.inject_hyperparams(optax.sgd)), weight_decay=0)
    expected = by_optax(functools.partial(two_rates, optax.sgd))
    plain.assert_close(weights_in(steps), weights_in(expected))


def on_matrices(make):
    """`make` with its own decay on the matrices, and with none on the rest."""
    return lambda rate: optax.partition(
        {True: make(rate, weight_decay=DECAY), False: make(rate, weight_decay=0.0)}, is_matrix
    )


def averaged(weights, state):
    """By Optax's own function, from a state of `on_matrices`."""
    averages = {}
    for name, weight in weights.items():
        own = state.inner_states[weight.ndim == 2].inner_state
        averages[name] = contrib.schedule_free_eval_params(own._replace(z=own.z[name]), weight)
    return averages


@pytest.mark.parametrize(
    "factory",
    [
        contrib.schedule_free_adamw,
        functools.partial(contrib.schedule_free_adamw, warmup_steps=3),
        functools.partial(contrib.schedule_free_sgd, b1=0.8, state_dtype=jnp.bfloat16),
    ],
    ids=["adamw", "its own warm-up", "sgd in bfloat16"],
)
def test_schedule_free_decays_and_averages_as_its_authors_do(factory):
    (weights, state), expected = ours(factory)[-1], by_optax(on_matrices(factory))[-1]
    plain.assert_close(weights, expected[0])
    plain.assert_close(jax.jit(shadows.evaluation_weights)(weights, state), averaged(*expected))


@pytest.mark.parametrize("name", ["clipped", "MultiSteps", "set_to_zero"])
def test_schedule_free_in_a_wrapper_is_decayed_within(name):
    wrap = (WRAPPERS | FREEZERS)[name]
    steps = ours(lambda learning_rate: wrap(contrib.schedule_free_adamw(learning_rate)))
    expected = by_optax(lambda rate: wrap(on_matrices(contrib.schedule_free_adamw)(rate)))
    plain.assert_close(weights_in(steps), weights_in(expected))
    evaluated = jax.jit(shadows.evaluation_weights)
    plain.assert_close(evaluated(*steps[-1]), evaluated(*expected[-1]))
    assert np.abs(evaluated(*steps[-1])["kernel"] - steps[-1][0]["kernel"]).max() > 1e-3


def test_sam_is_evaluated_where_it_last_descended_to():
    steps = ours(lambda learning_rate: contrib.sam(optax.sgd(learning_rate), optax.sgd(0.1)))
    evaluated = [jax.jit(shadows.evaluation_weights)(*step) for step in steps]
    _, second, _, fourth, _ = weights_in(steps)
    jax.tree.map(
        np.testing.assert_array_equal, evaluated, [WEIGHTS, second, second, fourth, fourth]
    )

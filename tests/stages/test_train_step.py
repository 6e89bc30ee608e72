"""The update: clipping, tied weights, and optimizers that must not see the layout."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from paxlite.optimizer.schedules import WarmupCosine
from paxlite.stages.train_step import weights_of
from tests import plain

BATCHES = [plain.random_batch(seed) for seed in range(20)]


def update_with(gradient_values, loss=1.0, **macros):
    """One update, in which each named unit's gradient has one entry that is not zero."""
    step = plain.train_step(plain.experiment(NUM_STAGES=2, TIE_EMBEDDINGS=False, **macros))
    state = step.init(plain.placed(step.executor))
    before = jax.tree.map(np.array, state)
    gradients = jax.tree.map(jnp.zeros_like, weights_of(state))
    for name, value in gradient_values.items():
        gradients[name]["table"] = gradients[name]["table"].at[0, 0].set(value)
    sums = {unit.name: step.executor.no_sums(unit) for unit in step.executor.units}
    sums["head"] = {"loss": sums["head"]["loss"] + loss, "tokens": sums["head"]["tokens"] + 1}
    after, summary = step.update(state, gradients, sums, step.executor.place(BATCHES[0]))
    return before, jax.device_get(after), summary


def first_changes(optimizer, gradients, weights, learning_rate):
    assignment = optimizer.assignment("head", weights)
    state = optimizer.init(assignment, weights)
    return optimizer.update(assignment, gradients, state, weights, jnp.float32(learning_rate))[0]


def test_clipping_is_by_the_norm_over_all_stages():
    sgd = {"OPTIMIZER": "@optax.sgd", "LEARNING_RATE": 1, "WARMUP_STEPS": 1, "WEIGHT_DECAY": 0}
    before, after, summary = update_with({"embedding": 3, "head": 4}, CLIP_NORM=1, **sgd)
    assert summary["grad_norm"] == 5
    for name, expected in (("embedding", 0.6), ("head", 0.8)):
        change = before[name].weights["table"] - after[name].weights["table"]
        assert change[0, 0] == pytest.approx(expected)
        assert np.count_nonzero(change) == 1


@pytest.mark.parametrize(("gradient", "loss"), [(np.nan, 1), (np.inf, 1), (1, np.nan)])
def test_a_step_that_is_not_finite_on_one_stage_changes_no_stage(gradient, loss):
    before, after, summary = update_with({"embedding": 1, "head": gradient}, loss)
    assert summary["skipped"]
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_a_tied_table_on_two_stages_is_summed_counted_and_decayed_once():
    # At a higher rate, 20 steps magnify rounding. A second decay would move the table by 2e-3.
    one, two = (plain.experiment(NUM_STAGES=n, LEARNING_RATE=1e-3, **plain.LIGHT) for n in (1, 2))
    runs = [plain.train_in_stages(experiment, BATCHES) for experiment in (one, two)]
    plain.assert_close(runs[1], runs[0], 1e-4)
    plain.assert_close(runs[1], plain.train(one, BATCHES), 1e-4)
    assert "table" not in runs[1][1]["head"]


@pytest.mark.parametrize("name", plain.slow_but_the_last(["contrib.muon", "adafactor", "lamb"]))
def test_an_optimizer_sees_a_plain_list_of_layers(name):
    options = {"min_dim_size_to_factor": 8} if name == "adafactor" else {}
    bound = {f"optax.{name}.{option}": value for option, value in options.items()}
    experiment = plain.experiment(
        OPTIMIZER=f"@optax.{name}",
        WEIGHT_DECAY=0,
        NUM_STAGES=2,
        LAYER_SPLIT=[3, 1],
        **plain.LIGHT,
        **bound,
    )
    factory = optax.contrib.muon if "muon" in name else getattr(optax, name)
    rule = factory(experiment.optimizer.schedule, **options)
    expected = plain.train(experiment, BATCHES[:3], rule)
    plain.assert_close(plain.train_in_stages(experiment, BATCHES[:3]), expected, 1e-3)


@pytest.mark.parametrize("optimizer", ["@optax.adamw", "@optax.novograd", "@sign_descent"])
def test_weight_decay_shrinks_matrices_only_under_any_optimizer(optimizer):
    rule = plain.experiment(OPTIMIZER=optimizer, WEIGHT_DECAY=0.2).optimizer
    weights = {"kernel": jnp.ones((2, 2)), "norm": jnp.ones(2), "bias": jnp.ones((2, 2))}
    zeros = jax.tree.map(jnp.zeros_like, weights)
    changes = first_changes(rule, zeros, weights, 0.5)
    plain.assert_close(changes, zeros | {"kernel": np.full((2, 2), -0.1)})


def test_an_optimizer_that_stores_its_rate_follows_the_schedule_or_says_that_it_does_not(paxlite):
    rule, weights = plain.experiment(OPTIMIZER="@injected_sgd").optimizer, {"w": jnp.ones(1)}
    assert first_changes(rule, weights, weights, 3)["w"] == -3
    assert paxlite("config", "--gin.OPTIMIZER=@optax.sgd")[2] == ""
    assert "keeps the first step's rate" in paxlite("config", "--gin.OPTIMIZER=@optax.rprop")[2]


def test_the_default_schedule():
    schedule = WarmupCosine(learning_rate=2.0, warmup_steps=4, decay_steps=14, min_ratio=0.1)
    rates = {step: float(schedule(step - 1)) for step in (1, 4, 9, 14, 1000)}
    assert rates == pytest.approx({1: 0.5, 4: 2.0, 9: 1.1, 14: 0.2, 1000: 0.2})


def test_the_optimizers_state_lies_in_host_memory_stage_by_stage():
    macros = {"NUM_STAGES": 2, "LAYER_SPLIT": [2, 2], "OFFLOAD_OPTIMIZER": [True, False]}
    step = plain.train_step(plain.experiment(**plain.LIGHT, **macros))
    state, _ = step(step.init(), plain.random_batch(0), 0)
    for unit in step.executor.banks:
        weights, moments = (
            {leaf.sharding.memory_kind for leaf in jax.tree.leaves(part) if leaf.size > 4}
            for part in state[unit.name]
        )
        assert (weights, moments) == ({"device"}, {"device" if unit.stage else "pinned_host"})

"""Every feature at once, drawn at random, gives plain `jax.grad`'s result.

`DRAWS=300 pytest tests/test_cross.py` draws more.
"""

import itertools
import os
import re

import jax
import numpy as np
import pytest

from paxlite import trees
from paxlite.errors import InputError
from paxlite.stages.train_step import weights_of
from tests import plain, random_runs

DRAWS, QUICK = int(os.environ.get("DRAWS", 7)), 1


def is_refused(run):
    """A refusal must have grounds that the docs give, and the run that it refuses is no pass."""
    try:
        plain.experiment(*run.files, **run.macros)
    except InputError as error:
        assert str(error).startswith("command line: ")
        assert any(macro in str(error) for macro in run.must_refuse + run.may_refuse), (run, error)
        return True
    assert not run.must_refuse, run
    return False


def trained_names(run, weights):
    frozen, has_adapters = run.macros.get("FROZEN", []), "LORA_RANK" in run.macros
    return {
        name
        for name in trees.by_name(weights)
        if not any(re.search(expression, name.replace(".", "/")) for expression in frozen)
        and ("lora_" in name or not has_adapters)
        and not name.endswith("router.bias")
    }


def plain_figures_and_gradients(model, weights, batch):
    """Adapters are added to their kernels, so no layer knows of them. Gradients are by name."""
    base, key = model.without_adapters(), model.dropout_key(jax.random.key(0), 0)

    def minimised(weights):
        layers = [plain.merged(layer, model.lora) for layer in weights["layers"]]
        return plain.minimised(base, weights | {"layers": layers}, batch, key)

    in_float32 = jax.tree.map(np.float32, weights)
    gradients, figures = jax.grad(minimised, has_aux=True)(in_float32)
    return figures, trees.by_name(gradients)


def flat(by_name, names):
    return np.concatenate([np.ravel(by_name[name]) for name in sorted(names)])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(DRAWS)]
)
def test_a_random_run_agrees_with_plain_jax(seed):
    drawn = itertools.islice(random_runs.draw(seed), 40)
    run = next((run for run in drawn if not is_refused(run)), None)
    assert run, "Forty draws in a row were refused."
    print(run)
    experiment = plain.experiment(*run.files, **run.macros)
    model, step = experiment.model, plain.train_step(experiment)
    executor, batch = step.executor, random_runs.batch(seed, run.macros["BATCH_SIZE"])
    state = step.init(plain.with_b_moved(executor, plain.placed(executor)))
    inputs = executor.place(batch)
    by_bank, sums = executor.gradients(weights_of(state), inputs)
    weights = jax.tree.map(np.copy, plain.as_list(executor, weights_of(state)))
    gradients = trees.by_name(plain.as_list(executor, by_bank))
    state, summary = step.update(state, by_bank, sums, inputs)

    trained = trained_names(run, weights)
    assert gradients.keys() == trained
    figures, expected = plain_figures_and_gradients(model, weights, batch)
    expected = flat(expected, trained)
    norm, tolerance = np.linalg.norm(expected), 1e-4
    if model.dtype != np.float32:
        # Each rounds in another order, so they can differ by a few times what rounding did here.
        precise = plain.experiment(*run.files, **run.macros | {"FPROP_DTYPE": "float32"}).model
        exact = flat(plain_figures_and_gradients(precise, weights, batch)[1], trained)
        tolerance = np.clip(3 * np.linalg.norm(exact - expected) / norm, 0.05, 0.1)
    found = flat(gradients, trained) / batch.counted.sum()
    assert np.linalg.norm(found - expected) < tolerance * norm
    np.testing.assert_allclose(summary["grad_norm"], norm, rtol=tolerance)
    np.testing.assert_allclose(summary["loss"], figures["loss"], rtol=min(tolerance, 0.01))
    for name, value in figures.items():
        np.testing.assert_allclose(summary[name], value, tolerance, tolerance, err_msg=name)

    # Adam's first moment is now a tenth of the clipped gradient, wherever the state lies.
    first_moments = {name: plain.first_moments(bank) for name, bank in state.items()}
    moments = flat(trees.by_name(plain.as_list(executor, first_moments)), trained)
    assert np.linalg.norm(10 * max(1, norm) * moments - expected) < tolerance * norm

    after = trees.by_name(plain.as_list(executor, weights_of(state)))
    for name, before in trees.by_name(weights).items():
        if name not in trained and not name.endswith("router.bias"):
            np.testing.assert_array_equal(after[name], before, err_msg=name)

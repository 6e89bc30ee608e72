"""Every feature at once, drawn at random, gives plain `jax.grad`'s result.

`DRAWS=300 pytest tests/test_cross.py` draws more.
"""

import itertools
import os
import random

import jax
import numpy as np
import optax
import pytest

from paxlite import CheckpointPolicy
from paxlite.errors import InputError
from paxlite.stages.train_step import weights_of
from tests import plain

DRAWS, QUICK = int(os.environ.get("DRAWS", 6)), 1
SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero_bubble", "zbv", "spmd"]
FOR_ANY_BLOCK = ["save_everything", "save_dot_only", "save_nothing", "save_iteration_input"]


def draw_model(pick):
    macros = {
        "VOCAB_SIZE": pick([256, 256, 257]),
        "TIE_EMBEDDINGS": pick([True, False]),
        "FPROP_DTYPE": pick(["float32", "float32", "bfloat16"]),
        "LanguageModel.loss_slice_tokens": pick([3, 8, 1024]),
    }
    files = ["llama.gin"] * pick([0, 1])
    if not pick(range(6)):
        return files, macros | {"BLOCK": "@Mixer()"}
    return files, macros | {
        "NUM_HEADS": 4,
        "NUM_KV_HEADS": pick([None, None, 2, 2, 1]),
        "USE_BIAS": pick([True, False]),
        "FUSED_QKV": pick([True, False]),
        "DROPOUT_RATE": pick([0, 0.2]),
        "Attention.window": pick([None, None, 3]),
        "BlockwiseAttention.block_size": pick([3, 4, 8]),
    }


def draw_layout(pick, schedule, policies):
    """Mostly one that can run. Now and then the batch or the split is one that cannot."""
    stages, microbatches = pick([1, 2, 2, 2, 3, 4]), pick([1, 2, 3, 5])
    axes = [(r, d, m) for r in (1, 2) for d in (1, 2) for m in (1, 2) if stages * r * d * m <= 8]
    replica, data, model = pick(axes)
    passes = pick([1, 2, 2, 3] if schedule in ("interleaved", "zbv") else [1, 1, 2])
    is_uniform = schedule == "spmd" and pick(range(8))
    split = [1 if is_uniform else pick([0, 1, 1, 2]) for _ in range(stages * passes)]
    split[0] += not sum(split)
    return {
        "NUM_LAYERS": sum(split),
        "NUM_STAGES": stages,
        "NUM_MICROBATCHES": microbatches,
        "PIPELINE_SCHEDULE": schedule,
        "CHUNKS_PER_STAGE": passes,
        "LAYER_SPLIT": pick([split, split, None]),
        "CHECKPOINT_POLICY": [pick(policies) for _ in range(1 if is_uniform else stages)],
        "ICI_MESH_SHAPE": [stages, replica, data, model],
        "BATCH_SIZE": microbatches * replica * data * pick([1, 2]) + (not pick(range(20))),
        "USE_REPEATED_LAYER": pick([True, False]),
        "GATHER_WEIGHTS_ONCE": pick([True, False]),
        "OFFLOAD_OPTIMIZER": pick([False, False, True]),
        "MAX_LIVE_MICROBATCHES": pick([None] * 5 + [1, 2]),
        "SHARDING_TOLERANCE": 1,
    }


def grounds_for_refusal(macros):
    """The macros that the docs say can rule this run out."""
    stages, replica, data, model = macros["ICI_MESH_SHAPE"]
    schedule, split = macros["PIPELINE_SCHEDULE"], macros["LAYER_SPLIT"]
    is_mixed = len(set(macros["CHECKPOINT_POLICY"])) > 1
    is_even = (
        len(set(split)) == 1
        if split
        else not macros["NUM_LAYERS"] % (stages * macros["CHUNKS_PER_STAGE"])
    )
    grounds = {
        "BATCH_SIZE": macros["BATCH_SIZE"] % (macros["NUM_MICROBATCHES"] * replica * data),
        "NUM_KV_HEADS": macros.get("NUM_KV_HEADS") == 1 and model > 1,
        "NUM_LAYERS": not split and macros["NUM_LAYERS"] < stages,
        "MAX_LIVE_MICROBATCHES": macros["MAX_LIVE_MICROBATCHES"]
        and schedule in ("1f1b", "gpipe", "spmd"),
        "PIPELINE_SCHEDULE": schedule == "spmd" and (is_mixed or not is_even),
    }
    return [macro for macro, applies in grounds.items() if applies]


def draw(seed):
    """Files and macros, for each of the schedules in turn."""
    pick = random.Random(seed).choice
    while True:
        files, macros = draw_model(pick)
        policies = FOR_ANY_BLOCK if "BLOCK" in macros else list(map(str, CheckpointPolicy))
        yield files, macros | draw_layout(pick, SCHEDULES[seed % len(SCHEDULES)], policies)


def is_refused(files, macros):
    """A refusal must have grounds that the docs give, and the run that it refuses is no pass."""
    grounds = grounds_for_refusal(macros)
    try:
        plain.experiment(*files, **macros)
    except InputError as error:
        assert str(error).startswith("command line: ")
        assert any(macro in str(error) for macro in grounds), (macros, error)
        return True
    assert grounds in ([], ["MAX_LIVE_MICROBATCHES"]), macros  # That limit may not be reached.
    return False


def plain_loss_and_gradient(model, weights, batch):
    key = model.dropout_key(jax.random.key(0), 0)
    loss, gradient = plain.loss_and_gradients(model, weights, batch, key)
    return loss, flat(gradient)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(DRAWS)]
)
def test_a_random_run_agrees_with_plain_jax(seed):
    runnable = (each for each in itertools.islice(draw(seed), 20) if not is_refused(*each))
    files, macros = next(runnable, (None, None))
    assert macros, "Twenty draws in a row were refused."
    print(files, macros)
    experiment = plain.experiment(*files, **macros)
    model, step = experiment.model, plain.train_step(experiment)
    batch = plain.random_batch(seed, rows=macros["BATCH_SIZE"])
    state, inputs = step.init(plain.placed(step.executor)), step.executor.place(batch)
    by_bank, sums = step.executor.gradients(weights_of(state), inputs)
    weights, gradients = (plain.as_list(step.executor, x) for x in (weights_of(state), by_bank))
    state, summary = step.update(state, by_bank, sums, inputs)

    loss, expected = plain_loss_and_gradient(model, weights, batch)
    norm, tolerance = np.linalg.norm(expected), 1e-4
    if model.dtype != np.float32:
        # Each rounds in another order, so they can differ by what rounding does, within reason.
        precise = plain.experiment(*files, **macros | {"FPROP_DTYPE": "float32"}).model
        rounding = plain_loss_and_gradient(precise, weights, batch)[1] - expected
        tolerance = np.clip(np.linalg.norm(rounding) / norm, 0.05, 0.1)
    assert np.linalg.norm(flat(gradients) / batch.counted.sum() - expected) < tolerance * norm
    np.testing.assert_allclose(summary["grad_norm"], norm, rtol=tolerance)
    np.testing.assert_allclose(summary["loss"], loss, rtol=min(tolerance, 0.01))

    # Adam's first moment is now a tenth of the clipped gradient, wherever the state lies.
    moments = {name: optax.tree.get(unit.optimizer, "mu") for name, unit in state.items()}
    moments = flat(plain.as_list(step.executor, moments))
    assert np.linalg.norm(10 * max(1, norm) * moments - expected) < tolerance * norm

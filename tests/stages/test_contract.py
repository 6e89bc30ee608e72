"""Blocks that differ, what they sow and what is frozen, against plain `jax.grad`."""

import functools
import re

import jax
import numpy as np
import pytest

from paxlite import trees
from paxlite.errors import InputError
from paxlite.stages.actions import Kind
from paxlite.stages.executor import Step
from paxlite.stages.train_step import weights_of
from tests import plain
from tests.stages.test_executor import layout

BATCH = plain.padded_batch(0)
LIGHT = plain.LIGHT | {"SHARDING_TOLERANCE": 1}
# Layers 1, 2, 4, 5 and 7 sow.
UNEVEN = {"BLOCK": "[@Sower(), @Sower(), @RowMixer()]", "FIRST_BLOCKS": "[@Decorated()]"}
UNEVEN |= {"NUM_LAYERS": 8, "Z_LOSS": 0.01, "LOGITS_SOFT_CAP": 2}
HALVES = {"BLOCK": "[@Sower(), @RowMixer(), @Sower(), @Sower()]", "NUM_LAYERS": 8}
LOWER = "['^embedding/', '^layers/[0-5]/']"


@functools.cache
def expected(**model):
    model = plain.experiment(**LIGHT | model).model
    key = model.dropout_key(jax.random.key(0), 0)
    return plain.figures_and_gradients(model, plain.init(model), BATCH, key)


def take_a_step(experiment):
    """Its figures; and by name, its gradients, and the weights before and after."""
    step = plain.train_step(experiment)
    executor = step.executor
    by_name = lambda by_bank: trees.by_name(plain.as_list(executor, by_bank))
    state, inputs = step.init(plain.placed(executor)), executor.place(BATCH, step=0)
    by_bank, sums = executor.gradients(weights_of(state), inputs)
    gradients = {name: g / BATCH.counted.sum() for name, g in by_name(by_bank).items()}
    before = jax.tree.map(np.copy, by_name(weights_of(state)))
    state, summary = step.update(state, by_bank, sums, inputs)
    return summary, gradients, before, by_name(weights_of(state))


def assert_plain(model, macros):
    figures, gradients = expected(**model)
    experiment = plain.experiment(WARMUP_STEPS=0, **LIGHT | model | macros)
    summary, found, before, after = take_a_step(experiment)
    assert {name for name in summary if "/" in name} == set(figures) - {"loss"}
    plain.assert_close({name: summary[name] for name in figures}, figures, 1e-4)

    frozen = experiment.optimizer.frozen
    is_frozen = lambda name: any(re.search(p, name.replace(".", "/")) for p in frozen)
    trained = {name: g for name, g in trees.by_name(gradients).items() if not is_frozen(name)}
    plain.assert_close(found, trained, 1e-4)
    norm = np.sqrt(sum(np.square(g).sum() for g in trained.values()))
    np.testing.assert_allclose(summary["grad_norm"], norm, rtol=1e-4)
    moved = {name for name in before if before[name].tobytes() != after[name].tobytes()}
    assert moved == trained.keys()
    return summary


@pytest.mark.parametrize(
    "macros",
    [
        layout(1, 1, slow=True),
        layout(2, 8, "gpipe", True, LAYER_SPLIT=[7, 1], CHECKPOINT_POLICY="save_nothing"),
        layout(3, 4, "1f1b", True, USE_REPEATED_LAYER=False, ICI_MESH_SHAPE=[3, 1, 2, 1]),
        layout(2, 4, "interleaved", True, CHECKPOINT_POLICY="offload_layer_input"),
        layout(
            *(2, 2, "zero_bubble"),
            LAYER_SPLIT=[1, 7],
            ICI_MESH_SHAPE=[2, 2, 2, 1],
            CHECKPOINT_POLICY="[save_everything, save_iteration_input]",
        ),
        layout(2, 4, "zbv", True, LAYER_SPLIT=[2, 0, 5, 1]),
    ],
)
def test_a_pattern_that_does_not_divide_the_layers_gives_plain_figures_and_gradients(macros):
    summary = assert_plain(UNEVEN, macros)
    assert summary["metrics/layer"] == pytest.approx(np.mean([1, 2, 4, 5, 7]))
    assert summary["losses/gate"] == pytest.approx(5 * 0.1)


@pytest.mark.parametrize(
    "macros",
    [
        layout(2, 4, "spmd", CHECKPOINT_POLICY="save_nothing"),
        layout(2, 1, "spmd", True, ICI_MESH_SHAPE=[2, 2, 2, 1], FROZEN="['/up/', 'table']"),
        layout(1, 2, "spmd", True, CHUNKS_PER_STAGE=2, CHECKPOINT_POLICY="offload_layer_input"),
    ],
)
def test_one_program_counts_nothing_from_its_empty_slots(macros):
    assert_plain(HALVES, macros)


@pytest.mark.parametrize(
    "macros",
    [
        layout(2, 2, "zbv", FROZEN=LOWER, LAYER_SPLIT=[3, 1, 3, 1]),
        layout(2, 2, "1f1b", True, FROZEN="['^layers/']"),
        layout(2, 2, "zero_bubble", True, FROZEN="['kernel', '^head/']"),
        layout(2, 2, "gpipe", True, FROZEN="['^layers/', '^embedding/']"),
        layout(
            *(2, 2, "interleaved", True),
            FROZEN="['^layers/[1-4]/', 'bias']",
            ICI_MESH_SHAPE=[2, 2, 2, 1],
            USE_REPEATED_LAYER=False,
        ),
    ],
)
def test_frozen_weights_have_no_gradient_and_keep_every_bit(macros):
    assert_plain(UNEVEN, macros)


def test_a_stage_with_nothing_to_train_before_it_keeps_nothing_and_only_goes_forward():
    macros = {"NUM_STAGES": 2, "LAYER_SPLIT": [6, 2], "PIPELINE_SCHEDULE": "zero_bubble"}
    step = plain.train_step(plain.experiment(FROZEN=LOWER, NUM_LAYERS=8, **LIGHT | macros))
    executor, state = step.executor, step.init(plain.placed(step.executor))
    assert {action.kind for action in executor.order if action.chunk == 0} == {Kind.FORWARD}
    running = Step(executor, weights_of(state), executor.place(BATCH))
    running.run(executor.order[0])
    assert not running.residuals
    for name in ("embedding", "layers 0-5"):
        assert not jax.tree.leaves((running.accumulators[name], state[name].optimizer))


@pytest.mark.parametrize("policy", ["save_everything", "save_nothing"])
@pytest.mark.parametrize("scan", [True, False])
def test_the_residuals_hold_no_copy_of_a_frozen_weight(policy, scan):
    macros = {"BLOCK": "@Mixer()", "Mixer.width": 24, "CHECKPOINT_POLICY": policy, "NUM_LAYERS": 2}
    experiment = plain.experiment(FROZEN="['Dense_0']", USE_REPEATED_LAYER=scan, **macros)
    executor = plain.train_step(experiment).executor
    running = Step(executor, plain.placed(executor), executor.place(BATCH))
    running.run(executor.order[0])
    shapes = {leaf.shape[-2:] for leaf in jax.tree.leaves(running.residuals)}
    assert shapes
    assert not shapes & {(16, 24), (24, 16)}


def test_blocks_are_alike_with_a_bound_function_and_need_not_be_comparable():
    twice = {"BLOCK": "[@DecoderBlock(), @DecoderBlock()]", "jax.nn.gelu.approximate": False}
    assert len(plain.experiment(**twice).model.distinct_blocks) == 1
    arrays = {"BLOCK": "[@Stating(), @Stating()]", "Stating.table": "@ones()"}
    assert len(plain.experiment(**LIGHT | arrays).model.distinct_blocks) == 2
    arrays |= {"BLOCK": "[@Stating(), @short/Stating()]", "short/ones.size": 2}
    assert len(plain.experiment(**LIGHT | arrays).model.distinct_blocks) == 2


SOWS = {"BLOCK": "@Sows()"}
SPMD = {"PIPELINE_SCHEDULE": "spmd", "NUM_STAGES": 2}


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        (SOWS | {"Sows.shape": (2, 8, 16)}, r"Sows sows losses/a as shape \[2, 8, 16\]"),
        (SOWS | {"Sows.shape": (2,), "Sows.collection": "metrics"}, r"metrics/a as shape \[2\]"),
        (SOWS | {"Sows.label": "'<b>'"}, "Sows sows '<b>' into 'losses'"),
        (SOWS | {"Sows.collection": "loss"}, r"collections \['loss'\]"),
        (SOWS | {"Sows.label": "z", "Z_LOSS": 0.1}, "also the name of the loss that Z_LOSS adds"),
        ({"BLOCK": "@Stating()", "Stating.used_share": 2}, "Stating.used_share must be"),
        ({"BLOCK": "@Stating()", "Stating.product_weights": "'a'"}, "product_weights must be"),
        ({"BLOCK": "@MarksAString()"}, "MarksAString.not_the_model must be"),
        ({"BLOCK": "[]"}, r"BLOCK is \[\]"),
        ({"FIRST_BLOCKS": f"[{'@Mixer(), ' * 5}]"}, "lists 5 blocks, but NUM_LAYERS"),
        (SPMD | {"FIRST_BLOCKS": "[@Mixer()]"}, r"layers 0 and 2 .* \(Mixer and RowMixer\)"),
        (SPMD | {"FROZEN": "['layers/1/']"}, "layers 1 and 3 .* different weights FROZEN"),
        (
            SPMD | {"PARAMETER_GROUPS": "[('layers/2/', {'WEIGHT_DECAY': 0})]"},
            "layers 0 and 2 .* different PARAMETER_GROUPS",
        ),
    ],
)
def test_what_breaks_the_contract_is_refused_with_its_place(macros, message):
    with pytest.raises(InputError, match=f"^command line: .*{message}"):
        plain.experiment(**LIGHT | macros)

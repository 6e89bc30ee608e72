"""A model with experts takes the same step on every layout, and that is plain `jax.grad`'s."""

import functools
import logging
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from paxlite import trees
from paxlite.errors import InputError
from paxlite.run.monitor import Monitor
from paxlite.stages import loads
from paxlite.stages.summary import COLLAPSE, MAX_LOAD
from paxlite.stages.train_step import weights_of
from tests import plain, runs
from tests.checkpoints.test_resume import stored
from tests.stages.test_contract import BATCH, take_a_step
from tests.stages.test_executor import layout
from tests.stages.test_programs import Traces
from tests.stages.test_residuals import ACTIVATION, waiting

EXPERTS = {"DecoderBlock.feed_forward": "@Experts()", "NUM_EXPERTS": 4, "NUM_LAYERS": 2}
EXPERTS |= {"BALANCE_LOSS": 0.1, "SHARDING_TOLERANCE": 1, "TileLoop.tile_sizes": (4, 8)}
CAPACITY, BIAS = {"EXPERT_CAPACITY": 1}, {"ROUTER_BIAS_RATE": 0.05}
TINY = "--gin_file=tiny_moe.gin"
BIASES = [f"layers.{layer}.feed_forward.router.bias" for layer in range(2)]


@functools.cache
def expected(**macros):
    """The figures, the gradients by name, and each layer's counts."""
    model = plain.experiment(**EXPERTS | macros).model
    weights = plain.init(model)
    figures, gradients = plain.figures_and_gradients(model, weights, BATCH)
    by_row = plain.logits_and_sown(model, weights, BATCH)[1]["loads/counts"]
    return figures, trees.by_name(gradients), np.sum(by_row, axis=1)


def assert_plain(model, macros):
    figures, gradients, counts = expected(**model)
    summary, found, _, after = take_a_step(plain.experiment(**EXPERTS | model | macros))
    plain.assert_close({name: summary[name] for name in figures}, figures, 1e-4)
    plain.assert_close(found, {n: g for n, g in gradients.items() if n not in BIASES}, 1e-4)
    np.testing.assert_allclose(summary["grad_norm"], optax.tree.norm(gradients), rtol=1e-4)
    assert (summary["metrics/dropped"] > 0) == ("EXPERT_CAPACITY" in model)
    if rate := model.get("ROUTER_BIAS_RATE"):
        steps = np.sign(counts.mean(axis=1, keepdims=True) - counts)
        np.testing.assert_allclose([after[name] for name in BIASES], rate * steps)


def over(**sizes):
    return {"ICI_MESH_SHAPE": sizes}


@pytest.mark.parametrize(
    "macros",
    [
        layout(1, 8, "zero_bubble", True, CHECKPOINT_POLICY="save_everything"),
        layout(1, 1, "1f1b", True, **over(data=2, expert=2, model=2), GATHER_WEIGHTS_ONCE=True),
        layout(2, 2, "spmd", True, **over(stage=2, replica=2, expert=2)),
    ],
)
def test_with_no_token_dropped(macros):
    assert_plain({}, macros)


@pytest.mark.parametrize(
    "macros",
    [
        layout(
            *(2, 2, "zero_bubble"),
            **over(stage=2, replica=2, expert=2),
            LAYER_SPLIT=[2, 0],
            CHECKPOINT_POLICY="offload_dots",
        ),
        layout(2, 4, "spmd", True, CHECKPOINT_POLICY="save_nothing"),
        layout(2, 2, "zbv", True, **over(stage=2, expert=4), LAYER_SPLIT=[1, 0, 1, 0]),
    ],
)
def test_with_a_capacity_and_a_bias(macros):
    assert_plain(CAPACITY | BIAS, macros)


@pytest.mark.parametrize(
    "policy", plain.slow_but_the_last(["save_everything", "save_dot_only", "offload_dots"])
)
def test_w_has_the_experts_weight_gradients_and_b_has_none(policy):
    macros = EXPERTS | {"CHECKPOINT_POLICY": policy}
    fused, split = (Traces(PIPELINE_SCHEDULE=name, **macros) for name in ("1f1b", "zero_bubble"))
    assert split.flops("backward_input", "backward_weights") == fused.flops("backward")
    used_by_a_token = 4 * 16 * 16 + 16 * 4 + 2 * (2 * 16 * 32)
    assert split.flops("backward_weights") == 2 * 64 * 2 * used_by_a_token


@pytest.mark.slow
def test_a_replica_multiplies_only_its_own_rows():
    """A device that had every replica's would go through them in one more loop."""

    def loops(**sizes):
        traces = Traces(**EXPERTS | over(**sizes), NUM_STAGES=1, NUM_MICROBATCHES=1).traces
        (backward,) = (t for p, t in traces.items() if p.name == "backward" and "layers" in p.owner)
        return backward.lower().as_text().count("stablehlo.while")

    assert loops(replica=2) == loops(data=2)


@pytest.mark.slow
def test_offload_takes_the_experts_products_to_the_host():
    microbatches, layers, choices, widening = 8, 2, 2, 2
    macros = {name: value for name, value in EXPERTS.items() if name != "NUM_LAYERS"}
    peaks = waiting("offload_feed_forward", **macros)
    assert peaks[0, "host"] == microbatches * layers * choices * widening * ACTIVATION


@pytest.mark.slow
def test_the_optimizer_sees_one_experts_matrix_at_a_time():
    """LAMB's step has the norm of the matrix that it is given."""
    macros = {"OPTIMIZER": "@optax.lamb", "WARMUP_STEPS": 0, "NUM_LAYERS": 1, **over(expert=2)}
    frozen = {"FROZEN": "['router/bias']"}
    *_, before, after = take_a_step(plain.experiment(**EXPERTS | BIAS | frozen | macros))
    name, norms = "layers.0.feed_forward.up.kernel", functools.partial(np.linalg.norm, axis=(1, 2))
    np.testing.assert_allclose(norms(after[name] - before[name]), 1e-2 * norms(before[name]), 1e-4)
    assert not after[BIASES[0]].any()


@pytest.mark.slow
def test_a_step_that_is_skipped_moves_no_bias():
    step = plain.train_step(plain.experiment(**EXPERTS | BIAS | {"NUM_LAYERS": 1}))
    weights = plain.placed(step.executor)
    weights["head"] = jax.tree.map(lambda w: w * np.nan, weights["head"])
    state, summary = step(step.init(weights), BATCH, 0)
    assert summary["metrics/max_load"] > 1
    assert not trees.by_name(plain.as_list(step.executor, weights_of(state)))[BIASES[0]].any()


@pytest.mark.slow
def test_a_run_resumes_on_another_expert_axis_in_two_processes(paxlite):
    model = EXPERTS | BIAS | {"MAX_STEPS": 4, "NUM_STAGES": 1, "NUM_LAYERS": 1, "WEIGHT_DECAY": 0}
    model |= {"OPTIMIZER": "@optax.contrib.schedule_free_adamw"}  # It has scalars for each expert.
    assert paxlite(*runs.flags("a", **model))[0] == 0
    shutil.copytree("a", "b")
    other = runs.flags("b", **model | {"DCN_MESH_SHAPE": {"expert": 2}} | over(expert=2))
    results = runs.several(2, [*other, "--checkpoint_step=2"])
    assert [result.status for result in results] == [0, 0], results[0].log
    plain.assert_close(runs.history("b"), runs.history("a"), 1e-4)
    plain.assert_close(stored("b", 4), stored("a", 4), 1e-3)
    assert {"losses/balance", "metrics/max_load"} < plain.metrics(Path("b"))[-1].keys()


def test_a_router_that_stays_collapsed_gets_one_warning(caplog):
    experiment = plain.experiment(**EXPERTS)
    (bank,) = (bank for bank in plain.train_step(experiment).executor.banks if bank.layers)
    monitor = Monitor(experiment.training, None, lambda row: None)
    rest = dict.fromkeys(["loss", "grad_norm", "learning_rate", "tokens", "prompt_tokens"], 1)
    even, collapsed = [[5, 5, 5, 5], [7, 5, 4, 4]], [[5, 5, 5, 5], [10, 4, 3, 3]]
    for step, counts in enumerate([*[collapsed] * 9, even, *[collapsed] * 12], start=1):
        fullest = loads.fullest({bank: dict.fromkeys(bank.routers, jnp.array(counts))})
        summary = rest | {"skipped": 0, MAX_LOAD: fullest.load, COLLAPSE: fullest.collapse}
        monitor.add(step, 0.0, jax.tree.map(jnp.asarray, summary))
    (warning,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert re.search("collapsed: in steps 11 to 20, .* metrics/max_load is 2", warning)


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"EXPERTS_PER_TOKEN": 5}, "EXPERTS_PER_TOKEN is 5, but NUM_EXPERTS is only 4"),
        (over(expert=8), "NUM_EXPERTS is 4, which the mesh's expert axis, 8, does not divide"),
        ({"Experts.num_groups": 3}, "num_groups is 3, which does not divide NUM_EXPERTS, 4"),
        ({"Experts.num_groups": 4, "Experts.groups_per_token": 1}, "Give from 2 to 4"),
        ({"USE_BIAS": True}, "experts have no biases"),
        (over(expert=4) | {"NUM_MICROBATCHES": 4}, "times expert 4. Make the batch a multiple"),
        (BIAS | {"PARAMETER_GROUPS": "[('bias', {'LEARNING_RATE_SCALE': 2})]"}, "only routers'"),
    ],
)
def test_what_cannot_be_meant_is_refused(macros, message):
    with pytest.raises(InputError, match=f"^command line: .*{message}"):
        plain.experiment(**EXPERTS | macros)


def test_a_dense_model_cannot_have_the_axis():
    with pytest.raises(InputError, match="expert axis is 2, but the model has no experts"):
        plain.experiment(**over(expert=2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([TINY, "--gin.Experts.num_groups=3"], "Experts.num_groups is 3"),
        ([TINY, "--gin.Experts.groups_per_token=2"], "Experts.num_groups is only 1"),
        ([TINY, "--gin.Experts.hidden_dims=33", "--gin.ICI_MESH_SHAPE=[2,1,1,2]"], "dims is 33"),
        ([TINY, "--gin.Experts.num_experts=4", "--gin.NUM_EXPERTS=16"], "this run binds directly"),
        (["--gin_file=tiny.gin", "--gin.BALANCE_LOSS=0.1"], "put moe.gin after the model's file"),
    ],
)
def test_a_refusal_gives_the_place(paxlite, given, message):
    status, _, log = paxlite("plan", *given)
    assert (status, "command line" in log, message in log) == (2, True, True), log


def test_the_checkpoint_benchmark_does_not_size_experts(paxlite):
    status, _, log = paxlite("checkpoint_bench", TINY, "--parameters=1M")
    assert (status, "sizes a dense model" in log) == (2, True)

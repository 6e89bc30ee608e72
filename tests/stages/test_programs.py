"""What the programs of a step compute and exchange, by counting. No clock is involved."""

import collections
import math
import re

import jax
import pytest

from paxlite import CheckpointPolicy, jaxprs
from paxlite.hardware import compiler_options
from paxlite.jobs.job import Job
from paxlite.stages.rehearsal import Rehearsal, given
from tests import plain


class Traces(Rehearsal):
    """Keeps each program's trace, and counts its calls in a whole step."""

    def __init__(self, **macros):
        self.step = plain.train_step(plain.experiment(**macros))
        super().__init__(self.step.executor.meshes)
        self.traces, self.calls = {}, collections.Counter()
        self.step.executor.use(self)
        self.step(self.step.shapes, plain.random_batch(0), 0)

    def chosen(self, program, traced, args):
        self.traces[program], shapes = traced, jax.tree.leaves(traced.out_info)
        if self.meshes[0].size == 1 or all(given(program, traced)):
            return [shape.update(sharding=None) for shape in shapes]
        shardings = jax.tree.leaves(traced.lower().compile().output_shardings)
        return [shape.update(sharding=s) for shape, s in zip(shapes, shardings, strict=True)]

    def call(self, program, *args):
        self.calls[program] += 1
        return super().call(program, *args)

    def flops(self, *kinds):
        chosen = (p for p in self.traces if not kinds or p.name in kinds)
        return sum(self.calls[p] * needed_flops(self.traces[p].jaxpr) for p in chosen)

    def collectives(self, kind, owner="layers"):
        """The kind and the size of each collective in a compiled program."""
        (trace,) = (t for p, t in self.traces.items() if p.name == kind and owner in p.owner)
        lines = re.findall(
            r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(",
            trace.lower().compile().as_text(),
        )
        return [
            (name, math.prod(map(int, filter(None, shape.split(",")))))
            for shapes, name in lines
            for shape in re.findall(r"\[([\d,]*)\]", shapes)
        ]


def needed_flops(closed):
    needed, _ = jax.interpreters.partial_eval.dce_jaxpr(
        closed.jaxpr, [True] * len(closed.out_avals)
    )
    return jaxprs.product_flops(needed)


@pytest.mark.parametrize(
    "schedule", plain.slow_but_the_last(["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"])
)
def test_saving_everything_computes_no_product_twice(schedule):
    step = Traces(
        NUM_STAGES=2,
        NUM_MICROBATCHES=2,
        PIPELINE_SCHEDULE=schedule,
        CHECKPOINT_POLICY="save_everything",
    )
    with_weights = 3 * 8 * 8 * 2 * (4 * MATRICES + 16 * 256)
    # A row has 3 tiles of 4 by 4. Each takes 2 products forward, 4 back, and its logits again.
    attention = 4 * 8 * 3 * (2 + 4 + 1) * (2 * 4 * 4 * 16)
    assert step.flops() == with_weights + attention


def policies_and_stackings():
    """Each kind of policy both scanned and unrolled, and the other policies by turns."""
    for index, policy in enumerate(CheckpointPolicy):
        for scan in (True, False):
            is_its_turn = index % 2 == scan
            if policy.name in plain.ONE_OF_EACH_KIND and is_its_turn:
                yield policy, scan
            elif policy.name in plain.ONE_OF_EACH_KIND or is_its_turn:
                yield pytest.param(policy, scan, marks=pytest.mark.slow)


@pytest.mark.parametrize(("policy", "scan"), list(policies_and_stackings()), ids=str)
def test_b_and_w_together_cost_what_the_fused_backward_does(policy, scan):
    macros = {"CHECKPOINT_POLICY": policy, "USE_REPEATED_LAYER": scan, "NUM_LAYERS": 2}
    fused, split = (Traces(PIPELINE_SCHEDULE=name, **macros) for name in ("1f1b", "zero_bubble"))
    assert split.flops("backward_input", "backward_weights") == fused.flops("backward")
    assert split.flops("backward_weights") == 2 * 64 * 2 * MATRICES


def test_weights_are_cast_once_a_step():
    step = Traces(FPROP_DTYPE="bfloat16", NUM_MICROBATCHES=4, MODEL_DIMS=24, NUM_LAYERS=2)
    casts = {
        program.name
        for program, trace in step.traces.items()
        for eqn, _ in jaxprs.equations(trace.jaxpr.jaxpr)
        if eqn.params.get("new_dtype") == "bfloat16"
        and eqn.outvars[0].aval.shape[-2:] in [(24, 32), (24, 24), (256, 24)]
    }
    assert casts == {"to_working", "lend_table"}
    assert {step.calls[p] for p in step.calls if p.name in casts} == {1}


ONE_LAYER = {"NUM_LAYERS": 1, "NUM_MICROBATCHES": 2, "CHECKPOINT_POLICY": "save_everything"}
MATRICES = 4 * 16 * 16 + 2 * 16 * 32  # A layer's, in numbers.


def test_replicas_reduce_their_gradients_once_a_step():
    step = Traces(ICI_MESH_SHAPE=[1, 2, 1, 1], **ONE_LAYER)
    assert step.collectives("forward") == step.collectives("backward") == []
    assert step.collectives("forward_and_backward", "head") == []
    assert sum(size for _, size in step.collectives("reduce")) == MATRICES + 2 * 16


def test_fsdp_gathers_for_each_action_or_once_a_step():
    gathered = lambda step, kind: sum(n for k, n in step.collectives(kind) if k == "all-gather")
    wide = {"ICI_MESH_SHAPE": [1, 1, 2, 1], **ONE_LAYER}
    each, once = Traces(**wide), Traces(GATHER_WEIGHTS_ONCE=True, **wide)
    assert gathered(each, "forward") >= MATRICES <= gathered(once, "to_working")
    assert gathered(once, "forward") == gathered(once, "backward") == 0
    for step in (each, once):  # Each device sums its own share. tests/planner has the TPU's way.
        assert step.collectives("reduce") == []


@pytest.mark.parametrize("scan", [True, False])
def test_fsdp_scatters_the_gradients_of_matrices_but_not_of_vectors(scan):
    experiment = plain.experiment(ICI_MESH_SHAPE=[1, 1, 2, 1], USE_REPEATED_LAYER=scan, **ONE_LAYER)
    programs = plain.train_step(experiment).executor.programs["layers 0-0"]
    held = (sums.addressable_data(0).size for sums in jax.tree.leaves(programs.zeros.run()))
    assert sum(held) == MATRICES // 2 + 2 * 16


def test_tensor_parallelism_reduces_twice_in_a_layer_and_never_gathers_logits():
    step = Traces(ICI_MESH_SHAPE=[1, 1, 1, 2], **ONE_LAYER)
    x = 4 * 8 * 16
    # XLA on a CPU makes a reduce-scatter as a whole sum.
    assert sorted(step.collectives("forward")) == [("all-gather", x)] * 2 + [("all-reduce", x)] * 2
    head = step.collectives("forward_and_backward", "head")
    assert [each for each in head if each[0] != "all-reduce"] == [("all-gather", x)]
    assert max(size for _, size in head) == x


def test_after_compiling_a_step_traces_and_compiles_nothing():
    macros = {"NUM_STAGES": 2, "NUM_MICROBATCHES": 2, "PIPELINE_SCHEDULE": "zbv"}
    macros |= plain.LIGHT
    step = plain.train_step(plain.experiment(**macros))
    step.compile(8, with_init=True)
    with jax.no_tracing():
        _, summary = step(step.init(), plain.random_batch(0), 0)
    assert summary["loss"] > 0


def test_a_scanned_program_does_not_grow_with_the_layers():
    def size(layers):
        traces = Traces(NUM_LAYERS=layers, PIPELINE_SCHEDULE="zero_bubble").traces.values()
        return sum(len(list(jaxprs.equations(trace.jaxpr.jaxpr))) for trace in traces)

    assert size(2) == size(64)


def test_every_program_is_given_the_compiler_options(monkeypatch):
    options, seen, jit = {"xla_cpu_enable_fast_math": False}, [], jax.jit

    def watched(function, **given):
        seen.append(given["compiler_options"])
        return jit(function, **given)

    experiment = plain.experiment(NUM_STAGES=2, COMPILER_OPTIONS=options)
    monkeypatch.setattr(jax, "jit", watched)
    assert Job(experiment, "", jax.devices()[:2]).train_step
    assert len(seen) > 20
    assert all(given == compiler_options.for_platform("cpu", options) for given in seen)
    assert options.items() <= seen[0].items()

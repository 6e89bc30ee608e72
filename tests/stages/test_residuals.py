"""What really lies in memory between the forward and the backward pass."""

import collections
import functools

import jax
import pytest

from paxlite.stages.executor import Step
from tests import plain

ACTIVATION = 2 * 8 * 16 * 4  # The bytes of one microbatch's x.


@functools.cache
def peak_bytes(*policies, microbatches=2, **macros):
    """The most that is held at once, by stage and kind of memory."""
    experiment = plain.experiment(
        NUM_STAGES=2,
        LAYER_SPLIT=[2, 2],
        NUM_MICROBATCHES=microbatches,
        BATCH_SIZE=2 * microbatches,
        CHECKPOINT_POLICY=f"[{', '.join(policies)}]",
        **macros,
    )
    step = plain.train_step(experiment)
    inputs = step.executor.place(plain.random_batch(0, rows=2 * microbatches))
    running, peaks = Step(step.executor, plain.placed(step.executor), inputs), collections.Counter()
    for programs in (p for chunk in step.executor.chunks for p in chunk):
        programs.backward.run = lambda weights, kept, dy, sums: (dy, sums)  # So as not to compile.
    for action in step.executor.order:
        running.run(action)
        held = collections.Counter()
        for leaf in jax.tree.leaves(running.residuals):
            (device,) = leaf.devices()
            held[device.id, leaf.sharding.memory_kind] += leaf.nbytes
        peaks |= held
    assert not running.residuals
    assert not running.inbox
    return peaks


def test_device_bytes_fall_with_the_policy_and_offloads_reach_the_host():
    everything, named, offloaded = map(
        peak_bytes, ("save_everything", "save_dot_except_logits", "offload_dots")
    )
    for stage in (0, 1):
        assert everything[stage, "device"] > named[stage, "device"] > offloaded[stage, "device"]
        assert everything[stage, "pinned_host"] == named[stage, "pinned_host"] == 0
        moved = named[stage, "device"] - offloaded[stage, "device"]
        assert offloaded[stage, "pinned_host"] == moved


def test_one_stages_policy_changes_that_stage_alone():
    mixed = peak_bytes("offload_dots", "save_everything")
    for kind in ("device", "pinned_host"):
        assert mixed[0, kind] == peak_bytes("offload_dots")[0, kind]
        assert mixed[1, kind] == peak_bytes("save_everything")[1, kind]


def test_1f1b_holds_no_more_with_more_microbatches():
    assert peak_bytes("offload_dots", microbatches=8) == peak_bytes("offload_dots", microbatches=64)
    gpipe = peak_bytes("offload_dots", microbatches=8, PIPELINE_SCHEDULE="gpipe")
    assert gpipe[1, "pinned_host"] == 8 * peak_bytes("offload_dots")[1, "pinned_host"]


@pytest.mark.parametrize(
    ("policy", "on_device", "on_host"),
    [("save_iteration_input", 1, 0), ("save_nothing", 2, 0), ("offload_layer_input", 0, 2)],
)
def test_the_leanest_policies_keep_only_inputs(policy, on_device, on_host):
    peaks = peak_bytes(policy)
    assert peaks[1, "device"] // ACTIVATION == on_device  # The rest is segment ids and indices.
    assert peaks[1, "pinned_host"] == on_host * ACTIVATION


def test_a_spec_of_the_users_offloads_what_it_names():
    spec = {"PolicySpec.names_which_can_be_offloaded": "('ffn1',)"}
    peaks = peak_bytes("@PolicySpec()", "%CheckpointPolicy.SAVE_NOTHING", **spec)
    in_flight, layers, widening = 2, 2, 2
    assert peaks[0, "pinned_host"] == in_flight * layers * widening * ACTIVATION
    assert peaks[1, "pinned_host"] == 0


@pytest.mark.parametrize("policy", ["save_everything", "save_dot_except_logits"])
@pytest.mark.parametrize("scan", [True, False])
def test_no_microbatch_carries_a_copy_of_the_weights(policy, scan):
    macros = {"MODEL_DIMS": 200, "HIDDEN_DIMS": 200, "FPROP_DTYPE": "bfloat16", "FUSED_QKV": True}
    experiment = plain.experiment(
        CHECKPOINT_POLICY=policy, USE_REPEATED_LAYER=scan, BATCH_SIZE=1, **macros
    )
    executor = plain.train_step(experiment).executor
    programs, x = executor.chunks[0][1], jax.ShapeDtypeStruct((1, 1, 8, 200), "bfloat16")
    (inputs,) = executor.place(plain.random_batch(0, rows=1))
    *_, residuals = jax.eval_shape(programs.forward.jitted, programs.unit.working, x, inputs, 0, {})
    assert max(leaf.size for leaf in jax.tree.leaves(residuals)) < 200 * 200

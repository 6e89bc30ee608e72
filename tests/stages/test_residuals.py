"""What really lies in memory between the forward and the backward pass."""

import functools

import jax
import pytest

from tests import held, plain

ACTIVATION = 2 * 8 * 16 * 4  # The bytes of one microbatch's x.


@functools.cache
def peak_bytes(*policies, microbatches=2, split=(2, 2), **macros):
    """The most that is held at once, by stage, and by `activations` or `host`."""
    experiment = plain.experiment(
        NUM_STAGES=len(split),
        NUM_LAYERS=sum(split),
        LAYER_SPLIT=list(split),
        NUM_MICROBATCHES=microbatches,
        BATCH_SIZE=2 * microbatches,
        CHECKPOINT_POLICY=f"[{', '.join(policies)}]",
        **macros,
    )
    executor = plain.train_step(experiment).executor
    for programs in (p for chunk in executor.chunks for p in chunk):
        programs.backward.run = lambda weights, kept, dy, sums: (dy, sums)  # So as not to compile.
    batch = plain.random_batch(0, rows=2 * microbatches)
    return held.peaks(executor, plain.placed(executor), batch, jax.devices()[: len(split)])


waiting = functools.partial(peak_bytes, microbatches=8, PIPELINE_SCHEDULE="gpipe")


def test_device_bytes_fall_with_the_policy_and_offloads_reach_the_host():
    everything, named, offloaded = map(
        waiting, ("save_everything", "save_dot_except_logits", "offload_dots")
    )
    for stage in (0, 1):
        key = stage, "activations"
        assert everything[key] > named[key] > offloaded[key]
        assert everything[stage, "host"] == named[stage, "host"] == 0
        in_transit = 3 / 16 * offloaded[stage, "host"]  # One piece each way, and the one at work.
        moved = named[key] - offloaded[key] + in_transit
        assert offloaded[stage, "host"] == pytest.approx(moved, rel=0.01)


def test_one_stages_policy_changes_that_stage_alone():
    mixed = waiting("offload_dots", "save_everything")
    for part in ("activations", "host"):
        assert mixed[0, part] == waiting("offload_dots")[0, part]
        assert mixed[1, part] == waiting("save_everything")[1, part]


def test_1f1b_holds_no_more_with_more_microbatches():
    few = peak_bytes("offload_dots", microbatches=8)
    assert few == peak_bytes("offload_dots", microbatches=64)
    assert waiting("offload_dots")[0, "host"] == 4 * few[0, "host"]


def test_a_microbatch_that_would_come_straight_back_stays():
    offloaded, saved = map(peak_bytes, ("offload_dots", "save_dot_except_logits"))
    assert (offloaded[1, "host"], offloaded[1, "activations"]) == (
        0,
        pytest.approx(saved[1, "activations"], rel=0.02),
    )


def test_a_single_stage_offloads_all_but_its_last_piece():
    peaks = peak_bytes("offload_layer_input", split=(8,))
    assert (peaks[0, "host"], peaks[0, "activations"] // ACTIVATION) == (7 * ACTIVATION, 2)


@pytest.mark.parametrize(
    ("policy", "on_device", "on_host"),
    [("save_iteration_input", 8, 0), ("save_nothing", 16, 0), ("offload_layer_input", 3, 16)],
)
def test_the_leanest_policies_keep_only_inputs(policy, on_device, on_host):
    peaks = waiting(policy, MODEL_DIMS=64)
    # The rest is segment ids and indices.
    assert peaks[1, "activations"] // (4 * ACTIVATION) == on_device
    assert peaks[1, "host"] == on_host * 4 * ACTIVATION


def test_a_spec_of_the_users_offloads_what_it_names():
    spec = {"PolicySpec.names_which_can_be_offloaded": "('ffn1',)"}
    peaks = peak_bytes("@PolicySpec()", "%CheckpointPolicy.SAVE_NOTHING", **spec)
    in_flight, layers, widening = 2, 2, 2
    assert peaks[0, "host"] == in_flight * layers * widening * ACTIVATION
    assert peaks[1, "host"] == 0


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
    *_, residuals = jax.eval_shape(
        programs.forward.jitted, programs.unit.working, x, inputs, programs.place(0), {}
    )
    assert max(leaf.size for leaf in jax.tree.leaves(residuals)) < 200 * 200

"""What a run tries on its devices before it compiles."""

import dataclasses
import logging
import re

import jax
import jax.numpy as jnp
import pytest

from paxlite.jobs import attention_check, kernel_check, preflight
from paxlite.layers import choosing, kernels
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.experts import ragged
from paxlite.layers.experts.kernels import RaggedDot
from paxlite.layers.kernels import CudnnAttention
from tests import emulated_cudnn, plain, runs, user_code
from tests.doctor.test_doctor import EXPERTS, job_of

FUSED = {"PlatformAttention.other": "@CudnnAttention()", "FPROP_DTYPE": "bfloat16"}


@pytest.fixture
def log(caplog, monkeypatch):
    emulated_cudnn.install(monkeypatch)
    monkeypatch.setattr(choosing, "_ruled_out", {})
    choosing._warn_once.cache_clear()
    ours = logging.getLogger("paxlite")
    monkeypatch.setattr(ours, "handlers", [caplog.handler])
    monkeypatch.setattr(ours, "propagate", False)
    with caplog.at_level(logging.INFO, ours.name):
        yield caplog


def spoil_cudnn(monkeypatch):
    sound = CudnnAttention.on_one_device
    unpacked = lambda self, q, k, v, ids, problem: sound(self, q, k, v, jnp.ones_like(ids), problem)
    monkeypatch.setattr(CudnnAttention, "on_one_device", unpacked)


def traces_cudnn(job):
    executor = job.executor
    programs, (inputs,) = executor.chunks[0][1], executor.place(plain.random_batch(0))
    x = jnp.zeros((1, 8, 8, 16), jnp.bfloat16)
    traced = programs.forward.jitted.trace(programs.unit.working, x, inputs, programs.place(0), {})
    return "dot_product_attention" in str(traced.jaxpr)


@pytest.mark.parametrize("packed", [True, False])
def test_a_sound_kernel_is_named_and_runs(log, packed):
    preflight.run(job := job_of(PACKED_INPUT=packed, **FUSED))
    assert (log.messages, traces_cudnn(job)) == (["Attention kernel: cudnn."], True)


def test_the_default_choice_moves_on_from_a_kernel_that_is_wrong(log, monkeypatch):
    spoil_cudnn(monkeypatch)
    preflight.run(job := job_of(**FUSED))
    wrong, named, slow = log.messages
    assert "the attention kernel cudnn is wrong: its result is off by" in wrong
    assert named == "Attention kernel: blockwise (cudnn failed its check on these devices)."
    assert ("can take most of a step" in slow, traces_cudnn(job)) == (True, False)


def test_the_default_choice_moves_on_from_a_kernel_that_fails(log, monkeypatch):
    def absent():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(emulated_cudnn.cudnn, "check_cudnn_version", absent)
    preflight.run(job := job_of(**FUSED))
    assert "cudnn fails (RuntimeError: cuDNN is not detected.)" in log.messages[0]
    assert not traces_cudnn(job)


def test_a_kernel_that_is_bound_by_name_gets_a_warning_and_runs(log, monkeypatch):
    spoil_cudnn(monkeypatch)
    preflight.run(job := job_of(ATTENTION_KERNEL="@CudnnAttention()", FPROP_DTYPE="bfloat16"))
    assert "It runs all the same" in log.messages[1]
    assert (log.messages[2], traces_cudnn(job)) == ("Attention kernel: cudnn.", True)


def test_a_fault_on_another_process_counts_here(log, monkeypatch):
    monkeypatch.setattr(kernel_check.cluster, "gather", lambda own: {1: own or "fails (there)"})
    (outcome,) = attention_check.CHECK.settle(job_of(**FUSED))
    assert (outcome.choice.name, outcome.is_sound) == ("blockwise", True)


@dataclasses.dataclass
class OneKeyTooMany:
    def __call__(self, q, k, v, segment_ids, window):
        return BlockwiseAttention()(q, k, v, segment_ids, window + 1)


def with_no_gradient_for_the_keys(q, k, v, segment_ids, window):
    return BlockwiseAttention()(q, jax.lax.stop_gradient(k), v, segment_ids, window)


@pytest.mark.parametrize(
    ("kernel", "window", "fault"),
    [
        (user_code.plain_kernel, None, None),
        (OneKeyTooMany(), 32, "is wrong: its result"),
        (with_no_gradient_for_the_keys, None, "is wrong: the keys' gradient"),
    ],
)
def test_small_faults_show_through_the_rounding_of_bfloat16(kernel, window, fault):
    problem = kernels.Problem(512, 4, 2, 64, jnp.dtype("bfloat16"), window)
    found = attention_check.fault_of(job_of(), kernel, BlockwiseAttention(), problem)
    assert found.startswith(fault) if fault else found is None


def drops_the_cap(q, k, v, segment_ids, window, soft_cap=None):
    return BlockwiseAttention()(q, k, v, segment_ids, window)


def test_a_kernel_that_drops_a_high_cap_is_found_out():
    problem, job = kernels.Problem(64, 4, 2, 64, jnp.dtype("bfloat16"), None, 50.0), job_of()
    assert (
        attention_check.fault_of(job, BlockwiseAttention(32), BlockwiseAttention(), problem) is None
    )
    fault = attention_check.fault_of(job, drops_the_cap, BlockwiseAttention(), problem)
    assert fault.startswith("is wrong: its result")
    assert fault.endswith("with a soft cap of 1")


def job_with_ragged_dot(monkeypatch, **macros):
    monkeypatch.setattr(RaggedDot, "obstacle", lambda self, problem, device: None)
    return job_of(**EXPERTS, **{"PlatformExperts.other": "@RaggedDot()"}, **macros)


def experts_kernel(job):
    model, x = job.experiment.model, jnp.zeros((8, 8, 16), job.experiment.model.dtype)
    with jax.set_mesh(job.executor.meshes[0]):
        traced = jax.make_jaxpr(model.block.feed_forward.init_with_output)(jax.random.key(0), x)
    (name,) = set(re.findall(r"kernel=(\w+)", str(traced)))
    return name


@pytest.mark.slow
def test_the_experts_sound_kernel_is_named_and_runs(log, monkeypatch):
    preflight.run(job := job_with_ragged_dot(monkeypatch, FPROP_DTYPE="bfloat16"))
    assert log.messages[1:] == ["Experts' kernel: ragged_dot."]
    assert experts_kernel(job) == "RaggedDot"


@pytest.mark.slow
def test_the_experts_move_on_from_a_kernel_that_reads_unused_rows(log, monkeypatch):
    monkeypatch.setattr(ragged, "_used", lambda rows, sizes: rows)
    monkeypatch.setattr(jax.lax, "ragged_dot_general", multiplies_unused_rows_by_zero)
    preflight.run(job := job_with_ragged_dot(monkeypatch))
    _, wrong, named, slow = log.messages
    assert "kernel ragged_dot is wrong: the matrices' gradient is not finite" in wrong
    assert named == "Experts' kernel: tile_loop (ragged_dot failed its check on these devices)."
    assert ("can take most of a step" in slow, experts_kernel(job)) == (True, "TileLoop")


def multiplies_unused_rows_by_zero(a, b, sizes, axes, sound=jax.lax.ragged_dot_general, **named):
    return sound(a, b, sizes, axes, **named) + (0 if axes.rhs_group_dimensions else 0 * b[-1])


@pytest.mark.slow
def test_a_link_that_hangs_ends_the_run_before_it_compiles(tmp_path):
    given = runs.light(tmp_path, PEER_TIMEOUT_SECONDS=3)
    results = runs.several(2, given, faults={1: "paxlite.stages.links:_arrives:1:hang"})
    assert all(result.status not in (0, 130, 143) for result in results)
    assert any("a small array took over 3 seconds" in result.log for result in results)
    assert "Compiled" not in results[0].log

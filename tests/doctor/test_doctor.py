"""`paxlite doctor` passes on sound hardware, and says what is wrong on any other."""

import importlib.metadata
import json
from pathlib import Path

import jax
import pytest

from paxlite import config
from paxlite.doctor import devices, software
from paxlite.doctor.small_run import SmallRun
from paxlite.doctor.speeds import Speeds
from paxlite.errors import RunError
from paxlite.jobs.job import Job
from paxlite.stages import programs
from paxlite.stages.runtime import Runtime
from paxlite.storage import paths
from tests import plain, runs
from tests.checkpoints.test_resume import files

CHECKS = ["versions", "processes", "transfers", "collectives", "attention", "offload"]
CHECKS += ["checkpoint", "pipeline", "speeds"]
EXPERTS = {"DecoderBlock.feed_forward": "@Experts()", "NUM_EXPERTS": 4, "EXPERTS_PER_TOKEN": 2}


def job_of(folder=None, **macros):
    loaded = config.load([], plain.bindings(**macros), imports=["tests.user_code"])
    count = loaded.experiment.mesh_shape().total.size
    return Job(loaded.experiment, loaded.text, jax.devices()[:count], folder and str(folder))


def failures(out):
    return {
        check["name"]: check["detail"] for check in json.loads(out)["checks"] if not check["ok"]
    }


@pytest.mark.slow
def test_on_two_processes_it_passes_measures_and_leaves_the_run_alone(paxlite, copy):
    before, given = files(copy), runs.flags(copy, PIPELINE_SCHEDULE="zero_bubble")
    leader, other = runs.several(2, ["doctor", *given, "--json", "--output=machine.json"])
    assert (leader.status, other.status, other.out) == (0, 0, ""), leader.out + leader.log
    report = json.loads(leader.out)
    assert (report["ok"], [check["name"] for check in report["checks"]]) == (True, CHECKS)
    assert all(check["ok"] and check["detail"] for check in report["checks"])
    assert (files(copy), list(copy.glob("doctor*"))) == (before, [])

    plan = lambda *more: json.loads(paxlite("plan", *given, "--json", *more)[1])
    measured, assumed = plan("--machine=machine.json"), plan()
    assert measured["estimated_step_seconds"] != assumed["estimated_step_seconds"]
    assert measured["stages"] == assumed["stages"]


@pytest.mark.slow
@pytest.mark.unshared
def test_a_kernel_that_ignores_segments_fails_that_check_alone(paxlite):
    macros = {"ATTENTION_KERNEL": "@ignores_segments", "PIPELINE_SCHEDULE": "spmd"}
    given = plain.flags(NUM_STAGES=2, ICI_MESH_SHAPE=[2, 1, 1, 2], **macros)
    status, out, _ = paxlite("doctor", *given, "--gin_import=tests.user_code")
    verdicts = [line.split()[:2] for line in out.splitlines()[:-1] if not line.startswith(" ")]
    assert verdicts == [["FAILED" if name == "attention" else "ok", name] for name in CHECKS], out
    assert (status, out.splitlines()[-1]) == (1, "Failed: attention.")
    assert "ignores_segments is wrong" in out
    assert "ATTENTION_KERNEL" in out
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.unshared
def test_with_experts_it_checks_their_kernel_and_their_axis(paxlite, monkeypatch):
    monkeypatch.setattr(SmallRun, "checkpoint", lambda self: "These two take long.")
    monkeypatch.setattr(Speeds, "measure", lambda self: "These two take long.")
    macros = EXPERTS | {"Experts.kernel": "@ForgetsAnExpert()", "ICI_MESH_SHAPE": {"expert": 2}}
    _, out, _ = paxlite("doctor", *plain.flags(**macros), "--gin_import=tests.user_code", "--json")
    details = {check["name"]: check["detail"] for check in json.loads(out)["checks"]}
    assert list(failures(out)) == ["experts"], out
    assert "the matrices' gradient is off by" in details["experts"]
    assert "Experts.kernel = @PlatformExperts()" in details["experts"]
    assert "right over expert" in details["collectives"]


@pytest.mark.slow
def test_tokens_that_reach_the_wrong_experts_fail_the_step(monkeypatch):
    job = job_of(EXPERT_CAPACITY=1.5, ICI_MESH_SHAPE={"expert": 2}, **EXPERTS)
    monkeypatch.setattr(jax.lax, "all_to_all", lambda slots, *axes, tiled: slots)
    with pytest.raises(RunError, match="off a plain model's"):
        SmallRun(job).pipeline()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_peer_that_never_comes_is_a_failed_check(rank):
    alone = [runs.coordinator_flag(), "--num_processes=2"]
    given = [*plain.flags(PEER_TIMEOUT_SECONDS=2), *alone, f"--process_id={rank}"]
    result = runs.alone(["doctor", "--json", *given])
    assert (result.status, "Traceback" in result.log) == (1, False), result.log
    assert "not all 2 processes came" in failures(result.out)["processes"]


def test_a_check_that_hangs_ends_it_with_the_findings_so_far():
    given = ["doctor", "--json", *plain.flags(STEP_TIMEOUT_SECONDS=3)]
    result = runs.alone(given, "paxlite.doctor.devices:transfers:1:hang")
    assert (result.status, len(json.loads(result.out)["checks"])) == (1, 3), result.log
    assert "did not end within 3 seconds" in failures(result.out)["transfers"]
    assert "the checks after 'transfers' were not made" in result.log


def test_storage_that_cannot_be_written_fails_and_is_left_as_it_was(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("paxlite.checkpoints.arrays.write", full)
    with pytest.raises(RunError, match=r"No space left on device\. *\nMake room in"):
        SmallRun(job_of(tmp_path / "new/run")).checkpoint()
    assert not list(tmp_path.iterdir())


def test_storage_with_no_room_for_the_runs_own_checkpoints_fails(tmp_path, monkeypatch):
    large = {
        "MODEL_DIMS": 1024,
        "HIDDEN_DIMS": 1024,
    }  # 25 million weights, and two moments of each.
    monkeypatch.setattr(paths, "free_bytes", lambda path: 5e8)
    with pytest.raises(RunError, match=r"about 0\.30\d GB each, of 0\.5 GB free"):
        SmallRun(job_of(tmp_path, **large)).checkpoint()
    assert (
        "read back" in SmallRun(job_of(tmp_path, CHECKPOINT_EVERY_N_STEPS=0, **large)).checkpoint()
    )


@pytest.mark.slow
def test_a_step_that_loses_a_microbatch_fails(monkeypatch):
    monkeypatch.setattr(programs, "_add", lambda accumulator, gradients: gradients)
    with pytest.raises(RunError, match=r"the gradient of .* off a plain model's"):
        SmallRun(job_of(NUM_MICROBATCHES=2)).pipeline()


def test_a_link_that_garbles_fails(monkeypatch):
    job, send = job_of(NUM_STAGES=3), Runtime.send
    assert "each of the 6 ways" in devices.transfers(job)
    monkeypatch.setattr(Runtime, "send", lambda self, x, to: send(self, x + (to == 2), to))
    with pytest.raises(RunError, match="from stage 0 to stage 2"):
        devices.transfers(job)


def test_a_wrong_sum_fails(monkeypatch):
    job = job_of(NUM_STAGES=2, ICI_MESH_SHAPE=[2, 2, 1, 2])
    assert "right over replica and model" in devices.collectives(job)
    psum = jax.lax.psum
    monkeypatch.setattr(jax.lax, "psum", lambda x, axis: x if axis == "model" else psum(x, axis))
    with pytest.raises(RunError, match="wrong over the model axis of stage 0, the model axis of"):
        devices.collectives(job)


def test_offload_that_stays_on_the_device_fails(monkeypatch):
    job = job_of()
    assert "goes to pinned_host" in devices.offload(job)
    in_use = iter([0, 2**24])
    monkeypatch.setattr(devices, "_bytes_in_use", lambda device: next(in_use))
    with pytest.raises(RunError, match="the device holds 16,777,216 bytes more"):
        devices.offload(job)


def test_a_version_that_is_not_supported_fails(monkeypatch):
    assert f"jax {importlib.metadata.version('jax')}" in software.versions()
    others = software._installed() | {"tokamax": "0.0.1", "jax-cuda12-plugin": "0.4.0"}
    monkeypatch.setattr(software, "_installed", lambda: others)
    with pytest.raises(RunError, match=r"plugin is 0\.4\.0, but must be ==.*\ntokamax is 0\.0\.1"):
        software.versions()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--output=machine.png", "Give a .json file"),
        ("--output=absent/machine.json", "in a folder that exists"),
        (
            "--gin.COMPILER_OPTIONS={'xla_lucky': 1}",
            "command line: COMPILER_OPTIONS has 'xla_lucky'",
        ),
        ("--gin.DEVICE_KIND='H100'", "the devices here are 'cpu'"),
    ],
)
def test_bad_input_is_no_finding(paxlite, flag, message):
    status, out, log = paxlite("doctor", *plain.flags(), flag)
    assert (status, out, message in log) == (2, "", True), log

"""Several real processes, on loopback."""

import json
import shutil
from pathlib import Path

import pytest

from tests import plain, runs


def assert_all(results, status):
    assert [r.status for r in results] == [status] * len(results), "\n".join(r.log for r in results)


@pytest.mark.slow
def test_sigterm_to_one_stops_both_at_one_step_and_one_process_goes_on(paxlite, unbroken):
    leader, other = results = runs.several(
        2, runs.flags("run"), faults={1: f"{runs.STEP}:5:SIGTERM"}
    )
    assert_all(results, 143)
    assert runs.steps("run") == [2, 4, 5]
    assert "Stopped by SIGTERM after step 5" in leader.log
    assert "step" not in other.log
    for rank in (0, 1):  # Each wrote its own stage.
        files = Path(f"run/checkpoints/5/ocdbt.process_{rank}/d").iterdir()
        assert sum(file.stat().st_size for file in files) > 20_000

    assert paxlite(*runs.flags("run"))[0] == 0
    assert runs.history("run") == runs.history(unbroken)


@pytest.mark.slow
def test_four_stages_on_two_processes_go_on_as_one_stage_and_on_four_processes(
    paxlite, light_unbroken
):
    assert_all(runs.several(2, runs.light("a", NUM_STAGES=4, MAX_STEPS=4)), 0)
    shutil.copytree("a", "b")
    assert paxlite(*runs.light("a", NUM_STAGES=1))[0] == 0
    assert_all(runs.several(4, runs.light("b", ICI_MESH_SHAPE=[2, 1, 2, 2])), 0)
    for folder in "ab":
        plain.assert_close(runs.history(folder), runs.history(light_unbroken), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"DCN_MESH_SHAPE": {"replica": 2}},
        {"PIPELINE_SCHEDULE": "spmd"},
        {"DCN_MESH_SHAPE": {"context": 2}, "PIPELINE_SCHEDULE": "v_half"}
        | {"CHECKPOINT_POLICY": "offload_dots"},
    ],
    ids=["replicas across hosts", "spmd", "rows and their offload across hosts"],
)
def test_other_ways_to_span_processes(copy, unbroken, layout):
    assert_all(runs.several(2, [*runs.flags(copy, **layout), "--checkpoint_step=6"]), 0)
    plain.assert_close(runs.history(copy), runs.history(unbroken), 1e-4)
    leader, other = runs.several(2, ["eval", *runs.flags(copy, **layout)])
    assert json.loads(leader.out)["loss"] == runs.history(copy)[-1]["eval_loss"]
    assert other.out == ""


@pytest.mark.slow
@pytest.mark.parametrize(("count", "schedule"), [(2, "interleaved"), (4, "zbv")])
def test_several_chunks_and_split_backward_passes_span_processes(
    light_copy, light_unbroken, count, schedule
):
    """With four, each process skips the transfers that it has no part in."""
    chunks = {"LAYER_SPLIT": [1, 1, 1, 1] if count == 2 else [1, 0, 1, 0, 0, 1, 0, 1]}
    given = runs.light(light_copy, NUM_STAGES=count, PIPELINE_SCHEDULE=schedule, **chunks)
    assert_all(runs.several(count, [*given, "--checkpoint_step=6"]), 0)
    plain.assert_close(runs.history(light_copy), runs.history(light_unbroken), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_during_a_save_ends_the_others_and_the_last_checkpoint_opens(paxlite, victim):
    # No other limit could end the survivor before `runs.finish` gives up on it.
    given = runs.light("run", PEER_TIMEOUT_SECONDS=10, STEP_TIMEOUT_SECONDS=None)
    results = runs.several(2, given, faults={victim: f"{runs.SAVING}:2:SIGKILL"})
    assert results[victim].status == -9
    assert results[1 - victim].status not in (0, 130, 143)
    assert "Restored step 2" in paxlite(*runs.light("run", MAX_STEPS=2))[2]


@pytest.mark.slow
def test_a_death_during_a_step_ends_the_other_without_a_traceback(tmp_path):
    given = runs.light(tmp_path, PEER_TIMEOUT_SECONDS=10, CHECKPOINT_EVERY_N_STEPS=0)
    survivor, victim = runs.several(2, given, faults={1: f"{runs.ACTION}:14:SIGKILL"})
    assert victim.status == -9, victim.log
    assert survivor.status not in (0, 130, 143)
    assert "Traceback" not in survivor.log, survivor.log


@pytest.mark.slow
def test_a_hang_on_one_process_ends_all(tmp_path):
    given = runs.light(tmp_path, PEER_TIMEOUT_SECONDS=6, STEP_TIMEOUT_SECONDS=5)
    results = runs.several(2, given, faults={1: f"{runs.STEP}:1:hang"})
    assert all(result.status not in (0, 130, 143) for result in results)
    assert any("STEP_TIMEOUT_SECONDS" in result.log for result in results)


@pytest.mark.slow
def test_a_failed_save_on_one_process_is_one_message_on_all(light_copy):
    results = runs.several(
        2, runs.light(light_copy, MAX_STEPS=11), faults={1: f"{runs.SAVING}:1:no_room"}
    )
    assert_all(results, 1)
    assert "on process 1: cannot save" in results[0].log
    assert len(list((light_copy / "checkpoints").iterdir())) == 5


@pytest.mark.slow
def test_a_stage_that_is_too_large_to_compile_is_one_message_on_all(tmp_path):
    fault = "jax.stages:Lowered.compile:1:no_memory"
    results = runs.several(2, runs.light(tmp_path), faults={1: fault})
    assert_all(results, 1)
    assert all("stage 1 ran out of memory" in result.log for result in results)
    assert not any("Traceback" in result.log for result in results)


def test_processes_with_other_configs_are_refused(tmp_path):
    results = runs.several(2, runs.light(tmp_path / "run"), extra={1: ["--gin.SEED=4"]})
    assert_all(results, 2)
    assert all("(SEED: 0 -> 4)" in result.log for result in results)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("other text", "other tokens on process 1"),
        pytest.param(None, "matches no file", marks=pytest.mark.slow),
        pytest.param("some text", "not the folder that process 0 has", marks=pytest.mark.slow),
    ],
)
def test_processes_that_see_other_files_are_refused(tmp_path, text, message):
    folders = {rank: tmp_path / str(rank) for rank in (0, 1)}
    for folder, content in zip(folders.values(), ("some text", text), strict=True):
        folder.mkdir()
        if content:
            (folder / "a.txt").write_text(content)
    results = runs.several(2, runs.light("run", TRAIN_FILES="a.txt"), folders=folders)
    assert_all(results, 2)
    assert all(message in result.log for result in results)


@pytest.mark.slow
def test_deep_queues_across_processes_with_several_devices_do_not_hang(tmp_path):
    deep = {"NUM_MICROBATCHES": 64, "BATCH_SIZE": 128, "PIPELINE_SCHEDULE": "gpipe"}
    deep |= {"MAX_STEPS": 2, "EVAL_STEPS": 1}
    assert_all(runs.several(2, runs.light(tmp_path, ICI_MESH_SHAPE=[2, 1, 2, 1], **deep)), 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--process_id=0"], "also needs --coordinator_address, --num_processes"),
        (["--process_id=2", "--num_processes=2", "--distributed"], "Count the processes from 0"),
        (["--coordinator_address=host", "--distributed"], "HOST:PORT"),
        (["--checkpoint_step=3"], "needs the --job_log_dir"),
        (["--rounds=3"], "means nothing to `paxlite train`"),
        (["--job_log_dir=s3://bucket/run"], "neither a folder nor a gs:// path"),
    ],
)
def test_flags_that_cannot_be_meant(paxlite, given, message):
    status, _, log = paxlite("--gin_file=bench.gin", *given)
    assert (status, message in log) == (2, True)

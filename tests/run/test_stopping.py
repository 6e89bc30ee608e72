"""Real processes and real signals."""

import errno
import os
import random
import signal
import time
from pathlib import Path

import pytest

from paxlite.run import signals, stopping
from tests import runs


@pytest.mark.parametrize(
    ("fault", "status", "steps"),
    [
        (f"{runs.COMPILING}:1:SIGTERM", 143, [1]),
        pytest.param(f"{runs.EVALUATING}:1:SIGTERM", 143, [4], marks=pytest.mark.slow),
        # That save is of step 2. It runs beside the next steps, and the one of step 4 waits for it.
        pytest.param(f"{runs.SAVING}:1:SIGTERM", 143, [2, 3, 4], marks=pytest.mark.slow),
        pytest.param(f"{runs.STEP}:3:SIGINT", 130, [3], marks=pytest.mark.slow),
        (f"{runs.STEP}:3:SIGHUP", 129, [3]),
        pytest.param(f"{runs.STEP}:3:SIGUSR1", 128 + signal.SIGUSR1, [3], marks=pytest.mark.slow),
        pytest.param(f"{runs.STEP}:3:SIGUSR2", 128 + signal.SIGUSR2, [3], marks=pytest.mark.slow),
    ],
    ids=["compiling", "evaluating", "saving", "ctrl-c", "hang-up", "usr1", "usr2"],
)
def test_a_signal_saves_the_last_finished_step(paxlite, light_unbroken, fault, status, steps):
    result = runs.alone(runs.light("run"), fault)
    assert result.status == status, result.log
    saved = runs.steps("run")[-1]
    assert saved in steps
    assert runs.history("run")[-1]["step"] == saved
    assert f"after step {saved}." in result.log
    assert paxlite(*runs.light("run"))[0] == 0
    assert runs.history("run") == runs.history(light_unbroken)


@pytest.mark.slow
def test_a_crash_after_a_signal_is_no_preemption(tmp_path):
    result = runs.alone(runs.light(tmp_path), f"{runs.STEP}:3:SIGTERM+crash")
    assert (result.status, "ZeroDivisionError" in result.log) == (1, True)
    assert runs.steps(tmp_path) == [2]


def test_a_signal_that_was_ignored_at_the_start_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert signal.SIGHUP not in signals.polite()
        with stopping.StopRequests(None) as stop:
            signal.raise_signal(signal.SIGHUP)
            assert not stop.poll()
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_closed_log_stops_neither_training_nor_a_save(tmp_path):
    result = runs.alone(runs.light(tmp_path), f"{runs.STEP}:3:close_log+SIGINT")
    assert (result.status, runs.steps(tmp_path)) == (130, [2, 3])


def test_the_time_limit_saves_and_exits_0(paxlite):
    status, _, log = paxlite(*runs.flags("run", MAX_RUN_SECONDS=0.01))
    assert (status, "Stopped by MAX_RUN_SECONDS after step 1" in log) == (0, True)
    assert runs.steps("run") == [1]


def test_an_interval_of_0_saves_nothing_even_at_the_end(paxlite):
    assert paxlite(*runs.flags("run", MAX_STEPS=1, CHECKPOINT_EVERY_N_STEPS=0))[0] == 0
    assert not Path("run/checkpoints").exists()


def test_a_step_that_hangs_ends_the_process(tmp_path):
    result = runs.alone(runs.light(tmp_path, STEP_TIMEOUT_SECONDS=3), f"{runs.STEP}:1:hang")
    assert (result.status, "has taken over 3 seconds" in result.log) == (1, True)


def test_each_piece_of_work_has_the_whole_time_limit(paxlite, monkeypatch):
    begun = []
    monkeypatch.setattr(stopping.Watchdog, "begin", lambda self, work: begun.append(work))
    assert paxlite(*runs.flags("run", MAX_STEPS=2))[0] == 0
    assert begun[:3] == ["compiling", "step 1", "step 2"]
    assert {"a batch of the evaluation at step 2", "saving at step 2"} <= set(begun)


@pytest.mark.slow
def test_a_full_disk_is_an_error_that_leaves_earlier_checkpoints_whole(paxlite, light_copy):
    result = runs.alone(runs.light(light_copy, MAX_STEPS=11), f"{runs.SAVING}:1:no_room")
    assert (result.status, "Traceback" in result.log) == (1, False), result.log
    assert f"cannot save {light_copy}/checkpoints/11: File too large. Earlier" in result.log
    assert len(list((light_copy / "checkpoints").iterdir())) == 5
    assert "Restored step 10" in paxlite(*runs.light(light_copy))[2]


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        ("paxlite.run.metrics.Metrics._write_clock", "cannot write metrics"),
        ("tensorboard.summary.writer.record_writer.RecordWriter.write", "cannot write metrics"),
        ("paxlite.run.run_folder.Lock", "cannot start a run"),
        ("paxlite.data.shards.write", "cannot keep tokens"),
    ],
)
def test_any_writer_that_finds_no_room_gives_one_message(paxlite, monkeypatch, writer, message):
    def no_room(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, no_room)
    status, _, log = paxlite(*runs.light("run", CACHE_DIR="cache"))
    assert (status, log.count("No space left on device"), message in log) == (1, 1, True)
    assert bool(runs.steps("run")) == ("metrics" in message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "fault"), [(1, f"{runs.SAVING}:2:no_room"), (0, f"{runs.STEP}:4:no_room")]
)
def test_a_failure_on_one_process_in_mid_run_is_told_by_all(tmp_path, rank, fault):
    given = runs.light(tmp_path, MAX_STEPS=1000, CHECKPOINT_EVERY_N_STEPS=30, EVAL_FILES=None)
    for result in runs.several(2, given, faults={rank: fault}):
        assert (result.status, result.log.count("paxlite: ")) == (1, 1), result.log
        assert "File too large" in result.log


@pytest.mark.slow
def test_kills_at_random_moments_change_no_metric(paxlite):
    """`DRAWS=20` kills it that many times."""
    kills = int(os.environ.get("DRAWS", 8))
    given = {"MAX_STEPS": 10 * kills, "CHECKPOINT_EVERY_N_STEPS": 1, "EVAL_INTERVAL_STEPS": 3}
    chance = random.Random(0)
    for kill in range(kills):
        # A new lock comes before the restore, and a new checkpoint in the middle of the work.
        sign = "lock-*" if kill % 4 == 3 else "checkpoints/*[0-9]"
        old = set(Path("killed").glob(sign))
        with runs.started(runs.light("killed", **given)) as process:
            runs.wait_for(lambda s=sign, old=old: set(Path("killed").glob(s)) - old, process)
            time.sleep(chance.uniform(0, 0.5))
            process.kill()
            assert "damaged" not in runs.finish(process).log
    assert kills / 2 <= runs.steps("killed")[-1] < 10 * kills
    for folder in ("killed", "alone"):
        assert paxlite(*runs.light(folder, **given))[0] == 0
    assert runs.history("killed") == runs.history("alone")

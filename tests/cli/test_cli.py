"""The command, from end to end."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paxlite.data.dataset import Dataset
from tests import plain

ROOT = Path(__file__).parents[2]
OPTIMISED = os.environ | {"XLA_FLAGS": ""}  # For runs that compute more than they compile.
TEXT = "the quick brown fox jumps over the lazy dog\n" * 5


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def test_a_run_fills_its_folder_and_its_config_repeats_it(paxlite):
    Path("a.txt").write_text(TEXT)
    data = {"TRAIN_FILES": "a.txt", "EVAL_FILES": "a.txt", "EVAL_INTERVAL_STEPS": 4}
    given = plain.flags(NUM_STAGES=2, MAX_STEPS=7, SUMMARY_INTERVAL_STEPS=3, PEAK_FLOPS=1e9, **data)
    status, out, log = paxlite(*given, "--job_log_dir=[red]run")
    assert (status, out) == (0, "")
    for expected in ("2 CPU devices", "[red]run", "head", "SAVE_DOT_EXCEPT_LOGITS", "step 7/7"):
        assert expected in log

    rows = plain.metrics(Path("[red]run"))
    assert [row["step"] for row in rows] == [1, 3, 6, 7]
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[0]["learning_rate"] == pytest.approx(0.005)
    flops = plain.experiment().trainee.flops_per_token * 64
    for row in rows:
        assert row["tokens_per_second"] == pytest.approx(row["tokens"] / row["step_seconds"])
        assert row["mfu"] == pytest.approx(flops / row["step_seconds"] / 2e9)
    assert [row["step"] for row in plain.metrics(Path("[red]run"), "eval_loss")] == [4, 7]
    assert b"eval_loss" in b"".join(f.read_bytes() for f in Path("[red]run/tensorboard").iterdir())

    assert paxlite("config", "--job_log_dir=[red]run")[1] == Path("[red]run/config.gin").read_text()
    assert paxlite("--gin_file=[red]run/config.gin", "--gin.MAX_STEPS=3")[0] == 0
    (again,) = Path("runs").iterdir()
    assert [row["loss"] for row in plain.metrics(again)] == [row["loss"] for row in rows[:2]]


def test_evaluation_is_the_plain_loss_over_every_held_out_token_without_dropout(paxlite):
    Path("a.txt").write_text(TEXT)
    macros = {
        "TRAIN_FILES": "a.txt",
        "EVAL_FILES": "a.txt",
        "DROPOUT_RATE": 0.5,
        "LEARNING_RATE": 0,
    }
    given = plain.flags(NUM_STAGES=2, NUM_MICROBATCHES=2, MAX_STEPS=1, **macros)
    assert paxlite(*given, "--job_log_dir=run")[0] == 0
    experiment = plain.experiment(**macros)
    everything = Dataset(experiment.data, 8, 256).evaluation().batch(0, 32)
    assert everything.counted.sum() == len(TEXT)
    expected = plain.loss(experiment.model, plain.init(experiment.model), everything)
    assert plain.metrics(Path("run"), "eval_loss")[0]["eval_loss"] == pytest.approx(
        float(expected), 1e-5
    )


def test_steps_that_are_not_finite_are_logged_and_a_run_of_them_stops(paxlite):
    macros = {"BLOCK": "@NotFinite()", "CHECKPOINT_POLICY": "save_nothing", "MAX_SKIPPED_STEPS": 3}
    given = plain.flags(TRAIN_FILES="@RandomTokens()", **macros)
    status, _, log = paxlite(*given, "--gin_import=tests.user_code", "--job_log_dir=run")
    assert status == 1
    assert "Step 2 is skipped" in log
    assert "not finite for 3 steps in a row" in log
    assert [(r["loss"], r["skipped"]) for r in plain.metrics(Path("run"))] == [(None, True)] * 3


@pytest.mark.slow
def test_a_block_and_an_optimizer_from_a_file_train_in_a_process_of_their_own(tmp_path):
    shutil.copy(ROOT / "tests/user_code.py", tmp_path / "my-code.py")
    macros = {"BLOCK": "@Mixer()", "Mixer.rate": 0.1, "OPTIMIZER": "@my_code.sign_descent"}
    given = plain.flags(NUM_STAGES=2, CHECKPOINT_POLICY="save_nothing", MAX_STEPS=30, **macros)
    (tmp_path / "a.txt").write_text(TEXT)
    more = ["--gin_import=my-code.py", "--gin.TRAIN_FILES=a.txt", "--job_log_dir=run"]
    result = python("-m", "paxlite", *given, *more, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [row["loss"] for row in plain.metrics(tmp_path / "run")]
    assert losses[-1] < losses[0] - 1
    assert "--gin_import=my-code.py" in (tmp_path / "run/config.gin").read_text()


def test_help_fits_a_screen_and_does_not_wait_for_jax():
    result = python("-X", "importtime", "-m", "paxlite", "--help")
    lines = result.stdout.splitlines()
    assert 10 < len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert " jax" not in result.stderr


def test_the_layers_and_the_config_command_start_no_backend():
    script = "import paxlite.layers, paxlite.__main__"
    environment = os.environ | {"JAX_PLATFORMS": "no_such_backend"}
    result = python("-c", script, "config", "--gin_file=tiny_nested.gin", env=environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_random_tokens_need_none_of_the_data_libraries(tmp_path):
    absent = ["grain", "sentencepiece", "tokenizers", "tensorboard"]
    script = f"import sys; sys.modules |= dict.fromkeys({absent}); import paxlite.__main__"
    given = plain.flags(TRAIN_FILES="@RandomTokens()", MAX_STEPS=1)
    result = python("-c", script, *given, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny_llama.gin", "tiny_nested.gin"])
def test_the_tiny_files_learn(tmp_path, name):
    given = [f"--gin_file={name}", "--gin.MAX_STEPS=100", "--job_log_dir=run"]
    python("-m", "paxlite", *given, cwd=tmp_path, env=OPTIMISED).check_returncode()
    assert_it_has_learnt(tmp_path / "run")


def assert_it_has_learnt(folder):
    losses = [row["loss"] for row in plain.metrics(folder)]
    assert losses[0] == pytest.approx(5.5, abs=0.1)
    assert np.mean(losses[-10:]) < 3.0


@pytest.mark.slow
def test_gpt3_runs_on_eight_devices(tmp_path):
    given = ["--gin.MAX_SEQ_LEN=16", "--gin.MAX_STEPS=2", "--job_log_dir=run"]
    result = python(
        "-m", "paxlite", "--gin_file=gin/gpt3_126m.gin", *given, cwd=tmp_path, env=OPTIMISED
    )
    assert "8 CPU devices" in result.stderr
    assert [row["loss"] for row in plain.metrics(tmp_path / "run")] == pytest.approx(
        [11, 11], abs=1
    )


@pytest.mark.slow
def test_a_wheel_runs_a_shipped_file_in_an_empty_folder(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    built = python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    assert built.returncode == 0, built.stderr
    assert (tmp_path / "site/paxlite/gin/base.gin").exists()
    environment = OPTIMISED | {"PYTHONPATH": str(tmp_path / "site")}
    given = ["--gin_file=gin/tiny.gin", "--gin.MAX_STEPS=100", "--job_log_dir=run"]
    result = python(tmp_path / "site/bin/paxlite", *given, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert_it_has_learnt(tmp_path / "run")

"""Run folders that releases wrote open, and go on as they would have. Never write them again.

Each stopped at step 2. Its `expected.json` has the losses of the same run, unbroken, up to step 4.
"""

import json
import shutil

import pytest

from tests import plain, runs

SAMPLES = runs.TESTS / "checkpoints"


def go_on(paxlite, folder, *flags):
    expected = json.loads((folder / "expected.json").read_text())
    status, _, log = paxlite(f"--job_log_dir={folder}", "--gin.MAX_STEPS=4", *flags)
    assert status == 0, log
    assert ("new source" in log, "may come again" in log) == (False, False)
    assert [row["loss"] for row in plain.metrics(folder)] == pytest.approx(expected, rel=1e-4)
    return log


@pytest.fixture
def version_2(tmp_path):
    shutil.copytree(SAMPLES / "version_2/data", tmp_path, dirs_exist_ok=True)
    return shutil.copytree(SAMPLES / "version_2", tmp_path / "run")


def test_a_run_folder_of_version_1_opens_and_goes_on(paxlite, tmp_path):
    folder = shutil.copytree(SAMPLES / "version_1", tmp_path / "run")
    shutil.copy(runs.TEXT, tmp_path)
    log = go_on(paxlite, folder)
    assert "Restored step 2. Changed since then:\n  MAX_STEPS: 2 -> 4\n" in log
    assert [row["total_tokens"] for row in plain.metrics(folder)[2:]] == [96, 128]


def test_a_run_folder_of_version_2_opens_and_goes_on(paxlite, version_2):
    """It has a dense layer, experts with a bias, a mixture, a frozen weight and two optimizers."""
    log = go_on(paxlite, version_2)
    assert "Restored step 2. Changed since then:\n  MAX_STEPS: 2 -> 4\n" in log
    assert "afresh" not in log
    assert paxlite("report", str(version_2), "--output=report.png")[0] == 0


@pytest.mark.slow
def test_adapters_of_version_2_find_their_base_and_go_on(paxlite, version_2):
    """They were trained on conversations, from the run above, which has moved since."""
    go_on(paxlite, version_2 / "adapters", f"--gin.INIT_FROM={version_2}/checkpoints/2")

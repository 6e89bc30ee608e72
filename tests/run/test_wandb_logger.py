"""The real client, offline. It is imported only in processes that have no network."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests import plain, runs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="It needs the wandb extra."),
]
NO_CALLS_HOME = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """The folder in which `wandb_session` has run, its log, and what the client wrote."""
    folder = tmp_path_factory.mktemp("wandb")
    environment = {name: value for name, value in os.environ.items() if "WANDB" not in name}
    environment |= NO_CALLS_HOME | {"HOME": str(folder), "NETRC": str(folder / "netrc")}
    environment["PYTHONPATH"] = str(runs.TESTS.parent)
    command = [*runs.without_network(), sys.executable, "-m", "tests.run.wandb_session"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    return folder, done.stderr, json.loads(done.stdout)


def test_a_run_that_is_rolled_back_and_resumed_is_one_logged_run_with_every_row(session):
    folder, _, (first, second) = session
    assert first["id"] == second["id"] == (folder / "run/wandb_id.txt").read_text().strip()
    assert (second["project"], second["name"], second["axes"]) == ("mine", "run", {"*": "step"})
    assert [attempt["config"]["MAX_STEPS"] for attempt in (first, second)] == [3, 4]
    assert [row["step"] for row in first["rows"]] == [1, 2, 3, 3]
    rows = plain.metrics(folder / "run", "step")
    known = [{name: value for name, value in row.items() if value is not None} for row in rows]
    assert first["rows"][:2] + second["rows"] == known
    assert "eval_loss/web" in known[-1]


def test_with_no_key_there_is_one_warning_and_no_prompt(session):
    folder, log, _ = session
    assert (log.count("warning: The logger"), "there is no API key" in log) == (1, True), log
    assert runs.steps(folder / "no_key") == [1]

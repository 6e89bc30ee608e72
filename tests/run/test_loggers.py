import json
import sys
import threading
import types
from pathlib import Path

import pytest

from paxlite.run import loggers
from tests import plain, runs
from tests.run import user_loggers


def flags(folder="run", **macros):
    given = runs.light(folder, **{"LOGGERS": "[@Notes()]"} | macros)
    return [*given, f"--gin_import={user_loggers.__name__}"]


def notes(file="notes"):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def as_logged(folder):
    rows = plain.metrics(Path(folder), "step")
    known = [{name: value for name, value in row.items() if value is not None} for row in rows]
    return [["log", row.pop("step"), row] for row in known]


@pytest.fixture
def stalls(monkeypatch):
    """A logger that stalls does so until the test ends, and is not waited for."""
    monkeypatch.setattr(loggers, "CLOSING_SECONDS", 0.5)
    user_loggers.released.clear()
    yield
    user_loggers.released.set()
    for thread in threading.enumerate():
        if thread.name == "Notes":
            thread.join()
    assert not loggers.any_left_behind()


def test_each_logger_gets_every_row_and_a_finished_run_starts_none(paxlite):
    given = flags(LOGGERS="[@Notes(), %OTHER]", OTHER="@b/Notes", **{"b/Notes.file": "b"})
    status, _, log = paxlite(*given)
    assert (status, "warning" in log) == (0, False), log
    assert paxlite(*given)[0] == 0
    begun = ["begin_run", str(Path("run").absolute()), Path("run/config.gin").read_text()]
    assert notes() == notes("b") == [["init"], begun, *as_logged("run"), ["close"]]


def test_no_other_command_makes_a_logger(paxlite, light_copy):
    for command in ("config", "plan", "eval", "tokenize"):
        assert paxlite(command, *flags(light_copy))[0] == 0
    assert not Path("notes").exists()


def test_a_run_is_evaluated_without_its_loggers_code_and_resumed_with_it(paxlite):
    assert paxlite(*flags(MAX_STEPS=2, **{"Notes.file": "b"}))[0] == 0
    given = ["--job_log_dir=run", f"--gin_import={runs.TESTS / 'user_code.py'}"]
    assert paxlite("eval", *given)[0] == 0
    _, text, _ = paxlite("config", *given, f"--gin_import={user_loggers.__name__}")
    assert text == Path("run/config.gin").read_text()
    status, _, log = paxlite(*given)
    assert (status, f"--gin_import={user_loggers.__name__}" in log) == (2, True)

    Path("run/config.gin").write_text(text + "NUM_LAYERS = 'added at the end'\n")
    status, _, log = paxlite("eval", *given)
    assert (status, f"config.gin:{len(text.splitlines()) + 1}:" in log) == (2, True), log


@pytest.mark.slow
def test_a_thread_that_a_logger_leaves_holds_no_exit(tmp_path):
    result = runs.alone(flags(tmp_path / "run", MAX_STEPS=1, LOGGERS="[@LeavesAThread()]"))
    assert (result.status, "left running is ended" in result.log) == (0, True), result.log


@pytest.mark.parametrize(
    ("at", "trouble", "calls", "message"),
    [
        ("init", "fails", 1, "failed in its start (ConnectionError: the server is down)"),
        ("begin_run", "exits", 2, "failed in its start (SystemExit: 3)"),
        ("log", "fails", 6, "failed in log() at step 9"),
        ("close", "fails", 6, "failed in close()"),
        ("init", "stalls", 1, "is left behind"),
        ("log", "stalls", 3, "is left behind"),
        ("close", "stalls", 6, "is left behind"),
    ],
)
def test_a_logger_in_trouble_gets_one_warning_and_harms_nothing(
    paxlite, request, light_copy, light_unbroken, at, trouble, calls, message
):
    if trouble == "stalls":
        request.getfixturevalue("stalls")
    macros = {"a/Notes.at": at, "a/Notes.trouble": trouble, "b/Notes.file": "b"}
    given = flags(light_copy, LOGGERS="[@a/Notes(), @b/Notes()]", **macros)
    status, _, log = paxlite(*given, "--checkpoint_step=8")
    assert (status, log.count("warning: The logger Notes"), message in log) == (0, 1, True), log
    assert runs.history(light_copy) == runs.history(light_unbroken)
    assert (len(notes()), notes("b")[2:-1]) == (calls, as_logged(light_copy)[-3:])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("_MOST_WAITING", 2, "is 2 rows behind"), ("_STALLED_SECONDS", 0, "stuck in its start")],
)
def test_a_stall_is_told_during_the_run(paxlite, stalls, monkeypatch, limit, value, message):
    monkeypatch.setattr(loggers, limit, value)
    status, _, log = paxlite(*flags(MAX_STEPS=4, **{"Notes.at": "init"}))
    assert (status, log.count("warning"), message in log) == (0, 1, True), log


@pytest.mark.slow
def test_one_process_logs_and_a_stuck_logger_holds_no_exit(tmp_path, light_unbroken):
    macros = {"Notes.file": tmp_path / "notes", "Notes.at": "close", "PEER_TIMEOUT_SECONDS": 10}
    results = runs.several(2, flags(tmp_path / "run", MAX_STEPS=3, **macros))
    assert [(r.status, r.log.count("is left behind")) for r in results] == [(0, 1), (0, 0)]
    assert notes(tmp_path / "notes")[2:] == [*as_logged(tmp_path / "run"), ["close"]]
    apart, together = (plain.metrics(f)[2] for f in (tmp_path / "run", light_unbroken))
    assert apart["total_tokens"] == together["total_tokens"]


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"LOGGERS": "@Notes()"}, "must be a list of loggers"),
        ({"LOGGERS": "['wandb']"}, "must be a list of loggers"),
        ({"LOGGERS": "[@NoClose()]"}, "has no method close"),
        ({"LOGGERS": "[@WandbLogger()]", "WandbLogger.mode": "ofline"}, "Did you mean offline?"),
    ],
)
def test_what_is_no_logger_is_refused(paxlite, macros, message):
    status, _, log = paxlite(*flags(**macros))
    assert (status, message in log) == (2, True), log


@pytest.mark.parametrize("found", [None, types.SimpleNamespace(origin=None)])
def test_only_training_needs_the_extra(paxlite, monkeypatch, light_copy, found):
    monkeypatch.setitem(sys.modules, "wandb", found and types.SimpleNamespace(__spec__=found))
    given = flags(light_copy, LOGGERS="[@WandbLogger()]")
    for command in ("train", "config"):
        status, _, log = paxlite(command, *given)
        assert (status, "command line: LOGGERS has a WandbLogger, but" in log) == (2, True), log
    assert paxlite("eval", *given)[0] == 0

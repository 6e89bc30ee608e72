"""`paxlite.train`."""

import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gin
import jax
import pytest

from paxlite import InputError, RunError, train
from paxlite.run import clock, signals
from paxlite.run.profiler import Profiler
from tests import plain, runs, user_code
from tests.cli.test_cli import python

pytestmark = pytest.mark.usefixtures("paxlite")  # For its empty folder and its shared programs.


def light(folder="run", imports=(), **macros):
    """As `runs.light`."""
    macros = runs.MACROS | plain.LIGHT | {"LAYER_SPLIT": [2, 2], "SHARDING_TOLERANCE": 1} | macros
    return train("base.gin", plain.bindings(**macros), folder, [user_code.__name__, *imports])


def test_two_calls_give_the_commands_run_and_return_its_last_metrics(light_unbroken):
    assert light(MAX_STEPS=4).metrics["step"] == 4
    folder, metrics = light(Path("run"))
    assert (folder, runs.history(folder)) == (Path("run").absolute(), runs.history(light_unbroken))
    trained, evaluated = plain.metrics(folder, "step")[-2:]
    assert metrics == trained | evaluated
    assert train([], job_log_dir=folder, imports=user_code.__name__) == (folder, metrics)


def test_the_process_is_left_as_it_was(monkeypatch, capsys):
    def state():
        log = logging.getLogger("paxlite")
        handlers = [signal.getsignal(number) for number in signals.polite()]
        own = gin.config_str(), dict(jax.config.values), sys.path[:], "mine" in sys.modules
        return log.handlers[:], log.level, log.propagate, handlers, own

    monkeypatch.setattr(logging.getLogger("paxlite"), "handlers", [])
    gin.bind_parameter("tests.user_code.Decorated.width", 5)
    Path("mine.py").write_text("import gin\n@gin.configurable\ndef nothing_yet(): ...")
    before, threads = state(), set(threading.enumerate())
    folder, _ = light(None, ["mine.py"], MAX_STEPS=1)
    assert (state(), folder.parent.name, list(folder.glob("lock-*"))) == (before, "runs", [])
    assert capsys.readouterr().err.count("step 1/1") == 1
    with pytest.raises(InputError, match="nothing uses MAX_STEP"):
        light(imports=["mine.py"], MAX_STEP=1)
    assert state() == before
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(60)
            assert not thread.is_alive()


def test_threads_can_call_it_at_the_same_time(light_unbroken):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda name: light(name, MAX_STEPS=4), "ab"))
    assert [runs.history(result.folder) for result in results] == [
        runs.history(light_unbroken)[:5]
    ] * 2


def test_the_time_limit_counts_from_the_call(monkeypatch):
    monkeypatch.setattr("psutil.Process.create_time", lambda self: time.time() - 10**6)
    folder, metrics = light(MAX_STEPS=2, MAX_RUN_SECONDS=10**5)
    (attempt,) = clock.attempts(folder)
    assert (metrics["step"], sum(attempt.seconds.values()) < 10**5) == (2, True)


@pytest.mark.parametrize(
    ("sent", "error", "saved"),
    [
        ([signal.SIGTERM], SystemExit(143), [1]),
        ([signal.SIGINT], KeyboardInterrupt(), [1]),
        ([signal.SIGINT] * 2, KeyboardInterrupt(), []),
    ],
)
def test_a_signal_saves_and_raises(monkeypatch, sent, error, saved):
    def step(*given, original=Profiler.step):
        for number in sent:
            signal.raise_signal(number)
        return original(*given)

    monkeypatch.setattr(Profiler, "step", step)
    with pytest.raises(type(error)) as raised:
        light()
    assert (raised.value.args, runs.steps("run")) == (error.args, saved)


def test_it_raises_where_the_command_fails(monkeypatch):
    with pytest.raises(InputError, match=r"bindings has \{'MAX_STEPS': 1\}"):
        train("tiny.gin", {"MAX_STEPS": 1})
    monkeypatch.setattr("paxlite.run.metrics.Metrics._write_clock", lambda self: os.mkdir("."))
    with pytest.raises(RunError, match="cannot write metrics"):
        light()


def test_importing_paxlite_does_not_wait_for_jax():
    assert " jax" not in python("-X", "importtime", "-c", "import paxlite").stderr


NOTEBOOK = """
import pathlib, sys
sys.modules["torch"] = None
import flax.linen as nn, jax, paxlite

mine = jax.numpy.arange(3)  # JAX starts, with one device.

def loss(name, stages):
    bindings = ["BLOCK = @Block()", "TRAIN_FILES = @RandomTokens()", "MAX_STEPS = 1"]
    bindings += ["MAX_SEQ_LEN = 8", "CHECKPOINT_POLICY = 'save_nothing'", f"CACHE_DIR = '{name}'"]
    bindings += [f"NUM_STAGES = {stages}", "CHECKPOINT_EVERY_N_STEPS = 0"]
    result = paxlite.train([], bindings, imports=["__main__"])
    assert any(pathlib.Path(name, "programs").iterdir())
    return result.metrics["loss"]

class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(128)(x)

first = loss("a", 1)

class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x - nn.Dense(128)(x)

assert abs(loss("b", 2) - first) > 1e-3
assert (mine + jax.numpy.ones(3)).sum() == 6
"""


@pytest.mark.slow
def test_a_notebook_can_redefine_its_block_and_ask_for_more_devices_and_another_cache():
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    result = python("-c", NOTEBOOK, env=environment)
    assert (result.returncode, "2 CPU devices" in result.stderr) == (0, True), result.stderr

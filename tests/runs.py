"""A small run with dropout on real text, and real processes to run it in."""

import contextlib
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from paxlite.hardware import transfers
from tests import launcher, plain

TESTS = Path(__file__).parent
TEXT = TESTS / "checkpoints" / "text.txt"

# Places where tests/faults.py can act.
COMPILING = "paxlite.stages.programs:LayerPrograms._backward"
STEP = "paxlite.run.profiler:Profiler.step"
ACTION = "paxlite.stages.executor:Step.run"
EVALUATING = "paxlite.stages.executor:Executor.evaluate"
SAVING = "paxlite.checkpoints.arrays:write"


MACROS = {"TRAIN_FILES": TEXT, "EVAL_FILES": TEXT, "EVAL_INTERVAL_STEPS": 4, "EVAL_STEPS": 3}
MACROS |= {"DROPOUT_RATE": 0.1, "NUM_STAGES": 2, "NUM_MICROBATCHES": 2, "MAX_STEPS": 10}
MACROS |= {"CHECKPOINT_EVERY_N_STEPS": 2}


def flags(folder, **macros):
    return ["--gin_file=base.gin", *plain.flags(**MACROS | macros), f"--job_log_dir={folder}"]


def light(folder, **macros):
    """The same with a small block, whose stages are as even as they can be."""
    stages = macros.get("NUM_STAGES", 2)
    even = {"LAYER_SPLIT": [4 // stages] * stages, "SHARDING_TOLERANCE": 1}
    return [*flags(folder, **plain.LIGHT | even | macros), f"--gin_import={TESTS / 'user_code.py'}"]


def history(folder):
    """The metrics that do not depend on the clock."""
    exact = ("step", "loss", "grad_norm", "learning_rate", "tokens", "total_tokens", "eval_loss")
    rows = plain.metrics(Path(folder), "step")
    return [{name: row[name] for name in exact if name in row} for row in rows]


def steps(folder):
    return sorted(int(p.name) for p in Path(folder, "checkpoints").glob("*") if p.name.isdigit())


def truncate(checkpoint):
    """Cuts every data file short, since what each one holds differs from save to save."""
    for file in checkpoint.glob("*/d/*"):
        file.write_bytes(file.read_bytes()[:1000])


class Result(NamedTuple):
    status: int
    out: str
    log: str


def without_network():
    """The start of a command that can reach no other host, as a cloud's libraries must not."""
    isolated = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("This runs only in a network namespace, and none can be made.")
    return isolated


def coordinator_flag():
    return f"--coordinator_address=127.0.0.1:{transfers.reserve_port('127.0.0.1')}"


def started(arguments, fault="", cwd=None):
    given = [*map(str, arguments), *[f"--gin_import={TESTS / 'faults.py'}"] * bool(fault)]
    return contextlib.closing(launcher.Process(given, fault, cwd))


def finish(process):
    process.wait(600)
    return Result(process.status, *process.output())


def alone(arguments, fault=""):
    with started(arguments, fault) as process:
        return finish(process)


@contextlib.contextmanager
def cluster(count, arguments, faults=None, folders=None, extra=None):
    """`count` processes. The last three give, by rank, a fault, a working folder and more flags."""
    join = [coordinator_flag(), f"--num_processes={count}"]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                started(
                    [*arguments, *join, f"--process_id={rank}", *(extra or {}).get(rank, ())],
                    (faults or {}).get(rank, ""),
                    cwd=(folders or {}).get(rank),
                )
            )
            for rank in range(count)
        ]


def several(count, arguments, **by_rank):
    with cluster(count, arguments, **by_rank) as processes:
        return list(map(finish, processes))


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.status is None, process.output()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)

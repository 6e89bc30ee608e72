"""Measures what the host spends on a step: dispatching its actions, and compiling it.

python benchmarks/host.py [dispatch] [schedules] [compilation]
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from typing import get_args

import jax
import numpy as np

from paxlite import config
from paxlite.data.batch import Batch
from paxlite.hardware.mesh import Shape
from paxlite.stages.executor import Executor, Step
from paxlite.stages.pipelining import ScheduleName
from paxlite.stages.train_step import TrainStep, weights_of


def dispatch() -> None:
    """The dispatching thread's own CPU time, on a model so small that it is never kept waiting."""
    jax.config.update("jax_num_cpu_devices", 32)
    print("| stages | microbatches | ms an action |\n|---|---|---|")
    for stages, microbatches in [(2, 8), (4, 32), (16, 128), (32, 512)]:
        macros = {"NUM_STAGES": stages, "NUM_LAYERS": stages, "LAYER_SPLIT": [1] * stages}
        macros |= {"NUM_MICROBATCHES": microbatches, "MODEL_DIMS": 16, "HIDDEN_DIMS": 16}
        bindings = [f"{name} = {value}" for name, value in macros.items()]
        experiment = config.load([], [*bindings, "MAX_SEQ_LEN = 8"]).experiment
        grid = np.array(jax.devices()[:stages]).reshape(Shape(stage=stages))
        executor = Executor(experiment.trainee, experiment.pipelining, grid)
        step = TrainStep(executor, experiment.optimizer, seed=0)
        step.compile(microbatches, with_init=True)
        weights, inputs = weights_of(step.init()), executor.place(Batch.blank(microbatches, 8))
        seconds = []
        for _ in range(5):
            running, started = Step(executor, weights, inputs), time.thread_time()
            for action in executor.order:
                running.run(action)
            seconds.append((time.thread_time() - started) / len(executor.order))
        print(f"| {stages} | {microbatches} | {1000 * np.median(seconds):.2f} |", flush=True)


def schedules() -> None:
    """Building and checking a schedule, as each process does when it starts."""
    print("| schedule, for 32 stages and 512 microbatches | seconds |\n|---|---|")
    sizes = ["NUM_STAGES = 32", "NUM_LAYERS = 128", "NUM_MICROBATCHES = 512", "BATCH_SIZE = 512"]
    grid = np.full(Shape(stage=32), jax.sharding.AbstractDevice("cpu", 1, "cpu"))
    for name in get_args(ScheduleName):
        started = time.perf_counter()
        loaded = config.load([], [*sizes, f"PIPELINE_SCHEDULE = '{name}'"])
        loaded.check()
        Executor(loaded.experiment.trainee, loaded.experiment.pipelining, grid)
        print(f"| `'{name}'` | {time.perf_counter() - started:.1f} |", flush=True)


def compilation() -> None:
    """gin/bench.gin on two stages, scanned, with an empty cache and then with a full one."""
    print("| blocks | layers | first start, seconds | second start |\n|---|---|---|---|")
    pattern = {"BLOCK": "[@a/DecoderBlock(), @a/DecoderBlock(), @DecoderBlock()]"}
    blocks = {"alike": {}, "a pattern of 3": pattern | {"a/Attention.window": 64}}
    for name, layers in itertools.product(blocks, (12, 96)):
        with tempfile.TemporaryDirectory() as folder:
            macros = {"NUM_LAYERS": layers, "USE_REPEATED_LAYER": True, "MAX_STEPS": 1}
            macros |= {"PIPELINE_SCHEDULE": "1f1b", "BATCH_SIZE": 8, "CACHE_DIR": folder}
            macros |= blocks[name] | {"LAYER_SPLIT": [layers // 2 + 1, layers // 2 - 1]}
            command = [sys.executable, "-m", "paxlite", "--gin_file=bench.gin"]
            command += [f"--gin.{macro}={value}" for macro, value in macros.items()]
            logs = [
                subprocess.run(command, cwd=folder, capture_output=True, text=True) for _ in "12"
            ]
        first, second = (re.findall(r"Compiled in (\S+)", log.stderr)[0] for log in logs)
        print(f"| {name} | {layers} | {first} | {second} |", flush=True)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    for name in sys.argv[1:] or ["dispatch", "schedules", "compilation"]:
        {"dispatch": dispatch, "schedules": schedules, "compilation": compilation}[name]()

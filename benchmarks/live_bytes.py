"""Sets the bytes that are alive on each device through a real step beside those of the plan.

    python benchmarks/live_bytes.py [SCHEDULE ...]

It runs `paxlite` with this file as `--gin_import`, which counts `jax.live_arrays` as each program
ends, while its arguments are still there. A program's own scratch cannot be seen from outside, so
the plan is made without it.
"""

import collections
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from paxlite import CheckpointPolicy, config
from paxlite.planner.request import Request
from paxlite.stages.runtime import Program, Runtime

SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero_bubble", "zbv", "v_half", "spmd"]
MACROS = {"NUM_LAYERS": 32, "NUM_STAGES": 4, "NUM_MICROBATCHES": 8, "MAX_STEPS": 1}
MACROS |= {"TRAIN_FILES": "@RandomTokens()", "EVAL_FILES": None, "CHECKPOINT_EVERY_N_STEPS": 0}


def watch(file: Path) -> None:
    call, peaks = Runtime.call, collections.Counter()

    def counting(runtime: Runtime, program: Program, *args: object) -> object:
        results = jax.block_until_ready(call(runtime, program, *args))
        on_devices = (x for x in jax.live_arrays() if x.sharding.memory_kind == "device")
        shards = (shard for x in on_devices for shard in x.addressable_shards)
        live = collections.Counter()
        buffers = {(s.device.id, s.data.unsafe_buffer_pointer()): s.data.nbytes for s in shards}
        for (device, _), size in buffers.items():
            live[device] += size
        if live - peaks:
            peaks.update(live - peaks)
            file.write_text(json.dumps([peaks[device] for device in sorted(peaks)]))
        return results

    Runtime.call = counting


def planned(bindings: list[str]) -> list[float]:
    plan = Request(config.load(["tiny.gin"], bindings).experiment).plan()
    chunks = [[piece._replace(scratch=(0, 0, 0)) for piece in chunk] for chunk in plan.chunks]
    return [memory.peak for memory in dataclasses.replace(plan, chunks=chunks).memory]


def measured(bindings: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "peaks.json")
        command = [Path(sys.executable).with_name("paxlite"), "--gin_file=tiny.gin"]
        command += [f"--gin_import={__file__}", f"--job_log_dir={folder}/run"]
        command += [f"--gin.{binding}" for binding in bindings]
        env = os.environ | {"LIVE_BYTES": str(file)}
        subprocess.run(command, check=True, capture_output=True, env=env)
        return json.loads(file.read_text())


def main() -> None:
    print("| schedule | policy | live MiB | the plan's |\n|---|---|---|---|")
    names = [policy.name for policy in CheckpointPolicy]
    mixed = [(names * 2)[start:16:4][::-1] for start in range(4)]
    alike = [[name] * 4 for name in ("SAVE_EVERYTHING", "SAVE_NOTHING", "OFFLOAD_DOTS")]
    for schedule in sys.argv[1:] or SCHEDULES:
        for policies in alike if schedule == "spmd" else mixed:
            macros = MACROS | {"PIPELINE_SCHEDULE": schedule, "CHECKPOINT_POLICY": policies}
            bindings = [f"{name}={value}" for name, value in macros.items()]
            stages = zip(policies, measured(bindings), planned(bindings), strict=True)
            for policy, live, expected in stages:
                error = expected / live - 1
                print(f"| {schedule} | {policy} | {live / 2**20:.1f} | {error:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
elif "LIVE_BYTES" in os.environ:
    watch(Path(os.environ["LIVE_BYTES"]))

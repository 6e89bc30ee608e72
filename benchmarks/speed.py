"""Times paxlite's schedules, plain JAX and PyTorch's pipelining on gin/bench.gin. Linux only.

    python benchmarks/speed.py [--rounds=3] [--steps=7] [ENTRY ...] [-- PAXLITE_FLAG ...]

An entry is a schedule, `one_stage`, `jax`, or `torch:5,3` with a layer split: two counts for 1F1B,
and four for ZB-V. Flags, such as `--gin_file=bench_moe.gin`, change the model for all of them. Each
process is pinned to a core of its own, with the same allocator setting, and compiles from nothing.
An entry's speed is over that of the last entry in the same round.
"""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import turns

from paxlite import config
from paxlite.cli import flags
from paxlite.hardware import transfers
from paxlite.layers import Experts

ENTRIES = ["zbv", "zero_bubble", "interleaved", "1f1b", "gpipe", "spmd", "one_stage", "jax"]
ENTRIES += ["torch:5,3", "torch:3,2,3,0"]
PEERS = Path(__file__).parent / "peers"


class Figures(NamedTuple):
    step_seconds: float
    first_step_seconds: float  # From the start of the process.
    mebibytes: float  # The processes' peaks, added up.
    private_mebibytes: float  # The same without mapped files, which are mostly libraries' code.
    idle: float  # The share of the cores' time that went unused, once warm.


def commands(
    entry: str, folder: str, steps: int, given: list[str], profiles: bool = False
) -> list[list[str]]:
    """One for each process. With `profiles`, PyTorch profiles its last step."""
    name, _, split = entry.partition(":")
    if name in ("jax", "torch"):
        settings = workload(*given) | {"folder": folder, "steps": steps, "profiles": profiles}
        if name == "jax":
            if settings["experts"]:
                sys.exit("The entry `jax` has no experts. Name the entries to run, without it.")
            return [[str(PEERS / "plain_jax.py"), json.dumps(settings)]]
        settings["split"] = json.loads(f"[{split}]")
        ranks = (json.dumps(settings | {"rank": rank}) for rank in (0, 1))
        return [[str(PEERS / "torch_pipelining.py"), rank] for rank in ranks]

    command = ["-m", "paxlite", "--gin_file=bench.gin", f"--job_log_dir={folder}"]
    command += [f"--gin.MAX_STEPS={steps}", f"--gin.CACHE_DIR={folder}/cache"]
    command += [f"--gin.LAYER_SPLIT=[{split}]" if split else "--gin.LAYER_SPLIT=None", *given]
    if name == "one_stage":
        return [[*command, "--gin.NUM_STAGES=1", "--gin.PIPELINE_SCHEDULE=1f1b"]]
    command += [f"--coordinator_address=127.0.0.1:{transfers.reserve_port('127.0.0.1')}"]
    command += [f"--gin.PIPELINE_SCHEDULE={name}", "--num_processes=2"]
    return [[*command, f"--process_id={rank}"] for rank in (0, 1)]


@functools.cache
def workload(*given: str) -> dict[str, object]:
    """The shapes that the peers need."""
    _, parsed, _ = flags.parse(["--gin_file=bench.gin", *given])
    experiment = config.load(parsed.gin_file, parsed.gin_bindings).experiment
    model = experiment.model
    layer = model.block.feed_forward
    has_experts = isinstance(layer, Experts)
    return {
        "layers": model.num_layers,
        "width": model.model_dims,
        "hidden": layer.expert_width if has_experts else layer.hidden_dims,
        "experts": layer.num_experts if has_experts else None,
        "choices": layer.experts_per_token if has_experts else None,
        "heads": model.block.attention.num_heads,
        "llama": (layer.expert if has_experts else layer).gated,
        "vocab": model.vocab_size,
        "length": model.max_seq_len,
        "rows": experiment.data.batch_size,
        "microbatches": experiment.pipelining.num_microbatches,
    }


def measure(entry: str, steps: int, given: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        each, metrics = commands(entry, folder, steps, given), Path(folder, "metrics.jsonl")
        cores, started = sorted(os.sched_getaffinity(0))[: len(each)], time.monotonic()
        processes = [
            subprocess.Popen(["taskset", "-c", str(core), sys.executable, *command], stderr=log)
            for core, command in zip(cores, each, strict=True)
        ]
        marks = []  # The time and the cores' idle time, as each step is reported.
        private = [0.0] * len(processes)
        while len(marks) < steps - 1:
            time.sleep(0.1)
            private = list(map(max, private, map(private_mebibytes, processes)))
            if any(process.poll() for process in processes):
                for process in processes:
                    process.kill()
                sys.exit(Path(log.name).read_text())
            if metrics.exists() and metrics.read_text().count("\n") > len(marks):
                marks.append((time.monotonic(), idle_seconds(cores)))
        kibibytes = sum(os.wait4(process.pid, 0)[2].ru_maxrss for process in processes)
        _, _, *warm = (json.loads(line)["step_seconds"] for line in metrics.open())
    idle = (marks[-1][1] - marks[1][1]) / (marks[-1][0] - marks[1][0])
    first = marks[0][0] - started
    return Figures(statistics.median(warm), first, kibibytes / 1024, sum(private), idle)


def private_mebibytes(process: subprocess.Popen[bytes]) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    found = re.search(r"RssAnon:\s*(\d+)", status)
    return int(found[1]) / 1024 if found else 0  # One that has just ended has none.


def idle_seconds(cores: list[int]) -> float:
    """The mean of these cores' idle time since the machine started."""
    lines = Path("/proc/stat").read_text().splitlines()
    ticks = {line.split()[0]: line.split()[4:5] for line in lines}
    return statistics.fmean(int(*ticks[f"cpu{c}"]) for c in cores) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options, given = turns.parse(parser, ENTRIES, steps=7)
    results = turns.take(options, lambda entry: measure(entry, options.steps, given))
    *_, last = results.values()
    print("| entry | seconds a step | speed | idle | peak MiB | private | first step, seconds |")
    print("|---" * 7 + "|")
    for entry, rounds in results.items():
        seconds, first, mebibytes, private, idle = zip(*rounds, strict=True)
        speeds = (other.step_seconds / own for own, other in zip(seconds, last, strict=True))
        cells = [f"`{entry}`", turns.spread(seconds), turns.spread(speeds)]
        cells += [f"{statistics.median(idle):.0%}", turns.spread(mebibytes, ",.0f")]
        cells += [f"{statistics.median(private):,.0f}", turns.spread(first, ".0f")]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    main()

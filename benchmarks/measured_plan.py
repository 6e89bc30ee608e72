"""Sets `paxlite plan --machine` beside the real step, on this machine's CPU.

    python benchmarks/measured_plan.py

Each config is planned by its own `doctor`'s speeds, and by those of the first config's. A shared
machine's speed drifts, so the configs take several turns. It prints the median and the range.
"""

import collections
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 3
CONFIGS = {
    "`bench.gin`: 2 stages, 'zbv', unrolled": ["--gin_file=bench.gin"],
    "`tiny.gin`: 2 stages, '1f1b', width 64, offload": [
        "--gin_file=tiny.gin",
        "--gin.MAX_STEPS=60",
    ],
    "Llama, 4 layers of width 512, `[1, 1, 2, 1]`, `SAVE_NOTHING`": [
        *("--gin_file=bench.gin", "--gin_file=llama.gin", "--gin.NUM_LAYERS=4"),
        *("--gin.MODEL_DIMS=512", "--gin.HIDDEN_DIMS=1408", "--gin.NUM_HEADS=8"),
        *("--gin.NUM_STAGES=1", "--gin.ICI_MESH_SHAPE=[1,1,2,1]", "--gin.PIPELINE_SCHEDULE='1f1b'"),
        *("--gin.BATCH_SIZE=8", "--gin.NUM_MICROBATCHES=2", "--gin.USE_REPEATED_LAYER=True"),
        "--gin.CHECKPOINT_POLICY=save_nothing",
    ],
}


def paxlite(*arguments: str) -> str:
    command = [sys.executable, "-m", "paxlite", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def real_seconds(flags: list[str], folder: Path) -> float:
    paxlite(*flags, f"--job_log_dir={folder}")
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return statistics.median([row["step_seconds"] for row in rows if "step_seconds" in row][2:])


def planned_seconds(flags: list[str], machine: Path) -> float:
    plan = json.loads(paxlite("plan", *flags, "--json", f"--machine={machine}"))
    return plan["estimated_step_seconds"]


def spread(values: tuple[float, ...], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main(folder: Path) -> None:
    results = collections.defaultdict(list)
    for turn in range(ROUNDS):
        for number, (name, flags) in enumerate(CONFIGS.items()):
            own, first = folder / f"{number}.json", folder / "0.json"
            paxlite("doctor", *flags, f"--job_log_dir={folder}", f"--output={own}")
            real = real_seconds(flags, folder / f"run-{turn}-{number}")
            errors = [planned_seconds(flags, machine) / real - 1 for machine in (own, first)]
            results[name].append((real, *errors))
            print(name, results[name][-1], file=sys.stderr)
    print("| config | real step, seconds | by its own `doctor` | by the first's |")
    print("|---|---|---|---|")
    for name, rounds in results.items():
        figures = map(spread, zip(*rounds, strict=True), (".3g", "+.0%", "+.0%"))
        print(f"| {name} | {' | '.join(figures)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        main(Path(made))

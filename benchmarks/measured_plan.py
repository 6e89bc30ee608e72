"""Sets `paxlite plan --machine` beside the real step, on this machine's CPU.

    python benchmarks/measured_plan.py

Each config is planned by its own `doctor`'s speeds, and by those of the first config's.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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


def main(folder: Path) -> None:
    print(
        "| config | real step, seconds | by its own `doctor` | by the first's |\n|---|---|---|---|"
    )
    for number, (name, flags) in enumerate(CONFIGS.items()):
        paxlite("doctor", *flags, f"--job_log_dir={folder}", f"--output={folder}/{number}.json")
        real, errors = real_seconds(flags, folder / f"run{number}"), []
        for source in (number, 0):
            plan = json.loads(
                paxlite("plan", *flags, "--json", f"--machine={folder}/{source}.json")
            )
            errors.append(f"{plan['estimated_step_seconds'] / real - 1:+.0%}")
        print(f"| {name} | {real:.3g} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        main(Path(made))

"""Times LoRA, a full fine-tune and `peft` on the same conversations. Linux only.

    python benchmarks/fine_tuning.py FILE [--rounds=3] [--steps=6] [ENTRY ...] [-- PAXLITE_FLAG ...]

An entry is `lora:STAGES`, `full:STAGES` or `peft:MICROBATCHES`. The settings are those that
`paxlite import` prints. One stage has two cores, as `peft` does, and two stages are a process on a
core each.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import turns

from paxlite import config
from paxlite.data.dataset import Dataset
from paxlite.hardware import transfers
from paxlite.huggingface.reading import Published

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
ENTRIES = ["lora:1", "lora:2", "full:1", "full:2", "peft:1", "peft:4"]
PEER = Path(__file__).parent / "peers" / "peft_lora.py"


class Figures(NamedTuple):
    step_seconds: float
    mebibytes: float  # The processes' peaks, added up.
    checkpoint_megabytes: float
    first_loss: float


def prepare(shared: Path, file: str, steps: int) -> None:
    """Writes the config, and its batches for `peft`."""
    more = f"\nTRAIN_FILES = {os.path.abspath(file)!r}\nMAX_STEPS = {steps}\n"
    (shared / "model.gin").write_text(Published(MODEL).as_gin() + more)
    experiment = config.load([str(shared / "model.gin")]).experiment
    data, model = experiment.data, experiment.model
    rows = Dataset(data, model.max_seq_len, model.vocab_size).training(experiment.training.seed)
    batches = [rows.batch(step * data.batch_size, data.batch_size) for step in range(steps)]
    np.savez(
        shared / "batches.npz",
        tokens=[batch.tokens for batch in batches],
        positions=[batch.positions for batch in batches],
        labels=[np.where(batch.counted, batch.targets, -100) for batch in batches],
    )


def commands(entry: str, shared: Path, folder: str, given: list[str]) -> list[list[str]]:
    """One for each process."""
    name, count = entry.split(":")
    if name == "peft":
        settings = {"model": MODEL, "folder": folder, "batches": str(shared / "batches.npz")}
        return [[str(PEER), json.dumps(settings | {"rank": RANK, "microbatches": int(count)})]]
    command = ["-m", "paxlite", f"--gin_file={shared / 'model.gin'}", f"--job_log_dir={folder}"]
    command += [f"--gin.NUM_STAGES={count}", *given]
    if name == "lora":
        command.append(f"--gin.LORA_RANK={RANK}")
    if count == "1":
        return [command]
    command += [f"--coordinator_address=127.0.0.1:{transfers.reserve_port('127.0.0.1')}"]
    return [[*command, "--num_processes=2", f"--process_id={rank}"] for rank in (0, 1)]


def measure(entry: str, shared: Path, given: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        each = commands(entry, shared, folder, given)
        cores = list(map(str, sorted(os.sched_getaffinity(0))[:2]))
        processes = [
            subprocess.Popen(["taskset", "-c", own, sys.executable, *command], stderr=log)
            for own, command in zip(cores if each[1:] else [",".join(cores)], each, strict=True)
        ]
        ends = [os.wait4(process.pid, 0) for process in processes]
        if any(status for _, status, _ in ends):
            sys.exit(Path(log.name).read_text())
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        saved = (file for file in Path(folder, "checkpoints").rglob("*") if file.is_file())
        return Figures(
            statistics.median(row["step_seconds"] for row in rows[2:]),
            sum(usage.ru_maxrss for _, _, usage in ends) / 1024,
            sum(file.stat().st_size for file in saved) / 1e6,
            rows[0]["loss"],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    options, given = turns.parse(parser, ENTRIES, steps=6)
    with tempfile.TemporaryDirectory() as shared:
        prepare(Path(shared), options.file, options.steps)
        results = turns.take(options, lambda entry: measure(entry, Path(shared), given))
    print("| entry | seconds a step | range | peak MiB | checkpoint, MB | first loss |")
    print("|---|---|---|---|---|---|")
    for entry, runs in results.items():
        seconds, mebibytes, megabytes, loss = map(statistics.median, zip(*runs, strict=True))
        times = [run.step_seconds for run in runs]
        print(
            f"| `{entry}` | {seconds:.2f} | {min(times):.2f} to {max(times):.2f} "
            f"| {mebibytes:,.0f} | {megabytes:,.0f} | {loss:.5f} |"
        )


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    main()

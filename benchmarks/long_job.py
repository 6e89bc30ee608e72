"""Runs the job of docs/pre-training.md in two processes, kills it at random, and checks the result.

    python benchmarks/long_job.py FOLDER [--kills=20] [--seed=0]

FOLDER must be new. It needs Debian's python3.11-doc, and the `peers` extra.
"""

import argparse
import collections
import json
import random
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import sentencepiece
import torch
import transformers

PAGE = Path(__file__).parents[1] / "docs/pre-training.md"
DOCS = Path("/usr/share/doc/python3.11/html/_sources")
PAXLITE = str(Path(sys.executable).with_name("paxlite"))
PATIENCE = 30  # The seconds in which a process should see that its peer is dead.


class Phase(NamedTuple):
    gin_file: str
    run: str
    steps: range


PHASES = [
    Phase("docs.gin", "runs/docs", range(600)),
    Phase("mixed.gin", "runs/docs", range(600, 1200)),
    Phase("decay.gin", "runs/docs", range(1200, 1500)),
    Phase("long.gin", "runs/docs", range(1500, 1650)),
    Phase("chat.gin", "runs/chat", range(150)),
]


class Kill(NamedTuple):
    """A process is killed `delay` seconds after a step has ended, or after the launch."""

    step: int | None
    delay: float
    victim: int


def prepare(folder: Path) -> None:
    """The page's gin files, a vocabulary, and conversations about the library's functions."""
    folder.mkdir(parents=True)
    for text, name in re.findall(r"```python\n(# (\w+\.gin)\n.*?)```", PAGE.read_text(), re.DOTALL):
        (folder / name).write_text(text)
    library = "".join(page.read_text() for page in sorted(DOCS.glob("library/*.txt")))
    (folder / "sample.txt").write_text(library)
    sentencepiece.SentencePieceTrainer.train(
        input=folder / "sample.txt",
        model_prefix=folder / "pieces",
        vocab_size=4096,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    described = re.findall(r"\.\. (?:function|method):: (\S+\(.*\))\n\n((?: +\w.*\n)+)", library)
    rows = [
        [
            {"role": "user", "content": f"What does {signature} do?"},
            {"role": "assistant", "content": " ".join(paragraph.split())},
        ]
        for signature, paragraph in described
        if len(signature + paragraph) < 300
    ]
    random.Random(0).shuffle(rows)
    write_rows(folder / "valid.jsonl", [{"messages": turns} for turns in rows[:100]])
    write_rows(folder / "train.jsonl", [{"messages": turns} for turns in rows[100:]])


def write_rows(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def draw_kills(phase: Phase, count: int, rng: random.Random) -> list[Kill]:
    """A quarter come while it starts, a quarter as it saves, and the rest at any step."""
    kills = []
    for step in sorted(rng.sample(phase.steps[10:-10], count)):
        victim, kind = rng.randrange(2), rng.randrange(4)
        if kind == 0:
            kills.append(Kill(None, rng.uniform(5, 20), victim))
        elif kind == 1:
            kills.append(Kill(max(step // 50 * 50, phase.steps[50]), rng.uniform(0, 0.5), victim))
        else:
            kills.append(Kill(step, rng.uniform(0, 1), victim))
    return kills


def launch(folder: Path, phase: Phase) -> list[subprocess.Popen]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PAXLITE, f"--gin_file={phase.gin_file}", f"--job_log_dir={phase.run}"]
    command += [f"--coordinator_address=127.0.0.1:{port}", "--num_processes=2"]
    processes = []
    for index in range(2):
        with (folder / f"process_{index}.log").open("a") as log:
            own = [*command, f"--process_id={index}"]
            processes.append(subprocess.Popen(own, cwd=folder, stdout=log, stderr=log))
    return processes


def run_and_kill(folder: Path, phase: Phase, kill: Kill) -> None:
    metrics, launched = folder / phase.run / "metrics.jsonl", time.time()
    processes = launch(folder, phase)
    while kill.step is not None and last_step(metrics, launched) < kill.step:
        if any(process.poll() is not None for process in processes):
            sys.exit(f"{phase.gin_file} ended before {kill}. See the logs in {folder}.")
        time.sleep(0.1)
    time.sleep(kill.delay)
    victim, other = processes[kill.victim], processes[1 - kill.victim]
    victim.kill()
    victim.wait()
    killed = time.monotonic()
    try:
        other.wait(PATIENCE)
    finally:
        other.kill()
    outcome = f"left with status {other.returncode} in {time.monotonic() - killed:.0f} s"
    when = f"after step {step}" if (step := last_step(metrics, launched)) else "as it started"
    print(f"{phase.gin_file}: killed process {kill.victim} {when}. The other {outcome}.")


def last_step(metrics: Path, launched: float) -> int:
    """0 until this attempt has written the file."""
    is_current = metrics.exists() and metrics.stat().st_mtime > launched
    lines = metrics.read_text().split("\n")[:-1] if is_current else []
    return json.loads(lines[-1])["step"] if lines else 0


def check_nothing_is_lost(run: Path, last: int) -> None:
    """Each step is there once, and one that ran again had the same loss and gradient."""
    rows = [row for row in read_rows(run / "metrics.jsonl") if "loss" in row]
    assert [row["step"] for row in rows] == list(range(1, last + 1))
    aside = [row for file in run.glob("set_aside/*.jsonl") for row in read_rows(file)]
    redone = [row for row in aside if "loss" in row]
    for row in redone:
        for field in ("loss", "grad_norm", "total_tokens"):
            assert row[field] == rows[row["step"] - 1][field], (row, rows[row["step"] - 1])
    print(f"{run.name}: each of {last} steps is there once; {len(redone)} ran again, to the bit.")


def paxlite(folder: Path, *arguments: str) -> str:
    with (folder / "commands.log").open("a") as log:
        return subprocess.check_output([PAXLITE, *arguments], cwd=folder, stderr=log, text=True)


def check_export(folder: Path, run: str, rows: list[dict]) -> None:
    """`transformers` gives the exported model the loss that `paxlite eval` gives the run."""
    name = Path(run).name
    write_rows(folder / f"{name}-held-out.jsonl", rows)
    flags = [f"--gin.EVAL_FILES={name}-held-out.jsonl", "--gin.EVAL_STEPS=None"]
    flags.append("--gin.PACKED_INPUT=False")  # Each is a row, as it is for `transformers`.
    ours = json.loads(paxlite(folder, "eval", f"--job_log_dir={run}", *flags))
    paxlite(folder, "export", f"--job_log_dir={run}", f"--output_dir={name}-model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / f"{name}-model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / f"{name}-model")
    total, tokens = 0.0, 0
    for row in rows:
        ids, first = encode(tokenizer, row)
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, first - 1 : -1]
        targets = torch.tensor(ids[first:])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        tokens += len(targets)
    print(f"{name}: paxlite gives {ours['loss']:.6f} on {ours['tokens']} tokens,", end=" ")
    print(f"and {type(model).__name__} {total / tokens:.6f} on {tokens}.")
    assert tokens == ours["tokens"]
    assert abs(total / tokens - ours["loss"]) < 1e-4


def encode(tokenizer: transformers.PreTrainedTokenizerBase, row: dict) -> tuple[list[int], int]:
    """A row's tokens as far as the last that counts, and the place of the first."""
    if "text" in row:
        return [*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id], 1
    turns = row["messages"]
    prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True).input_ids
    ids = tokenizer.apply_chat_template(turns).input_ids
    end = ids.index(tokenizer.eos_token_id, len(prompt))
    return ids[: end + 1], len(prompt)


def look_at_the_results(folder: Path) -> None:
    pages = [{"text": page.read_text()[:2000]} for page in sorted(DOCS.glob("tutorial/*.txt"))]
    check_export(folder, "runs/docs", pages)
    check_export(folder, "runs/chat", read_rows(folder / "valid.jsonl"))
    print(paxlite(folder, "report", "runs/docs", "runs/chat", "--output=report.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder, rng = options.folder, random.Random(options.seed)
    prepare(folder)
    counts = collections.Counter(index % len(PHASES) for index in range(options.kills))
    for index, phase in enumerate(PHASES):
        for kill in draw_kills(phase, counts[index], rng):
            run_and_kill(folder, phase, kill)
        statuses = [process.wait() for process in launch(folder, phase)]
        if any(statuses):
            sys.exit(f"{phase.gin_file} failed. See the logs in {folder}.")
        check_nothing_is_lost(folder / phase.run, phase.steps.stop)
    look_at_the_results(folder)


if __name__ == "__main__":
    main()

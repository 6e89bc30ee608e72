"""A `gs://` run folder, against an emulator."""

import json
import subprocess
import sys

import pytest

from tests import runs


@pytest.mark.slow
def test_everything_in_a_run_folder_works_in_a_bucket(light_unbroken):
    key = "bucket/run[1]?#*"  # As a pattern, it would match its neighbour.
    run, neighbour = f"gs://{key}", "bucket/run1a#/checkpoints/2/kept.csv"
    own = f"--gin_import={runs.TESTS / 'user_code.py'}"
    steps = [
        runs.light(run, MAX_STEPS=4),
        # Step 4 is damaged, and a save of step 6 never finished.
        {f"{key}/checkpoints/4/paxlite.json": "{}", f"{key}/checkpoints/6/d/a": "a", neighbour: ""},
        [f"--job_log_dir={run}", "--gin.MAX_STEPS=10", own],
        ["eval", f"--gin_file={run}/config.gin", f"--gin.INIT_FROM={run!r}", own],
        ["checkpoint_bench", "--rounds=1", f"--job_log_dir={run}", "--metrics_path=gs://bucket"],
    ]
    command = [
        *runs.without_network(),
        sys.executable,
        "-m",
        "tests.storage.bucket_session",
        json.dumps(steps),
    ]
    done = subprocess.run(
        command, cwd=runs.TESTS.parent, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    results, names, texts = json.loads(done.stdout).values()
    assert [status for status, _, _ in results] == [0] * 4, "\n".join(log for *_, log in results)

    expected = runs.history(light_unbroken)
    rows = map(json.loads, texts[f"{key}/metrics.jsonl"].splitlines())
    assert [
        {name: row[name] for name in e} for row, e in zip(rows, expected, strict=True)
    ] == expected
    assert json.loads(results[2][1])["loss"] == expected[-1]["eval_loss"]
    assert {n.split("/")[3] for n in names if f"{key}/checkpoints/" in n} == {"6", "8", "10"}
    assert (f"{key}/checkpoints/6/d/a" in names, neighbour in names) == (False, True)
    for part in ("-damaged-4/_METADATA", "/tensorboard/events", "-rank0.csv"):
        assert any(part in name for name in names)
    assert not any("lock-" in name or "checkpoint_bench" in name for name in names)

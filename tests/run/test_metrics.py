import itertools
import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import plain, runs
from tests.checkpoints.test_version_1 import as_version_1


def totals(folder):
    return {row["step"]: row["total_tokens"] for row in plain.metrics(Path(folder), "total_tokens")}


def test_total_tokens_has_prompts_but_no_padding_and_steps_without_a_row(paxlite):
    Path("a.jsonl").write_text(json.dumps({"prompt": "abc", "completion": "de"}))
    macros = {"TRAIN_FILES": "a.jsonl", "PACKED_INPUT": False, "EVAL_FILES": None}
    given = runs.light("run", **macros, SUMMARY_INTERVAL_STEPS=5)
    assert paxlite(*given, "--gin.MAX_STEPS=3")[0] == 0
    assert paxlite(*given, "--gin.MAX_STEPS=5", "--gin.BATCH_SIZE=4", "--checkpoint_step=2")[0] == 0
    assert plain.metrics(Path("run"))[0]["tokens"] == 8 * 3
    assert totals("run") == {1: 8 * 5, 5: (2 * 8 + 3 * 4) * 5}


@pytest.mark.parametrize("has_metrics", [True, False])
def test_a_checkpoint_with_no_count_goes_by_its_metrics_or_by_full_rows(paxlite, has_metrics):
    Path("a.jsonl").write_text('{"text": "abc"}\n{"text": "de"}\n' * 9)
    given = runs.light("run", TRAIN_FILES="a.jsonl", EVAL_FILES=None)
    assert paxlite(*given, "--gin.MAX_STEPS=2")[0] == 0
    counts = [row["tokens"] for row in plain.metrics(Path("run"))]
    assert list(totals("run").values()) == list(itertools.accumulate(counts))
    assert sum(counts) < 2 * 64
    as_version_1(Path("run/checkpoints/2"))
    if not has_metrics:
        Path("run/metrics.jsonl").unlink()
    assert paxlite(*given, "--gin.MAX_STEPS=3")[0] == 0
    last = plain.metrics(Path("run"))[-1]
    assert last["total_tokens"] - last["tokens"] == (sum(counts) if has_metrics else 2 * 64)


def test_tensorboard_shows_each_step_once_after_a_run_has_gone_back(paxlite, light_copy):
    assert paxlite(*runs.light(light_copy, LEARNING_RATE=0.1), "--checkpoint_step=4")[0] == 0
    shown = EventAccumulator(str(light_copy / "tensorboard")).Reload().Scalars("loss")
    rows = plain.metrics(light_copy)
    assert [point.step for point in shown] == [row["step"] for row in rows]
    assert [point.value for point in shown] == pytest.approx([row["loss"] for row in rows])

"""Rows with a prompt and a completion."""

import json
import logging
import random

import numpy as np
import pytest

from paxlite.data import dataset
from paxlite.data.dataset import Data, Dataset
from paxlite.errors import InputError
from tests import plain, runs


def rows_of(tmp_path, lines, length, packed=True):
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    data = Data(eval_files=str(file), packed=packed, cache_dir=str(tmp_path / "cache"))
    rows = Dataset(data, length, 256).evaluation()
    return rows.batch(0, rows.count)


def text_of(tokens):
    return bytes(tokens.tolist()).replace(b"\xff", b"|").decode()


@pytest.mark.parametrize("packed", [True, False])
def test_examples_stay_whole_and_only_completions_count(tmp_path, packed, caplog, monkeypatch):
    monkeypatch.setattr(dataset.logger, "handlers", [caplog.handler])
    draw = random.Random(0)
    pairs = [("p" * draw.randint(1, 9), "c" * draw.randint(0, 9)) for _ in range(200)]
    with caplog.at_level(logging.WARNING):
        batch = rows_of(tmp_path, [{"prompt": p, "completion": c} for p, c in pairs], 14, packed)
    fitting = [(p, c) for p, c in pairs if len(p + c) <= 14]
    assert f"{200 - len(fitting)} of 200 examples are longer" in caplog.text
    assert text_of(batch.targets[batch.counted]) == "".join(f"{c}|" for _, c in fitting)
    segments = [
        text_of(tokens[ids == number]).rstrip("|")
        for tokens, ids in zip(batch.tokens, batch.segment_ids, strict=True)
        for number in range(1, ids.max() + 1)
    ]
    assert segments == [p + c for p, c in fitting]
    assert (len(batch.tokens) < len(fitting)) == packed


def test_text_beside_examples_counts_in_full_and_may_be_cut(tmp_path):
    lines = [{"prompt": "a", "completion": "b"}, {"text": "0123456789"}, {"text": "xy"}]
    batch = rows_of(tmp_path, lines, 4)
    assert text_of(batch.targets[batch.counted]) == "b|123456789|y|"
    np.testing.assert_array_equal(batch.positions[:, 0], 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"prompt": "a" * 9, "completion": "b"}, "1 of 1 examples are longer .* With 10 all"),
        ({"prompt": "a", "completion": None}, "a.jsonl:1: 'completion' is null"),
        ({"prompt": "a"}, "a 'prompt' and a 'completion'"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path, [line], 4)


def test_the_speed_counts_the_prompts_and_the_loss_does_not(paxlite, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "12345", "completion": "6"}\n')
    assert paxlite(*runs.light("run", TRAIN_FILES="a.jsonl", MAX_STEPS=1))[0] == 0
    (row,) = plain.metrics(tmp_path / "run")
    assert row["tokens"] == 8 * 2
    assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(8 * 6)

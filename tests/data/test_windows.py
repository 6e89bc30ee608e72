"""Rows that start at documents, against a plain loop; and files that change under a run."""

import json
import os
import random
import tracemalloc

import numpy as np
import pytest

from paxlite.data import row_index, stored_arrays
from paxlite.data.dataset import Data, Dataset
from paxlite.errors import StorageError
from paxlite.jobs.trainer import Trainer
from tests import runs


def rows_of(path, length, packed=True):
    data = Data(eval_files=str(path), packed=packed, cache_dir=str(path.parent / "cache"))
    return Dataset(data, length, 256).evaluation()


def plain_rows(documents, length, packed):
    """Each row's targets, with a capital for one that is not counted."""
    groups = []
    for document in documents:
        text = document.get("text") or document["prompt"].upper() + document["completion"]
        if packed and groups and len(groups[-1] + text) <= length:
            groups[-1] += f"{text.capitalize() if 'text' in document else text}|"
        else:
            groups.append(f"{text}|")
    fitting = [group for group in groups if len(group) <= length + 1 or group.islower()]
    return [g[at : at + length] for g in fitting for at in range(1, len(g), length)]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_whole_rows_are_those_of_a_plain_loop(tmp_path, monkeypatch, packed, seed):
    monkeypatch.setattr(row_index, "_STRIDE", 1 + seed)
    monkeypatch.setattr(stored_arrays, "_BLOCK", 3)
    draw, documents = random.Random(seed), []
    word = lambda most: "".join(draw.choices("abcdef", k=draw.randint(1, most)))
    (tmp_path / "d").mkdir()
    for file in range(3):
        some = [{"prompt": word(5), "completion": word(5)} for _ in range(15)]
        some += [{"text": word(draw.choice([2, 20]))} for _ in range(15)]
        documents += draw.sample(some, 30)
        (tmp_path / f"d/{file}.jsonl").write_text("\n".join(map(json.dumps, documents[-30:])))
    rows, found = rows_of(tmp_path / "d", 8, packed), []
    for row in map(rows.row, range(rows.count)):
        letters = [
            "|" if token == 255 else chr(token) for token in row.targets[row.segment_ids > 0]
        ]
        pairs = zip(letters, row.counted, strict=False)
        found.append("".join(letter if counts else letter.upper() for letter, counts in pairs))
    assert found == plain_rows(documents, 8, packed)


def test_memory_does_not_grow_with_the_documents(tmp_path):
    def peak(documents):
        np.save(path := tmp_path / f"{documents}.npy", np.ones((documents, 2), np.uint8))
        rows_of(path, 8)  # This scans the file, a million documents at a time.
        tracemalloc.start()
        rows_of(path, 8, packed=False).row(documents - 1)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(2_000_000) < 1.1 * peak(200_000)


@pytest.mark.parametrize("record", ["shard.json", "rows.json"])
@pytest.mark.parametrize("content", ["{}", "[]", "null", '{"rows"'])
def test_a_torn_record_in_the_cache_is_made_again(tmp_path, record, content):
    (tmp_path / "a.txt").write_text("abc")
    rows_of(tmp_path / "a.txt", 3, packed=False)
    next(tmp_path.rglob(record)).write_text(content)
    assert rows_of(tmp_path / "a.txt", 3, packed=False).row(0).tokens.tolist() == [97, 98, 99]


def replace(path):
    np.save(other := path.with_name("other.npy"), np.load(path)[::-1])
    os.utime(other, (1, 1))
    other.replace(path)


def cut(path):
    os.truncate(path, 130)


@pytest.mark.parametrize("change", [replace, cut, os.unlink])
def test_a_token_file_that_changes_is_named(tmp_path, change):
    np.save(path := tmp_path / "a.npy", np.arange(200))
    rows = rows_of(path, 8)
    rows.row(0)
    change(path)
    with pytest.raises(StorageError, match=r"a\.npy"):
        rows.row(9)


@pytest.mark.parametrize(("macro", "step"), [("TRAIN_FILES", [3, 4]), ("EVAL_FILES", [4])])
def test_the_run_then_saves_and_stops(paxlite, tmp_path, monkeypatch, macro, step):
    def take_step(self, *given, original=Trainer._take_step):
        if self.step == 2:
            cut(tmp_path / "a.npy")
        original(self, *given)

    np.save(tmp_path / "a.npy", np.arange(200))
    monkeypatch.setattr(Trainer, "_take_step", take_step)
    status, _, log = paxlite(*runs.light("run", CHECKPOINT_EVERY_N_STEPS=9, **{macro: "a.npy"}))
    assert (status, log.count("a.npy has changed since the run started")) == (1, 1)
    assert runs.steps("run")[-1] in step

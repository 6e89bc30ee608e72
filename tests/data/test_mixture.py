"""Each source goes on from its own position, whatever becomes of the mixture."""

import json
import logging
import random

import grain
import numpy as np
import pytest

from paxlite.checkpoints import version_1
from paxlite.checkpoints.manifest import Manifest
from paxlite.data import sources
from paxlite.data.dataset import Data, Dataset
from paxlite.data.mixture import Interleaving
from tests import runs

ROWS = {"a": 50, "b": 70, "c": 31, "d": 44}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch, caplog):
    """Each row of 4 tokens starts with a number that no other has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("paxlite"), "propagate", True)
    caplog.set_level(logging.INFO, "paxlite")
    for name in ROWS:
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", first_token(name) + np.arange(4 * ROWS[name] + 1))


def first_token(name):
    return 1000 * list(ROWS).index(name)


def mixture(files, length=4, seed=0):
    return Dataset(Data(files, cache_dir="cache"), length, 9000).training(seed)


def resumed(before, index, files, **settings):
    after = mixture(files, **settings)
    after.resume(before.positions(index), index)
    return after


def firsts(rows, start, count):
    return rows.batch(start, count).tokens[:, 0].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_the_rows_are_those_that_grain_shuffles_and_mixes(seed):
    draw = random.Random(seed)
    weights = {name: draw.choice([1, 0.07, 3, 0.3]) for name in draw.sample(list(ROWS), 3)}
    endless = [
        grain.MapDataset.range(first_token(name), first_token(name) + 4 * ROWS[name], 4)
        .shuffle(seed + order)
        .repeat()
        for order, name in enumerate(weights)
    ]
    mixed = grain.MapDataset.mix(endless, list(weights.values()))
    for start in (0, 10**12):
        expected = [mixed[index] for index in range(start, start + 40)]
        assert firsts(mixture(weights, seed=seed), start, 40) == expected


def test_with_nothing_changed_a_resume_changes_no_row(caplog):
    before = mixture({"a": 1, "b": 2.5})
    assert firsts(resumed(before, 37, {"a": 1, "b": 2.5}), 37, 99) == firsts(before, 37, 99)
    assert "source" not in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_through_any_changes_each_epoch_has_every_row_once(seed, caplog):
    draw, seen, rows = random.Random(seed), [], None
    for _ in range(8):
        names = draw.sample(list(ROWS), draw.randint(1, 3))
        weights = {draw.choice([n, f"./{n}/", f"{n}/*.npy"]): draw.choice([1, 4]) for n in names}
        rows = resumed(rows, len(seen), weights) if rows else mixture(weights)
        seen += firsts(rows, len(seen), draw.randint(1, 90))
    for name, count in ROWS.items():
        own = [
            (token - first_token(name)) // 4 for token in seen if token // 1000 == "abcd".find(name)
        ]
        for start in range(0, len(own), count):
            epoch = own[start : start + count]
            assert len(set(epoch)) == len(epoch)
    assert "may come again" not in caplog.text


def test_another_length_carries_the_tokens_over_with_one_warning(caplog):
    before = mixture({"a": 1, "b": 1})
    after = resumed(before, 40, {"a": 1, "b": 1}, length=8)
    assert [position.tokens for position in before.positions(40)] == [80, 80]
    assert [(p.rows, p.tokens) for p in after.positions(40)] == [(10, 80), (10, 80)]
    assert caplog.text.count("may come again") == 1
    assert "a goes on after 80 tokens, 40% of the way through epoch 1" in caplog.text


@pytest.mark.parametrize("files", ["a", ("b", "a")])
def test_a_source_with_more_files_goes_on_after_as_many_tokens(files, caplog):
    before = mixture("a")
    np.save("a/1.npy", np.arange(400))
    position = resumed(before, 30, files).positions(30)[0]
    assert (position.rows, position.tokens) == (30, 120)
    assert "may come again" in caplog.text


def test_sources_that_are_joined_or_split_share_their_tokens_out():
    joined = resumed(mixture({"a": 1, "b": 3}), 40, ("a", "b"))
    assert joined.positions(40)[0].rows == 40
    split = resumed(mixture(("a", "b")), 40, {"b": 1, "a": 1})
    assert [position.rows for position in split.positions(40)[:2]] == [23, 17]


def test_a_source_keeps_its_position_while_a_part_of_it_is_read():
    whole = mixture(("a", "b"))
    part = resumed(whole, 60, "b")
    assert firsts(resumed(part, 65, ("a", "b")), 65, 30) == firsts(whole, 60, 30)


def test_files_that_are_added_twice_count_the_tokens_once():
    rows = mixture("a")
    for files in (("a", "b"), ("a", "b", "c")):
        rows = resumed(rows, 30, files)
    assert rows.positions(30)[0].tokens == 120


def test_a_small_file_in_common_does_not_make_a_source_an_old_one():
    for name in "ab":
        np.save(f"{name}/about.npy", np.arange(20))
    assert resumed(mixture("a"), 30, "b").positions(30)[0].rows == 0


@pytest.mark.parametrize(
    "files",
    ["{'a': 1, ('b',): %W}", "{@one(): 1, 'b': 3.0}", "%MIX"],
    ids=["macro", "reference", "nested"],
)
def test_version_1_gives_each_position_by_its_own_weights(files):
    before = mixture({"a": 1, "b": 3})
    config = f"W = 3\nMIX = {{'a': 1, 'b': %W}}\npaxlite.Data.train_files = {files}\n"
    config += "paxlite.Data.packed = True\npaxlite.LanguageModel.max_seq_len = 4\n"
    manifest = Manifest(1, config, {}, 40, None, before.fingerprint)
    after = mixture({"b": 1, "a": 5})
    after.resume(version_1.positions(manifest, after), 40)
    assert after.positions(40) == before.positions(40)[::-1]


def test_version_1_with_a_mixture_from_a_function_goes_on_unchanged():
    before, after = mixture({"a": 1, "b": 3}), mixture({"a": 1, "b": 3})
    manifest = Manifest(1, "paxlite.Data.train_files = @mine()", {}, 41, None, before.fingerprint)
    after.resume(version_1.positions(manifest, after), 41)
    assert firsts(after, 41, 50) == firsts(before, 41, 50)


def test_a_tiny_weight_needs_no_search():
    assert Interleaving([1, 1e-9]).counts(10**12) == [999_999_999_001, 999]


@pytest.mark.parametrize("count", [65_536, 65_537, 131_073, 262_145])
def test_a_shuffle_has_every_row_once(count):
    assert len({sources.shuffled(place, count, 3) for place in range(count)}) == count


def test_grain_alone_still_drops_a_row():
    shuffled = grain.MapDataset.range(65_537).shuffle(0)
    assert shuffled[0] == shuffled[65_536]


def test_the_command_stores_and_resumes_each_position(paxlite):
    for steps, files in ((2, {"a": 1, "b": 1}), (3, {"c": 1, "a": 3})):
        given = {"TRAIN_FILES": files, "VOCAB_SIZE": 4000, "MAX_SEQ_LEN": 4, "MAX_STEPS": steps}
        status, _, log = paxlite(*runs.light("run", EVAL_FILES=None, **given))
        assert status == 0, log
    assert "c is a new source" in log
    with open("run/checkpoints/3/paxlite.json") as file:
        stored = json.load(file)
    assert stored["version"] == 2
    found = [(each["name"], each["rows"], each["tokens"]) for each in stored["sources"]]
    assert found == [("c", 2, 8), ("a", 14, 56), ("b", 8, 32)]

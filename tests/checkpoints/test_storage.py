"""No write is trusted until it opens, and nothing is called damage without proof."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import tensorstore as ts
from etils import epath

from paxlite.checkpoints import arrays, damage, index
from paxlite.errors import StorageError
from tests import runs


def without_its_joined_index(checkpoint):
    """As the first release left one in a folder whose path has brackets."""
    (checkpoint / "manifest.ocdbt").unlink()
    shutil.rmtree(checkpoint / "d")


def test_a_checkpoint_that_was_never_joined_opens_unchanged(paxlite, light_unbroken):
    folder = shutil.copytree(light_unbroken, Path("sweep[1]/run"))
    without_its_joined_index(folder / "checkpoints/6")
    before = sorted((folder / "checkpoints/6").rglob("*"))
    given = runs.light(folder, CHECKPOINTS_TO_KEEP=None)
    assert paxlite(*given, "--checkpoint_step=6")[0] == 0
    assert runs.history(folder) == runs.history(light_unbroken)
    assert sorted((folder / "checkpoints/6").rglob("*")) == before


@pytest.mark.slow
def test_so_does_one_from_two_processes(paxlite, tmp_path):
    assert [result.status for result in runs.several(2, runs.light("run", MAX_STEPS=4))] == [0, 0]
    without_its_joined_index(tmp_path / "run/checkpoints/4")
    result = json.loads(paxlite("eval", *runs.light("run"))[1])
    assert result["step"] == 4
    assert result["loss"] == pytest.approx(runs.history("run")[-1]["eval_loss"])


@pytest.mark.parametrize(("key", "fault"), [(".zarray", "cannot read"), ("0.0", "0 of its 1")])
def test_one_that_does_not_open_is_not_committed(paxlite, light_copy, monkeypatch, key, fault):
    def join_and_lose_a_key(folder, join=index.join):
        join(folder)
        whole = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()
        del whole[f"weights.embedding.table/{key}"]

    monkeypatch.setattr(index, "join", join_and_lose_a_key)
    status, _, log = paxlite(*runs.light(light_copy, MAX_STEPS=11, CHECKPOINTS_TO_KEEP=1))
    assert (status, "does not open" in log, fault in log) == (1, True, True), log
    assert len(list((light_copy / "checkpoints").iterdir())) == 5
    assert runs.steps(light_copy) == [2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    "error",
    [
        ValueError("ABORTED: All 32 retry attempts failed: [http_response_code='503']"),
        ValueError("INVALID_ARGUMENT: Bad Request [http_response_code='400']"),
        ValueError("FAILED_PRECONDITION: Device or resource busy [os_error_code='16']"),
        ValueError("UNKNOWN: in /runs/NOT_FOUND/DATA_LOSS"),
        ValueError("Bad Request: the bucket's user must pay"),
        OSError(errno.ESTALE, "Stale file handle"),
        KeyError("of a library"),
    ],
    ids=str,
)
def test_only_proof_counts_as_damage(error):
    reading = damage.reading(epath.Path("somewhere"), "an array")
    with pytest.raises(StorageError, match="Nothing was changed"), reading:
        raise error


@pytest.mark.parametrize("flag", ["--job_log_dir", "--gin.INIT_FROM"])
def test_a_reader_takes_the_newest_again_after_retention(paxlite, light_copy, monkeypatch, flag):
    checkpoints, original = light_copy / "checkpoints", arrays.Reader.fill
    for step in (2, 4, 6):
        shutil.rmtree(checkpoints / str(step))
    (checkpoints / "10").rename(checkpoints / "10.partial")

    def fill(self, pieces):
        if (checkpoints / "8").exists():
            (checkpoints / "10.partial").rename(checkpoints / "10")
            shutil.rmtree(checkpoints / "8")
        original(self, pieces)

    monkeypatch.setattr(arrays.Reader, "fill", fill)
    status, out, log = paxlite("eval", *runs.light("other"), f"{flag}={light_copy}")
    assert (status, "damaged" in log) == (0, False), log
    assert json.loads(out)["loss"] == runs.history(light_copy)[-1]["eval_loss"]

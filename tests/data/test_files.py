"""Which files a setting comes to."""

import json
import logging
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from paxlite.data import files
from paxlite.data.dataset import Data, Dataset
from paxlite.errors import InputError
from tests.data.test_readers import example, read, write


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("paxlite"), "propagate", True)
    caplog.set_level(logging.INFO, "paxlite")


def make(*names, content="x"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def found(pattern, macro="TRAIN_FILES", data_format=None):
    return [str(file.relative_to(Path.cwd())) for file in files.find(pattern, macro, data_format)]


def tokenise(pattern):
    return Dataset(Data(eval_files=pattern, cache_dir=".cache"), 8, 256).evaluation()


SIDE_FILES = ["README.md", "LICENSE", "a.jsonl.bak", "a.jsonl~", "get.py", "_SUCCESS", "SHA256SUMS"]
SIDE_FILES += ["dataset_infos.json", "tokenizer.json", "c_train_indexmap_9ns_8sl_1s_doc_idx.npy"]
SIDE_FILES += ["DATASHEET.md", "LICENSES/CC.txt", "a.jsonl.sha256sum", "a.jsonl.dvc"]
SIDE_FILES += ["cache/0f-GPTDataset-train-shuffle_index.npy"]


@pytest.mark.parametrize("data", ["d/a.jsonl", "d/a.csv.gz", "d/a.npy", "d/license_terms.parquet"])
@pytest.mark.parametrize("pattern", ["d", "d/*"])
def test_side_files_are_left_out_of_rows_and_tokens_and_named(caplog, data, pattern):
    make(data, "d/book.txt", *(f"d/{name}" for name in SIDE_FILES))
    assert found(pattern) == sorted([data, "d/book.txt"])
    assert all(name in caplog.text for name in SIDE_FILES)
    assert "trained on as text: d/book.txt." in caplog.text


def test_a_corpus_of_code_stays_whole_beside_its_one_file_of_rows():
    make("d/a.py", "d/b.py", "d/c.sh", "d/tests/fixture.jsonl", "d/metadata.csv")
    assert found("d") == ["d/a.py", "d/b.py", "d/c.sh", "d/tests/fixture.jsonl"]


def test_portuguese_is_no_pickle():
    make("europarl.pt", content="olá")
    assert tokenise("europarl.pt").row(0).tokens[:2].tolist() == list(b"ol")
    zipfile.ZipFile("tokens.pt", "w").close()
    with pytest.raises(InputError, match="is a pickle"):
        tokenise("tokens.pt")


def test_a_folder_of_text_stays_whole_and_a_file_that_is_named_is_meant():
    make("d/README.md", "d/get.py", "d/part-0", "d/metadata.json")
    assert found("d") == ["d/README.md", "d/get.py", "d/part-0"]
    assert found("d", data_format="jsonl") == ["d/part-0"]
    assert len(found("d", data_format="text")) == 4
    assert found(["d/metadata.json", "d/README.md"]) == ["d/metadata.json", "d/README.md"]


def test_an_index_is_megatrons_unless_it_is_that_of_rows():
    make("d/a.jsonl", "d/a.jsonl.idx", "d/b.bin", "d/b.idx", "d/lost.idx")
    assert found("d") == ["d/a.jsonl", "d/b.bin", "d/lost.bin"]


def test_a_file_counts_once_by_the_name_that_says_most(caplog):
    make("d/b.jsonl", "d/blob")
    for link, target in (("a.jsonl", "b.jsonl"), ("c.jsonl", "blob"), ("round", ".")):
        Path("d", link).symlink_to(target)
    assert found(["d", "d/../d/b.jsonl"]) == ["d/b.jsonl", "d/c.jsonl"]
    assert "second names" in caplog.text


def test_a_folder_that_exists_is_no_pattern():
    make("data [v2]/a.jsonl", "data [v2]/x [1]/b.jsonl", "data v/c.jsonl", "data v/x 1/d.jsonl")
    assert found("data [v2]/*.jsonl") == ["data [v2]/a.jsonl"]
    assert found("data [v2]/**/*.jsonl") == ["data [v2]/a.jsonl", "data [v2]/x [1]/b.jsonl"]
    assert found("*]/x [1]/*") == ["data [v2]/x [1]/b.jsonl"]
    assert found("data [v3]/*.jsonl") == ["data v/c.jsonl"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet", "a.npy", "a.idx"])
def test_a_git_lfs_pointer_is_refused(name):
    make("a.bin")
    make(name, content="version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        tokenise(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.npz", "NumPy archive.*Unzip"),
        ("data-00000-of-00001.arrow", "Arrow.*to_parquet"),
        ("a.tar.gz", "an archive"),
        ("a.npy.gz", "cannot be packed"),
        ("c_indexmap_1s_doc_idx.npy", "an index of samples"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_the_way_out(name, message):
    make(name)
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        tokenise(name)


def test_bare_tokens_are_converted_by_the_line_in_the_message():
    np.arange(1, 10, dtype=np.uint16).tofile("train.bin")
    with pytest.raises(InputError, match="16-bit") as refusal:
        tokenise("train.bin")
    exec(str(refusal.value).partition("convert it: ")[2].partition(", and give")[0], {"np": np})
    assert tokenise("train.npy").row(0).targets.tolist() == list(range(2, 10))


def prepare(folder, file_format="tfrecord", **splits):
    """A data set as TFDS lays it out, with one shard for each split."""
    listed = [{"name": name, "shardLengths": [str(count)]} for name, count in splits.items()]
    info = {"fileFormat": file_format, "splits": listed}
    make(f"{folder}/dataset_info.json", content=json.dumps(info))
    for name in splits:
        write(Path(f"{folder}/my_train-{name}.{file_format}-00000-of-00001"), ["a", "b"])


def test_tfds_gives_its_newest_version_in_its_own_format_and_by_its_own_splits():
    for folder in ("1.9.0", "1.10.0", "incomplete.AB12_1.11.0"):
        prepare(f"t/my_train/dev/{folder}", "array_record", train=2)
        prepare(f"t/my_train/dev/{folder}", train=2, unsupervised=2, validation=2)
    newest = "t/my_train/dev/1.10.0/my_train-{}.tfrecord-00000-of-00001".format
    assert found("t") == [newest("train")]
    assert found("t", "EVAL_FILES") == [newest("validation")]


def test_a_tfds_description_that_disagrees_is_named():
    prepare("t", train=2, validation=3)
    with pytest.raises(InputError, match=r"has 2 records, but the dataset_info\.json .* says 3"):
        tokenise("t")
    next(Path("t").glob("*-train.*")).rename("t/my_train-validation.tfrecord-00001-of-00002")
    with pytest.raises(InputError, match="gives validation 1 shards"):
        tokenise("t/*2")
    Path("t/my_train-validation.tfrecord-00001-of-00002").unlink()
    with pytest.raises(InputError, match="lists a train split, but its shards are missing"):
        found("t")


def test_a_tfds_shard_in_parquet_holds_examples():
    prepare("t", "parquet", train=1)
    (shard,) = Path("t").glob("*-train.*")
    parquet.write_table(pyarrow.table({"data": [example(text="inside")]}), shard)
    assert read(shard) == ["inside"]

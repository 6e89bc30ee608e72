import gzip
import json

import pyarrow
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from backports import zstd
from pyarrow import parquet
from tensorboard.summary.writer.record_writer import RecordWriter

from paxlite.data import files, readers
from paxlite.errors import InputError
from paxlite.storage import text_files

TEXTS = ["naïve\ncafé \u2028 😀", "second"]
FILES = {
    "a.txt": (TEXTS[0] + "\n", [TEXTS[0] + "\n"]),
    "a.jsonl": ("".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS), TEXTS),
}


def read(path, field="text"):
    with path.open("rb") as stream:
        return ["".join(document) for document in readers.documents(path, stream, field)]


def example(**features):
    """A `tf.train.Example`, in protobuf's wire format. Each message here is under 128 bytes."""
    field = lambda number, data: bytes([number << 3 | 2, len(data)]) + data
    feature = lambda text: field(1, field(1, text.encode()))
    entries = (field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in features.items())
    return field(1, b"".join(entries))


def write(path, texts, field="text"):
    """Writes documents in the format that the name gives, with another library's writer."""
    if "parquet" in path.name:
        return parquet.write_table(pyarrow.table({"id": texts, field: texts}), path)
    if "record" in path.name:
        is_tfrecord = "tfrecord" in path.name
        writer = RecordWriter(path.open("wb")) if is_tfrecord else ArrayRecordWriter(str(path))
        for text in texts:
            writer.write(example(url="x", **{field: text}))
        return writer.close()
    lines = "".join(json.dumps({field: text}) + "\r\n" for text in texts).encode("utf-8-sig")
    pack = gzip.compress if path.suffix == ".gz" else zstd.compress
    return path.write_bytes(pack(lines[:9]) + pack(lines[9:]))  # Two members, as `cat` makes.


PACKED = ["a.jsonl.gz", "a.jsonl.zst", "a.parquet", "a.tfrecord-00000-of-00001", "a.array_record"]


@pytest.mark.parametrize("name", PACKED)
def test_every_format_gives_the_same_documents_and_names_a_missing_field(tmp_path, name):
    write(tmp_path / name, TEXTS, field="body")
    assert read(tmp_path / name, "body") == TEXTS
    with pytest.raises(
        InputError, match=f"{name}:.*1: this row has the fields .*'body'.*TEXT_FIELD"
    ):
        read(tmp_path / name)


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("kept", [0.3, 0.99])
def test_a_file_that_is_cut_short_is_named(tmp_path, name, kept):
    write(path := tmp_path / name, [str(n**7) for n in range(300)])
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=f"{name}.*cut short or damaged"):
        read(path)


def test_a_tfrecord_may_be_packed(tmp_path):
    write(path := tmp_path / "a.tfrecord", TEXTS)
    (tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read(tmp_path / "a.tfrecord.gz") == TEXTS


def test_a_flipped_bit_in_a_tfrecord_is_named(tmp_path):
    write(path := tmp_path / "a.tfrecord", TEXTS)
    path.write_bytes(path.read_bytes().replace(b"second", b"secone"))
    with pytest.raises(InputError, match=r"record 2: .*checksum"):
        read(path)


def test_a_bad_byte_far_into_a_packed_text_is_found_on_its_line(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"fine\n" * 200_000 + b"caf\xe9"))
    with pytest.raises(InputError, match=r"a\.txt\.gz:200001: the byte 0xe9 in column 4"):
        read(tmp_path / "a.txt.gz")


def test_a_json_line_has_a_limit_and_a_line_of_text_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 100)
    for name in ("a.txt", "a.jsonl"):
        (tmp_path / name).write_text("x" * 101)
    assert read(tmp_path / "a.txt") == ["x" * 101]
    with pytest.raises(InputError, match="jsonl:1: this line has over 100 characters"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, newline, encoding):
    content, expected = FILES[name]
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert read(tmp_path / name) == expected


def test_blank_lines_and_a_missing_last_newline_change_nothing(tmp_path):
    (tmp_path / "a.jsonl").write_text('\n{"text": "a", "id": 1}\n  \n{"text": ""}\n{"text": "b"}')
    assert read(tmp_path / "a.jsonl") == ["a", "", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a', "not JSON"),
        (b'{"body": "a"}', r"the fields \['body'\], and no 'text'"),
        (b'["a"]', "no object"),
        (b'{"text": null}', "null, not a string"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "0xe9 in column 14 is not UTF-8"),
        (b"\0\1", "binary"),
        pytest.param(b"[" * 100_000, "not JSON", id="nested"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n' + line + b"\n")
    with pytest.raises(InputError, match=f"a.jsonl:2: .*{message}"):
        read(tmp_path / "a.jsonl")


def test_paths_folders_and_globs_give_each_file_once_in_order(tmp_path):
    for name in ("b[1].txt", "a.txt", "sub/c.txt", ".DS_Store", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    names = lambda *given: [f.name for f in files.find([f"{tmp_path}/{g}" for g in given], "X")]
    assert names("") == ["a.txt", "b[1].txt", "c.txt"]
    assert names("b[1].txt", "**/*.txt") == ["b[1].txt", "a.txt", "c.txt"]


def test_the_standard_librarys_held_out_files_are_not_trained_on():
    training, held_out = set(files.python_library()), set(files.python_library(held_out=True))
    assert len(training) > 10 * len(held_out) > 0
    assert not training & held_out


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("train/00.zst train/01.zst val.zst test.zst", "train/00.zst train/01.zst", "val.zst"),
        ("c4-Train.0.gz c4-validation.0.gz", "c4-Train.0.gz", "c4-validation.0.gz"),
        ("a.txt constraints.txt values.txt", "a.txt constraints.txt values.txt", ""),
        ("a.txt valid/b.txt", "a.txt", "valid/b.txt"),
        (
            "training_data/a.txt training_data/val.txt",
            "training_data/a.txt",
            "training_data/val.txt",
        ),
        (
            "p/1/dataset_info.json p/1/features.json p/1/p-train.tfrecord-00000-of-00001 "
            "p/1/p-validation.tfrecord-00000-of-00001 downloads/train.zip",
            "p/1/p-train.tfrecord-00000-of-00001",
            "p/1/p-validation.tfrecord-00000-of-00001",
        ),
    ],
)
def test_a_folder_is_split_by_its_names(tmp_path, names, train, validation):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for split, expected in (("train", train), ("validation", validation)):
        paths = [str(tmp_path / name) for name in expected.split()]
        assert files.folder_split(str(tmp_path), split) == (paths or None)


def test_a_tfds_folder_gives_each_macro_its_split_and_must_be_whole(tmp_path):
    for name in ("dataset_info.json", "p-train.x-0-of-1", "p-validation.x-0-of-1"):
        (tmp_path / name).touch()
    assert files.find(str(tmp_path), "EVAL_FILES") == [tmp_path / "p-validation.x-0-of-1"]
    (tmp_path / "p-test.x-1-of-2").touch()
    with pytest.raises(InputError, match="has 1 of its 2 shards"):
        files.find(str(tmp_path), "TRAIN_FILES")


def test_a_splits_own_folder_decides_and_files_beside_tfds_are_kept(tmp_path):
    names = ["c4/c4-train.x-0-of-1", "train/dev.to.jsonl", "val/trains_train.jsonl"]
    for name in [*names, "c4/dataset_info.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    paths = [tmp_path / name for name in names]
    assert files.folder_split(str(tmp_path), "train") == list(map(str, paths[:2]))
    assert files.find(str(tmp_path), "TRAIN_FILES") == paths


def test_a_numbered_shard_is_still_json_and_an_archive_of_no_bytes_is_cut_short(tmp_path):
    def texts(name, content):
        (path := tmp_path / name).write_bytes(content)
        with path.open("rb") as stream:
            return ["".join(parts) for parts in readers.documents(path, stream, "text")]

    assert texts("a.jsonl-00000-of-00001", b'{"text": "a"}\n{"text": "b"}') == ["a", "b"]
    with pytest.raises(InputError, match="cut short"):
        texts("a.jsonl.gz", b"")

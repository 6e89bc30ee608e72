"""A damaged file is refused by name, or gives what a plain reading of it gives.

`DRAWS=3000 pytest tests/data/test_fuzz.py` draws more.
"""

import contextlib
import csv
import gzip
import io
import json
import os
import random
import struct

import numpy as np
import pytest
from backports import zstd
from pyarrow import parquet

from paxlite.data import token_files
from paxlite.errors import InputError
from tests.data.test_readers import read, write

DRAWS = int(os.environ.get("DRAWS", 150))
TEXTS = [f"café {n**9}" for n in range(12)]


def damaged(path, read, expected):
    """Checks the whole file, then damages it in one way after another, and gives its bytes."""
    assert read() == expected
    whole = path.read_bytes()
    # An ArrayRecord file is mostly padding.
    places = [i for i in range(len(whole)) if any(whole[max(0, i - 8) : i + 8])]
    for seed in range(DRAWS):
        draw = random.Random(seed)
        at, size = draw.choice(places), draw.choice([1, 1, 4, 8, 50])
        before, after = whole[:at], whole[at + size :]
        data = draw.choice(
            [
                before,
                before + after,
                before + draw.randbytes(size) + whole[at:],
                before + draw.choice([bytes(size), b"\xff" * size, draw.randbytes(size)]) + after,
                before + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :],
            ]
        )
        path.write_bytes(data)
        yield data


@contextlib.contextmanager
def or_refused(path):
    try:
        yield
    except InputError as error:
        assert str(path.with_suffix("")) in str(error)


def lines_of(data):
    return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def json_texts(data):
    return [json.loads(line)["text"] for line in lines_of(data).split("\n") if line.strip()]


@pytest.mark.parametrize(
    ("name", "pack", "plainly"),
    [
        ("a.txt", bytes, lambda data: [lines_of(data)]),
        ("a.jsonl", bytes, json_texts),
        ("a.jsonl.gz", gzip.compress, lambda data: json_texts(gzip.decompress(data))),
        ("a.jsonl.zst", zstd.compress, lambda data: json_texts(zstd.decompress(data))),
    ],
)
def test_text(tmp_path, name, pack, plainly):
    text = "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS)
    (path := tmp_path / name).write_bytes(pack(text.encode()))
    for data in damaged(path, lambda: read(path), [text] if name == "a.txt" else TEXTS):
        with or_refused(path):
            assert read(path) == plainly(data)


def table_texts(data):
    """Damage may leave a row blank, or the header's names in capitals."""
    header, *rows = (row for row in csv.reader(io.StringIO(lines_of(data))) if "".join(row).strip())
    return [row[[name.strip().lower() for name in header].index("text")] for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "plainly"),
    [
        ("a.csv", "text,id\n" + "".join(f'"{text}",1\n' for text in TEXTS), table_texts),
        (
            "a.json",
            json.dumps([{"text": text} for text in TEXTS]),
            lambda data: [row["text"] for row in json.loads(data)],
        ),
    ],
    ids=["csv", "json"],
)
def test_tables_and_arrays(tmp_path, name, content, plainly):
    (path := tmp_path / name).write_text(content)
    for data in damaged(path, lambda: read(path), TEXTS):
        with or_refused(path):
            assert read(path) == (plainly(data) if data else [])


def test_parquet(tmp_path):
    write(path := tmp_path / "a.parquet", TEXTS)
    for _ in damaged(path, lambda: read(path), TEXTS):
        with or_refused(path):
            found = read(path)
            assert (
                found == parquet.ParquetFile(path).read(["text"])["text"].cast("string").to_pylist()
            )
            assert len(found) == len(TEXTS)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.array_record"])
def test_records_have_checksums(tmp_path, name):
    write(path := tmp_path / name, TEXTS)
    whole = path.read_bytes()
    for data in damaged(path, lambda: read(path), TEXTS):
        with or_refused(path):
            found = read(path)
            is_cut_between_records = name == "a.tfrecord" and whole.startswith(data)
            assert found == TEXTS[: len(found) if is_cut_between_records else None]


def documents(path):
    file = token_files.describe(path)
    with path.open("rb") as stream:
        data = b"".join(token_files.checked_tokens(path, stream, file, 2**31))
    ends = [int(end) for some in file.ends for end in some]
    return [part.tolist() for part in np.split(np.frombuffer(data, file.dtype), ends)[:-1]]


def test_npy(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(24, dtype="<u2").reshape(4, 6))
    for _ in damaged(path, lambda: documents(path), np.load(path).tolist()):
        with or_refused(path):
            assert documents(path) == [row for row in np.atleast_2d(np.load(path)).tolist() if row]


def test_a_second_array_in_an_npy_file_is_not_passed_over(tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as stream:
        np.save(stream, [1, 2]), np.save(stream, [3, 4])
    with pytest.raises(InputError, match="goes on after its first array"):
        documents(path)


def test_a_megatron_index(tmp_path):
    """Each document is one sequence, as is usual, so the index says all twice."""
    lengths = np.arange(1, 9, dtype="<i4")
    expected = [[n] * n for n in lengths.tolist()]
    np.concatenate(expected).astype("<u2").tofile(path := tmp_path / "a.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 8, 9)
    arrays = lengths, 2 * (np.cumsum(lengths) - lengths).astype("<i8"), np.arange(9, dtype="<i8")
    (tmp_path / "a.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    sequences_end = len(header) + 12 * len(lengths)
    whole = (tmp_path / "a.idx").read_bytes()
    for data in damaged(tmp_path / "a.idx", lambda: documents(path), expected):
        with or_refused(path):
            found = documents(path)
            assert np.concatenate(found).tolist() == np.concatenate(expected).tolist()
            # Other bounds of documents can be a whole index too: they join sequences.
            assert found == expected or data[sequences_end:] != whole[sequences_end:]

"""Tokens made elsewhere."""

import struct

import numpy as np
import pytest

from paxlite.data import token_files
from paxlite.data.dataset import Data, Dataset
from paxlite.errors import InputError

# Each document is a list of sequences.
DOCUMENTS = [[[5, 6], [7]], [], [[8, 9, 300]], [[1], [2], [3]]]


def write_megatron(prefix, documents=DOCUMENTS, dtype="<u2", code=8):
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    body = lengths.tobytes() + offsets.astype("<i8").tobytes() + bounds.astype("<i8").tobytes()
    prefix.with_suffix(".idx").write_bytes(header + body)
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))


def row(path, vocab_size=301):
    data = Data(eval_files=str(path), cache_dir=str(path.parent / ".cache"))
    batch = Dataset(data, 16, vocab_size).evaluation().batch(0, 1)
    count = np.count_nonzero(batch.segment_ids)
    return batch.targets[0, :count].tolist(), batch.segment_ids[0, :count].tolist()


@pytest.mark.parametrize("given", ["c/a", "c/a.bin", "c/a.idx", "c"])
@pytest.mark.parametrize(("dtype", "code", "stride"), [("<u2", 8, 2), ("<i4", 4, 1000)])
def test_megatron_is_read_in_place_by_any_of_its_names(
    tmp_path, monkeypatch, given, dtype, code, stride
):
    monkeypatch.setattr(token_files, "_STRIDE", stride)
    (tmp_path / "c").mkdir()
    write_megatron(tmp_path / "c/a", dtype=dtype, code=code)
    assert row(tmp_path / given) == ([6, 7, 8, 9, 300, 1, 2, 3], [1, 1, 1, 2, 2, 2, 3, 3])
    assert not list(tmp_path.rglob("tokens.bin"))


@pytest.mark.parametrize(("shape", "segments"), [((6,), [1] * 5), ((2, 3), [1, 1, 1, 2, 2])])
@pytest.mark.parametrize("dtype", ["u1", ">i8"])
def test_an_array_is_one_document_or_one_in_each_row(tmp_path, shape, segments, dtype):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(shape).astype(dtype))
    assert row(tmp_path / "a.npy", vocab_size=6) == ([1, 2, 3, 4, 5], segments)


def test_a_token_beyond_the_vocabulary_is_named(tmp_path):
    write_megatron(tmp_path / "a")
    assert row(tmp_path / "a")
    with pytest.raises(InputError, match=r"a\.bin: document 2 has the token 300, at index 5"):
        row(tmp_path / "a", vocab_size=300)
    np.save(tmp_path / "b.npy", [[1, 2], [3, -100]])
    with pytest.raises(InputError, match="document 2 has the token -100"):
        row(tmp_path / "b.npy")


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a.npy"])
@pytest.mark.parametrize("kept", [0, 7, -2])
def test_a_file_that_is_cut_short_is_named(tmp_path, name, kept):
    write_megatron(tmp_path / "a")
    np.save(tmp_path / "a.npy", np.arange(9))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=name):
        row(tmp_path / name)


def test_other_arrays_and_a_missing_index_are_refused(tmp_path):
    for array in (np.ones(4), np.ones((2, 2, 2), int), np.array([{}])):
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(InputError, match=r"a\.npy"):
            row(tmp_path / "a.npy")
    (tmp_path / "b.bin").write_bytes(b"12")
    with pytest.raises(InputError, match=r"b\.idx, which b\.bin needs"):
        row(tmp_path / "b.bin")


@pytest.mark.parametrize("bounds", [[0, 2, 0, 3, 6], [0, -2, 2, 3, 6], [0, 2, 2, 3, 7]])
def test_an_index_with_odd_documents_is_named(tmp_path, bounds):
    write_megatron(tmp_path / "a")
    index = tmp_path / "a.idx"
    index.write_bytes(index.read_bytes()[:-40] + np.array(bounds, "<i8").tobytes())
    with pytest.raises(InputError, match=r"a\.idx has .*document"):
        row(tmp_path / "a")


def test_an_index_with_the_wrong_sign_is_not_blamed_on_the_vocabulary(tmp_path):
    write_megatron(tmp_path / "a", [[[40_000]]], code=3)
    with pytest.raises(InputError, match=r"a\.idx is right to give their type as int16"):
        row(tmp_path / "a", vocab_size=50_000)

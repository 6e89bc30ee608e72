"""Tokens made elsewhere, and read where they lie: `.npy`, and Megatron's `.bin` and `.idx`."""

import logging
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paxlite.data import kinds, not_data
from paxlite.errors import InputError, blamed_on_file
from paxlite.storage.text_files import Stream

logger = logging.getLogger(__name__)

_STRIDE = 1 << 20  # Tokens or documents in memory at a time.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Mark, version, dtype, sequences, document bounds.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenFile(NamedTuple):
    dtype: np.dtype
    offset: int  # Of the first token, in bytes.
    num_tokens: int
    ends: Iterator[np.ndarray]  # Where each document ends, in order, some at a time.


def companions(path: Path) -> list[Path]:
    """The other files that the tokens depend on."""
    return [path.with_suffix(".idx")] if kinds.of(path).format == "megatron" else []


def lacks_index(path: Path, error: OSError) -> InputError:
    return InputError(
        f"cannot read {error.filename}, which {path.name} needs: {error.strerror}. A .bin file is "
        "read as Megatron's, with its index. If this one is bare 16-bit tokens, as nanoGPT writes, "
        f"convert it: np.save({str(path.with_suffix('.npy'))!r}, np.memmap({str(path)!r}, "
        "np.uint16, 'r')), and give the .npy file."
    )


def describe(path: Path) -> TokenFile:
    if not_data.is_sample_index(path):
        raise InputError(f"{path} is an index of samples, not tokens. Give the corpus beside it.")
    return _npy(path) if kinds.of(path).format == "npy" else _megatron(path)


def checked_tokens(path: Path, stream: Stream, file: TokenFile, vocab_size: int) -> Iterator[bytes]:
    """The tokens' bytes, once each is known to lie in the vocabulary."""
    stream.seek(file.offset)
    for start in range(0, file.num_tokens, _STRIDE):
        data = stream.read(min(_STRIDE, file.num_tokens - start) * file.dtype.itemsize)
        tokens = np.frombuffer(data, file.dtype)
        if tokens.min() < 0 or int(tokens.max()) >= vocab_size:
            at = int(np.argmax((tokens < 0) | (tokens.astype(np.int64) >= vocab_size)))
            document = 1 + sum(np.count_nonzero(e <= start + at) for e in describe(path).ends)
            found = (
                f"{path}: document {document} has the token {tokens[at]}, at index {start + at} of "
                "the file"
            )
            if tokens[at] < 0:
                header = (companions(path) or [path])[0]
                raise InputError(
                    f"{found}. No token is negative: see whether {header} is right to give their "
                    f"type as {file.dtype.name}, and whether these are labels."
                )
            raise InputError(
                f"{found}, but VOCAB_SIZE is {vocab_size}. Raise it, or mend the file.",
                "VOCAB_SIZE",
            )
        yield data


def _npy(path: Path) -> TokenFile:
    """One axis is one document. With two, each row is one."""
    with blamed_on_file(path):
        array = np.lib.format.open_memmap(path, mode="r")
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise InputError(
            f"{path} holds {array.dtype}{list(array.shape)}. Save tokens as integers, with one or "
            "two axes, in C order."
        )
    if path.stat().st_size > array.offset + array.nbytes:
        raise InputError(f"{path} goes on after its first array. Save each in a file of its own.")
    rows, length = math.prod(array.shape[:-1]), array.shape[-1]
    starts = range(1, rows + 1, _STRIDE) if length else ()
    ends = (length * np.arange(s, min(s + _STRIDE, rows + 1)) for s in starts)
    return TokenFile(array.dtype, array.offset, array.size, ends)


def _megatron(path: Path) -> TokenFile:
    """The index holds each sequence's length and offset, then each document's first sequence."""
    (index,) = companions(path)

    def damaged(why: str) -> InputError:
        return InputError(f"{index} {why}. Fetch it and {path.name} again, or leave them out.")

    def read(dtype: str, offset: int, start: int, stop: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        return np.fromfile(index, dtype, stop - start, offset=offset + start * size)

    with index.open("rb") as stream:
        header = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
    mark, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
    if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise damaged("is not a version 1 Megatron index of integer tokens")
    lengths_at = _MEGATRON_HEADER.size
    offsets_at, bounds_at = lengths_at + 4 * sequences, lengths_at + 12 * sequences
    # A multimodal index ends with a byte for each sequence.
    if index.stat().st_size - (bounds_at + 8 * bounds) not in (0, sequences):
        raise damaged("is cut short, or is not the size that its header says")

    dtype, size = np.dtype(_MEGATRON_DTYPES[code]), path.stat().st_size

    def sequence_ends(start: int, stop: int) -> np.ndarray:
        offsets = read("<i8", offsets_at, start, stop)
        return offsets // dtype.itemsize + read("<i4", lengths_at, start, stop)

    num_tokens = 0
    for start in range(0, sequences, _STRIDE):
        stop = min(start + _STRIDE, sequences)
        lengths = read("<i4", lengths_at, start, stop)
        starts = num_tokens + np.cumsum(lengths) - lengths
        offsets = read("<i8", offsets_at, start, stop)
        if lengths.min() < 0 or not np.array_equal(offsets, starts * dtype.itemsize):
            raise damaged("has sequences that do not lie end to end")
        num_tokens += int(lengths.sum())
    if num_tokens * dtype.itemsize != size:
        raise damaged(f"lists {num_tokens * dtype.itemsize:,} bytes, but there are {size:,}")

    def ends() -> Iterator[np.ndarray]:
        last_bound = last_end = 0
        for start in range(0, bounds, _STRIDE):
            some = read("<i8", bounds_at, start, min(start + _STRIDE, bounds))
            if np.any(some < np.append(last_bound, some[:-1])):
                raise damaged("has its documents out of order")
            if (last_bound := some[-1]) > sequences:
                raise damaged("has a document past its last sequence")
            if (lasts := some[some > 0] - 1).size:
                found = sequence_ends(lasts[0], lasts[-1] + 1)[lasts - lasts[0]]
                yield found[np.diff(found, prepend=last_end) > 0]
                last_end = found[-1]
        if last_end < num_tokens:  # Some writers leave the last document open.
            if sequences - last_bound > 1:
                logger.warning(
                    "%s puts its last %d sequences in no document. They are read as one.",
                    index,
                    sequences - last_bound,
                )
            yield np.array([num_tokens])

    return TokenFile(dtype, 0, num_tokens, ends())

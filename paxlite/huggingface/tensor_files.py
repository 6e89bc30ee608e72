"""Safetensors files, read and written a tensor at a time.

A file is the length of its header, that header in JSON, and then each tensor's bytes. The
library writes only whole files, has no float8 in NumPy, and parses the header each time that it
opens one, where experts can make it list many thousands of tensors.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from paxlite.storage.json_values import JsonObject

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FLOAT8 = "F8_E4M3"
_READABLE = DTYPES | {FLOAT8: "float8_e4m3fn"}
_METADATA = "__metadata__"
_WORD = 8  # The bytes of the header's length. The header is padded to a multiple of it.


class Stored(NamedTuple):
    """A tensor in a file."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: str

    def mapped(self) -> np.ndarray:
        """Only what is used of it is read, and that leaves memory when the array does."""
        return np.memmap(self.path, jnp.dtype(_READABLE[self.dtype]), "r", self.start, self.shape)


def listed(path: Path) -> dict[str, Stored]:
    """A file's tensors by name, once the library has checked that it is whole."""
    import safetensors

    with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:
        length = int.from_bytes(file.read(_WORD), "little")
        entries = json.loads(file.read(length))
    entries.pop(_METADATA, None)
    return {
        name: Stored(path, _WORD + length + e["data_offsets"][0], tuple(e["shape"]), e["dtype"])
        for name, e in entries.items()
    }


def header(tensors: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> bytes:
    """What comes before tensors of these shapes and dtypes, in this order."""
    codes = {name: code for code, name in DTYPES.items()}
    entries: JsonObject = {_METADATA: {"format": "pt"}}
    end = 0
    for name, (shape, dtype) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": codes[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    return len(text).to_bytes(_WORD, "little") + text

"""Writes weights as a family's safetensors files, with one weight in memory at a time."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np

from paxlite import trees
from paxlite.checkpoints.pieces import Fill, Piece
from paxlite.huggingface import tensor_files
from paxlite.huggingface.family import Tensor
from paxlite.huggingface.reading import INDEX, WEIGHTS
from paxlite.storage.json_values import Json

FILE_BYTES = 2 * 10**9


def write_tensors(
    folder: Path, tensors: Sequence[Tensor], present: Collection[trees.Path], fill: Fill, dtype: str
) -> None:
    """`fill` gives the weights whose paths are `present`. The others are zeros."""
    for earlier in [*folder.glob("model*.safetensors"), folder / INDEX]:
        earlier.unlink(missing_ok=True)  # From a checkpoint that could not be read to its end.

    def dtype_of(tensor: Tensor) -> np.dtype:
        return jnp.dtype("float32" if tensor.is_float32 else dtype)

    def size(tensor: Tensor) -> int:
        return math.prod(tensor.shape) * len(tensor.ours) * dtype_of(tensor).itemsize

    groups: list[list[Tensor]] = []
    for tensor in tensors:
        if not groups or sum(map(size, [*groups[-1], tensor])) > FILE_BYTES:
            groups.append([])
        groups[-1].append(tensor)

    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors" if groups[1:] else WEIGHTS
        group.sort(key=lambda tensor: -dtype_of(tensor).itemsize)  # So that each starts aligned.
        listed = {each: (t.published_shape, dtype_of(t)) for t in group for each in t.names}
        with open(folder / name, "wb") as file:
            file.write(tensor_files.header(listed))
            for tensor in group:
                _append(file, tensor, _joined(tensor, present, fill), dtype_of(tensor))
        files |= dict.fromkeys(listed, name)
    if groups[1:]:
        total = sum(map(size, tensors))
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def _joined(tensor: Tensor, present: Collection[trees.Path], fill: Fill) -> np.ndarray:
    count, whole = len(tensor.ours), (slice(None),) * len(tensor.shape)
    array = np.zeros((*tensor.shape[:-1], tensor.shape[-1] * count), np.float32)
    parts = zip(tensor.ours, np.split(array, count, axis=-1), strict=True)
    pieces = [Piece(path, tensor.shape, whole, data) for path, data in parts]
    if wanted := [piece for piece in pieces if piece.path in present]:
        fill(wanted, 1)
    return array


def _append(file: BinaryIO, tensor: Tensor, joined: np.ndarray, dtype: np.dtype) -> None:
    for array in joined if tensor.is_by_expert else [joined]:
        stored = np.ascontiguousarray(array.mT if tensor.is_transposed else array, dtype)
        file.write(stored.view(np.uint8).data)


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

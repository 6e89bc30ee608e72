"""Writes weights as a family's safetensors files, with one file in memory at a time."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from paxlite.checkpoints.pieces import Fill, Piece
from paxlite.huggingface.family import Tensor
from paxlite.huggingface.reading import INDEX, WEIGHTS

FILE_BYTES = 2 * 10**9


def write_tensors(
    folder: Path, tensors: Sequence[Tensor], present: Collection[Any], fill: Fill, dtype: str
) -> None:
    """`fill` gives the weights whose paths are `present`. The others are zeros."""
    from safetensors.numpy import save_file

    for earlier in [*folder.glob("model*.safetensors"), folder / INDEX]:
        earlier.unlink(missing_ok=True)  # From a checkpoint that could not be read to its end.

    def joined(tensor: Tensor) -> np.ndarray:
        whole = (slice(None),) * len(tensor.shape)
        parts = [
            Piece(p, tensor.shape, whole, np.zeros(tensor.shape, "float32")) for p in tensor.ours
        ]
        if wanted := [piece for piece in parts if piece.path in present]:
            fill(wanted, 1)
        array = np.concatenate([piece.data for piece in parts], axis=-1)
        return (array.T if tensor.is_transposed else array).astype(jnp.dtype(dtype), order="C")

    size = lambda tensor: math.prod(tensor.published_shape) * jnp.dtype(dtype).itemsize
    groups: list[list[Tensor]] = []
    for tensor in tensors:
        if not groups or sum(map(size, [*groups[-1], tensor])) > FILE_BYTES:
            groups.append([])
        groups[-1].append(tensor)

    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors" if groups[1:] else WEIGHTS
        save_file({t.name: joined(t) for t in group}, folder / name, metadata={"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # It is made for its owner alone.
        files |= {tensor.name: name for tensor in group}
    if groups[1:]:
        total = sum(map(size, tensors))
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

"""Writes a model's adapters as the folder that the `peft` library loads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from paxlite import trees
from paxlite.checkpoints import pieces
from paxlite.checkpoints.pieces import Fill, Share
from paxlite.huggingface import tensor_files
from paxlite.huggingface.family import Family, Tensor
from paxlite.huggingface.fields import Config
from paxlite.huggingface.reading import ADAPTER_CONFIG
from paxlite.huggingface.writing import write_json
from paxlite.layers import lora

WEIGHTS = "adapter_model.safetensors"
_WRAPPED = "base_model.model."  # `peft` puts the model this deep within its own.

Present = Mapping[trees.Path, Share]


def write_weights(
    folder: Path, tensors: Sequence[Tensor], present: Present, fill: Fill, dtype: str
) -> None:
    """Of the adapters that any of `tensors` has."""
    arrays = {}
    for tensor in tensors:
        if _rank(tensor, present):
            for name, matrix in zip("AB", _joined(tensor, present, fill), strict=True):
                stored = np.ascontiguousarray(matrix.T, jnp.dtype(dtype))
                arrays[f"{_WRAPPED}{_module(tensor)}.lora_{name}.weight"] = stored
    with open(folder / WEIGHTS, "wb") as file:
        file.write(tensor_files.header({name: (a.shape, a.dtype) for name, a in arrays.items()}))
        file.writelines(array.view(np.uint8).data for array in arrays.values())


def write_config(
    folder: Path,
    tensors: Sequence[Tensor],
    present: Present,
    family: Family,
    settings: lora.Lora,
    base: Config,
) -> None:
    """`base` has the fields that say which model the adapters are for."""
    ranks = {_module(tensor): rank for tensor in tensors if (rank := _rank(tensor, present))}
    joined = {re.escape(module): rank for module, rank in ranks.items() if rank != settings.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **base,
        "r": settings.rank,
        "lora_alpha": _alpha(settings, settings.rank),
        "rank_pattern": joined,
        "alpha_pattern": {module: _alpha(settings, rank) for module, rank in joined.items()},
        "target_modules": list(ranks),  # By a short name, `peft` would adapt routed experts too.
        "fan_in_fan_out": not family.stores_outputs_first,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)


def _alpha(settings: lora.Lora, rank: int) -> float:
    alpha = (settings.alpha or settings.rank) * (rank // settings.rank)
    return int(alpha) if alpha % 1 == 0 else alpha


def _module(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def _adapter(kernel: trees.Path, name: str) -> trees.Path:
    return (*kernel[:-1], name)


def _adapted(tensor: Tensor, present: Present) -> list[trees.Path]:
    """Those of its kernels that have an adapter."""
    kernels = (path for path in tensor.ours if path[-1] == lora.KERNEL)
    return [kernel for kernel in kernels if _adapter(kernel, lora.A) in present]


def _rank(tensor: Tensor, present: Present) -> int:
    return sum(present[_adapter(kernel, lora.A)].shape[1] for kernel in _adapted(tensor, present))


def _joined(tensor: Tensor, present: Present, fill: Fill) -> tuple[np.ndarray, np.ndarray]:
    """A and B. GPT-2 has q, k and v in one tensor, so their adapters are joined in rank."""

    def read(path: trees.Path) -> np.ndarray:
        return pieces.read_whole(fill, path, present[path])

    each_a, each_b, width = [], [], tensor.shape[-1]
    for kernel in _adapted(tensor, present):
        each_a.append(read(_adapter(kernel, lora.A)))
        before = tensor.ours.index(kernel)
        others = before * width, (len(tensor.ours) - before - 1) * width
        each_b.append(np.pad(read(_adapter(kernel, lora.B)), ((0, 0), others)))
    return np.concatenate(each_a, axis=1), np.concatenate(each_b)

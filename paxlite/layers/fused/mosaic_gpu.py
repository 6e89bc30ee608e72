"""Attention on Hopper and Blackwell, by Tokamax's Mosaic GPU kernel.

It takes each query's first key, so a packed row needs no mask. Tokamax exports neither that form
nor the kernel, so `setup.cfg` pins its version, and only this file imports it.
"""

import dataclasses
import functools
import importlib.util
import logging
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice

from paxlite.hardware import accelerators
from paxlite.layers.fused import stand_in
from paxlite.layers.fused.cudnn import CudnnAttention
from paxlite.layers.fused.kernel import (
    FusedKernel,
    Kernel,
    Problem,
    first_keys,
    with_named_residuals,
)

_MAX_WIDTH = 256


@dataclasses.dataclass(frozen=True)
class MosaicGpuAttention(FusedKernel):
    fallback: Kernel = CudnnAttention()

    name = "mosaic_gpu"

    def obstacle(self, problem: Problem, device: AbstractDevice) -> str | None:
        if accelerators.cuda_generation(device) not in (9, 10):
            return "needs a Hopper or a Blackwell GPU"
        if problem.dtype != jnp.bfloat16:
            return "needs FPROP_DTYPE 'bfloat16'"
        if problem.width > _MAX_WIDTH:
            return f"needs DIMS_PER_HEAD, {problem.width}, to be at most {_MAX_WIDTH}"
        if not _has_tokamax():
            return 'needs Tokamax, which pip install ".[cuda]" brings on Python 3.12 or later'
        return None

    def on_one_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, problem: Problem
    ) -> jax.Array:
        by_tokamax = functools.partial(_attend, soft_cap=problem.soft_cap)
        attend = stand_in.attend if stand_in.is_in_use() else by_tokamax
        return with_named_residuals(attend)(q, k, v, first_keys(segment_ids, problem.window))


def options(first_BT: jax.Array, soft_cap: float | None) -> dict[str, Any]:
    """What any of Tokamax's attentions takes besides q, k and v."""
    from tokamax._src.ops.attention import base

    mask = base.Mask(k_start=first_BT[:, None, :], is_causal=True)
    return {"mask": mask, "logits_soft_cap": soft_cap}


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, first_BT: jax.Array, soft_cap: float | None
) -> jax.Array:
    from tokamax._src.ops.attention import pallas_mosaic_gpu

    logging.getLogger("absl").addFilter(_is_not_about_tuning)
    kernel = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()
    return kernel(q, k, v, **options(first_BT, soft_cap))


def _has_tokamax() -> bool:
    """On a machine with no accelerator's plugin, whether the `cuda` extra would bring it."""
    if importlib.util.find_spec("jax_plugins"):
        return importlib.util.find_spec("tokamax") is not None
    return sys.version_info >= (3, 12)


def _is_not_about_tuning(record: logging.LogRecord) -> bool:
    """Tokamax warns at length of each shape that it has not tuned, and then chooses by rule."""
    return not str(record.msg).startswith("Autotuning cache miss")

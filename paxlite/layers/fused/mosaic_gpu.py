"""Attention on Hopper and Blackwell, by Tokamax's Mosaic GPU kernel.

It takes each query's first key, so a packed row needs no mask. Tokamax exports neither that form
nor the kernel, so `setup.cfg` pins its version, and only this file imports those.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice

from paxlite.hardware import accelerators
from paxlite.layers.fused import stand_in, tokamax_library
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
        return tokamax_library.obstacle()

    def on_one_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, problem: Problem
    ) -> jax.Array:
        by_tokamax = functools.partial(_attend, soft_cap=problem.soft_cap)
        attend = stand_in.attend if stand_in.is_in_use() else by_tokamax
        return with_named_residuals(attend)(q, k, v, first_keys(segment_ids, problem.window))


def options(first_BT: jax.Array, soft_cap: float | None) -> dict[str, object]:
    """What any of Tokamax's attentions takes besides q, k and v."""
    from tokamax._src.ops.attention import base

    mask = base.Mask(k_start=first_BT[:, None, :], is_causal=True)
    return {"mask": mask, "logits_soft_cap": soft_cap}


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, first_BT: jax.Array, soft_cap: float | None
) -> jax.Array:
    from tokamax._src.ops.attention import pallas_mosaic_gpu

    tokamax_library.quieten()
    kernel = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()
    return kernel(q, k, v, **options(first_BT, soft_cap))

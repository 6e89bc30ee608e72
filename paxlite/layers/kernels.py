"""Attention's kernels, and the default one, which is the target platform's."""

import dataclasses

import jax
from jax.sharding import AbstractDevice

from paxlite.layers import choosing
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.choosing import ByPlatform, Choice, Portable, target
from paxlite.layers.fused.cudnn import CudnnAttention
from paxlite.layers.fused.kernel import FusedKernel, Kernel, Problem, with_cap
from paxlite.layers.fused.mosaic_gpu import MosaicGpuAttention
from paxlite.layers.fused.splash import SplashAttention

__all__ = [
    "Choice",
    "CudnnAttention",
    "FusedKernel",
    "Kernel",
    "MosaicGpuAttention",
    "PlatformAttention",
    "Problem",
    "SplashAttention",
    "choose",
    "is_ours",
    "with_cap",
]

_PORTABLE = Portable(BlockwiseAttention, "Attention falls back to the blockwise kernel.")


@dataclasses.dataclass(frozen=True)
class PlatformAttention(ByPlatform):
    """The kernel for the target platform. It passes over a fused one that has failed its check."""

    tpu: Kernel = SplashAttention()
    gpu: Kernel = MosaicGpuAttention()
    other: Kernel = BlockwiseAttention()

    def __call__(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        segment_ids: jax.Array,
        window: int | None,
        soft_cap: float | None = None,
    ) -> jax.Array:
        kernel = self.other
        if device := target():
            choice = choose(self, Problem.of(q, k, window, soft_cap), device)
            choice.warn_if_slow()
            kernel = choice.kernel
        return with_cap(kernel, soft_cap)(q, k, v, segment_ids, window)


def choose(kernel: Kernel, problem: Problem, device: AbstractDevice) -> Choice:
    """The kernel that does the work when `kernel` is called."""
    choice = choosing.choose(kernel, problem, device, _PORTABLE)
    with_cap(choice.kernel, problem.soft_cap)  # Refuses one of the user's own that cannot take it.
    return choice


def is_ours(kernel: Kernel) -> bool:
    """Whether it calls only our kernels, which all compute the same. A user's need not."""
    if type(kernel) is PlatformAttention:
        return all(map(is_ours, (kernel.tpu, kernel.gpu, kernel.other)))
    if isinstance(kernel, FusedKernel):
        is_stock = type(kernel) in (CudnnAttention, MosaicGpuAttention, SplashAttention)
        return is_stock and is_ours(kernel.fallback)
    return type(kernel) is BlockwiseAttention

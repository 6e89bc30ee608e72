"""Which attention kernel runs: the target platform's first that can take the problem."""

import dataclasses
import functools
import logging
from typing import NamedTuple

import jax
from jax.sharding import AbstractDevice

from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.fused.cudnn import CudnnAttention
from paxlite.layers.fused.kernel import FusedKernel, Kernel, Problem, name_of, target, with_cap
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
    "rule_out",
    "with_cap",
]

logger = logging.getLogger(__name__)

# By a kernel's name and the problem: why it is not to run on this machine's devices.
_ruled_out: dict[tuple[str, Problem], str] = {}


@dataclasses.dataclass(frozen=True)
class PlatformAttention:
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


class Choice(NamedTuple):
    kernel: Kernel
    passed_over: tuple[str, ...]  # Why each kernel before it does not run.
    is_default: bool  # Whether `PlatformAttention` chose, and so would choose another.

    @property
    def name(self) -> str:
        if isinstance(self.kernel, FusedKernel | BlockwiseAttention):
            return self.kernel.name
        return name_of(self.kernel)

    @property
    def can_move_on(self) -> bool:
        return self.is_default and isinstance(self.kernel, FusedKernel)

    def warn_if_slow(self) -> None:
        if self.passed_over and isinstance(self.kernel, BlockwiseAttention):
            _warn_once("; ".join(self.passed_over))

    def __str__(self) -> str:
        return self.name + (f" ({'; '.join(self.passed_over)})" if self.passed_over else "")


def choose(kernel: Kernel, problem: Problem, device: AbstractDevice) -> Choice:
    """The kernel that does the work when `kernel` is called."""
    passed_over, is_default = [], False
    while isinstance(kernel, PlatformAttention | FusedKernel):
        if isinstance(kernel, PlatformAttention):
            kernel = {"tpu": kernel.tpu, "gpu": kernel.gpu}.get(device.platform, kernel.other)
            is_default = True
            continue
        failure = _ruled_out.get((kernel.name, problem)) if is_default else None
        reason = kernel.obstacle(problem, device) or failure
        if not reason:
            break
        passed_over.append(f"{kernel.name} {reason}")
        kernel = kernel.fallback
    with_cap(kernel, problem.soft_cap)  # Refuses one of the user's own that cannot take it.
    return Choice(kernel, tuple(passed_over), is_default)


def is_ours(kernel: Kernel) -> bool:
    """Whether it calls only our kernels, which all compute the same. A user's need not."""
    if type(kernel) is PlatformAttention:
        return all(map(is_ours, (kernel.tpu, kernel.gpu, kernel.other)))
    if isinstance(kernel, FusedKernel):
        is_stock = type(kernel) in (CudnnAttention, MosaicGpuAttention, SplashAttention)
        return is_stock and is_ours(kernel.fallback)
    return type(kernel) is BlockwiseAttention


def rule_out(name: str, problem: Problem, reason: str) -> None:
    """Has `PlatformAttention` pass over the kernel of this name, in all that is traced from now."""
    _ruled_out[name, problem] = reason


@functools.cache
def _warn_once(reasons: str) -> None:
    logger.warning(
        "Attention falls back to the blockwise kernel. That is a loop of small tiles, which on an "
        "accelerator can take most of a step. To get a fused one: %s.",
        reasons,
    )

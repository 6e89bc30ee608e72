"""The experts' kernels, and the default one, which is the target platform's."""

import dataclasses

from jax.sharding import AbstractDevice

from paxlite.layers import choosing
from paxlite.layers.choosing import ByPlatform, Choice, Portable
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.mosaic_gpu import MosaicGpuExperts
from paxlite.layers.experts.ragged import Problem, RaggedDot
from paxlite.layers.experts.tile_loop import TileLoop

__all__ = ["MosaicGpuExperts", "PlatformExperts", "Problem", "RaggedDot", "TileLoop", "choose"]

_PORTABLE = Portable(TileLoop, "The experts fall back to the tile_loop kernel.")
_NO_DEVICE = AbstractDevice("cpu", None, "cpu")


@dataclasses.dataclass(frozen=True)
class PlatformExperts(ByPlatform):
    """The kernel for the target platform. It passes over a fused one that has failed its check."""

    tpu: GroupedKernel = RaggedDot()
    gpu: GroupedKernel = MosaicGpuExperts()
    other: GroupedKernel = TileLoop()


def choose(
    kernel: GroupedKernel | PlatformExperts, problem: Problem, device: AbstractDevice
) -> Choice:
    return choosing.choose(kernel, problem, device, _PORTABLE)


def for_target(kernel: GroupedKernel | PlatformExperts, problem: Problem) -> GroupedKernel:
    """The one to trace a layer with. Where there is no mesh, that is the one for a CPU."""
    device = choosing.target()
    choice = choose(kernel, problem, device or _NO_DEVICE)
    if device:
        choice.warn_if_slow()
    return choice.kernel

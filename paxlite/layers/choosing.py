"""Which kernel runs, for attention or for experts: the platform's first that can take the problem.

That goes by the mesh that a layer is traced for, not by the backend that is running, so a program
for a TPU or a GPU can be compiled on any machine.
"""

import abc
import functools
import logging
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

import jax
from jax.sharding import AbstractDevice

logger = logging.getLogger(__name__)

# Attention and the experts each have their own kernels, and their own `Problem`.
AnyKernel = Any
AnyProblem = Any

# By a kernel's name and the problem: why it is not to run on this machine's devices.
_ruled_out: dict[tuple[str, Hashable], str] = {}


class ByPlatform:
    """The kernel for the target platform. It passes over one that has failed its check."""

    tpu: AnyKernel
    gpu: AnyKernel
    other: AnyKernel


class AcceleratorKernel(abc.ABC):
    """It leaves what it cannot take to `fallback`."""

    name: ClassVar[str]
    fallback: AnyKernel

    @abc.abstractmethod
    def obstacle(self, problem: AnyProblem, device: AbstractDevice) -> str | None:
        """Why it cannot take `problem` on `device`, and the way out. None if it can."""


class Portable(NamedTuple):
    """The kernel that takes any problem on any device."""

    kind: type[AnyKernel]
    warning: str  # What to say when an accelerator is left with it.


class Choice(NamedTuple):
    kernel: AnyKernel
    passed_over: tuple[str, ...]  # Why each kernel before it does not run.
    is_default: bool  # Whether a `ByPlatform` chose, and so would choose another.
    portable: Portable

    @property
    def name(self) -> str:
        if isinstance(self.kernel, (AcceleratorKernel, self.portable.kind)):
            return self.kernel.name
        return name_of(self.kernel)

    @property
    def can_move_on(self) -> bool:
        return self.is_default and isinstance(self.kernel, AcceleratorKernel)

    def warn_if_slow(self) -> None:
        if self.passed_over and isinstance(self.kernel, self.portable.kind):
            _warn_once(self.portable.warning, "; ".join(self.passed_over))

    def __str__(self) -> str:
        return self.name + (f" ({'; '.join(self.passed_over)})" if self.passed_over else "")


def choose(
    kernel: AnyKernel, problem: Hashable, device: AbstractDevice, portable: Portable
) -> Choice:
    """The kernel that does the work when a layer is given `kernel`."""
    passed_over, is_default = [], False
    while isinstance(kernel, ByPlatform | AcceleratorKernel):
        if isinstance(kernel, ByPlatform):
            kernel = {"tpu": kernel.tpu, "gpu": kernel.gpu}.get(device.platform, kernel.other)
            is_default = True
            continue
        failure = _ruled_out.get((kernel.name, problem)) if is_default else None
        reason = kernel.obstacle(problem, device) or failure
        if not reason:
            break
        passed_over.append(f"{kernel.name} {reason}")
        kernel = kernel.fallback
    return Choice(kernel, tuple(passed_over), is_default, portable)


def rule_out(name: str, problem: Hashable, reason: str) -> None:
    """Has a `ByPlatform` pass over the kernel of this name, in all that is traced from now."""
    _ruled_out[name, problem] = reason


def target() -> AbstractDevice | None:
    """None where there is no mesh, as when the config only looks at a layer's shapes."""
    return jax.sharding.get_abstract_mesh().abstract_device


def name_of(kernel: AnyKernel) -> str:
    """The name of its function or its class."""
    function = getattr(kernel, "func", kernel)  # Gin binds arguments by `partial`.
    return getattr(function, "__name__", type(function).__name__)


@functools.cache
def _warn_once(warning: str, reasons: str) -> None:
    logger.warning(
        "%s That is a loop of small tiles, which on an accelerator can take most of a step. To "
        "get a fused one: %s.",
        warning,
        reasons,
    )

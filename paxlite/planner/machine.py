"""The hardware that a plan is for."""

import dataclasses
import math
from collections.abc import Sequence

from jax.sharding import AbstractDevice

from paxlite.errors import InputError
from paxlite.hardware import accelerators
from paxlite.hardware.accelerators import Accelerator
from paxlite.hardware.mesh import MeshShape
from paxlite.hardware.sharding import FSDP_AXES
from paxlite.layers import kernels
from paxlite.layers.choosing import Choice
from paxlite.layers.experts import kernels as grouped_kernels
from paxlite.layers.language_model import LanguageModel
from paxlite.planner.measurements import Measurements
from paxlite.planner.sizes import Traffic

# One core. Its speeds are a guess, good enough to compare plans by.
_CPU = Accelerator(("CPU",), 100e9, 0, 10e9, 5e9, 1e9, 0, 10e9)
# A runtime keeps some memory for itself. On a GPU, JAX takes three quarters unless told otherwise.
_USABLE = {"tpu": 0.96, "neuron": 0.9, "gpu": 0.75}


@dataclasses.dataclass(frozen=True)
class Machine:
    accelerator: Accelerator
    mesh: MeshShape
    device_memory: float
    host_memory: float  # For one device.
    measured: Measurements | None = None  # Its speeds take the place of the accelerator's.

    @classmethod
    def of(
        cls,
        kind: str | None,
        mesh: MeshShape,
        device_memory: float | None = None,
        host_memory: float | None = None,
        measured: Measurements | None = None,
    ) -> "Machine":
        """Without a `kind`, this machine's CPU, with its memory shared out among the devices."""
        if kind is None or kind.lower() == "cpu":
            import psutil

            share = psutil.virtual_memory().total / mesh.total.size
            return cls(_CPU, mesh, device_memory or share, host_memory or share, measured)
        if not (found := accelerators.find(kind)):
            known = ", ".join(accelerator.kinds[0] for accelerator in accelerators.ACCELERATORS)
            raise InputError(
                f"DEVICE_KIND is {kind!r}, but there are figures only for {known}. To plan, name "
                "the nearest, and give --device_memory.",
                "DEVICE_KIND",
            )
        usable = found.memory * _USABLE[found.platform]
        return cls(found, mesh, device_memory or usable, host_memory or found.host_memory, measured)

    @property
    def device(self) -> AbstractDevice:
        return AbstractDevice(self.accelerator.kinds[-1], 1, self.accelerator.platform)

    def kernels(self, model: LanguageModel) -> list[Choice]:
        """What each of the block's attention layers will run here."""
        asked = ((kernel, problem.on(self.mesh.total)) for kernel, problem in model.attention)
        return [kernels.choose(kernel, problem, self.device) for kernel, problem in asked]

    def experts_kernels(self, model: LanguageModel) -> list[Choice]:
        """And each of its layers of experts."""
        asked = model.grouped_products(self.mesh.total.model)
        return [grouped_kernels.choose(kernel, problem, self.device) for kernel, problem in asked]

    def excess(self, on_device: float, on_host: float) -> float:
        """How many of these bytes do not fit. A CPU's host memory is its device memory too."""
        on_device += on_host * (self.accelerator.platform == "cpu")
        return max(0, on_device - self.device_memory) + max(0, on_host - self.host_memory)

    @property
    def host_speed(self) -> float:
        return self.measured.host_bytes if self.measured else self.accelerator.host_speed

    def fsdp_seconds(self, traffic: Traffic) -> float:
        """For the weights' collectives, which run beside the arithmetic."""
        over_data = self.gather_seconds(traffic.over_data, "data", "context")
        return over_data + self.gather_seconds(traffic.over_batch, *FSDP_AXES)

    def waiting_seconds(self, traffic: Traffic) -> float:
        """For the activations', which hold the arithmetic up. A measured layer's time has them."""
        seconds, measured, total = 0.0, self.measured, self.mesh.total
        if not (measured and measured.model_axis == total.model):
            seconds += self.gather_seconds(traffic.over_model, "model")
        if not (measured and measured.context_axis == total.context):
            seconds += self._all_to_all_seconds(traffic.heads, "context")
        if not (measured and measured.expert_axis == total.expert):
            seconds += self.gather_seconds(traffic.tokens, "expert")
            seconds += self._all_to_all_seconds(traffic.slots, "expert")
            seconds += traffic.rows / self.accelerator.memory_speed
        return seconds

    def gather_seconds(self, size: float, *axes: str) -> float:
        """To gather an array of `size` bytes along mesh axes. To sum one takes twice as long."""
        near, far, measured_speed = self._links(axes)
        if measured_speed:
            return size * (1 - 1 / (near * far)) / measured_speed
        within = size * (1 - 1 / near) / self.accelerator.link_speed
        return within + size / near * (1 - 1 / far) / self.accelerator.network_speed

    def _all_to_all_seconds(self, size: float, axis: str) -> float:
        """Unlike in a gather, no neighbour shares what a device sends to other hosts."""
        near, far, measured_speed = self._links([axis])
        if measured_speed:
            return self.gather_seconds(size, axis)
        within = size / far * (1 - 1 / near) / self.accelerator.link_speed
        return within + size * (1 - 1 / far) / self.accelerator.network_speed

    def _links(self, axes: Sequence[str]) -> tuple[int, int, float | None]:
        """The devices along these in a host or a slice, how many of those, and a measured speed."""
        axes = [axis for axis in axes if getattr(self.mesh.total, axis) > 1]
        near = math.prod(getattr(self.mesh.ici, axis) for axis in axes)
        far = math.prod(getattr(self.mesh.dcn, axis) for axis in axes)
        if self.measured and axes and all(map(self.was_measured, axes)):
            return near, far, min(self.measured.axis_bytes[axis] for axis in axes)
        return near, far, None

    def was_measured(self, axis: str) -> bool:
        """Whether `doctor`'s mesh had this axis, over the same kind of link."""
        return bool(self.measured and axis in self.measured.axis_bytes and self._lay_alike(axis))

    def _lay_alike(self, axis: str) -> bool:
        then = self.measured.dcn_shape if self.measured else None
        return then is None or (then.get(axis, 1) > 1) == (getattr(self.mesh.dcn, axis) > 1)

    def hop_seconds(self, size: float) -> float:
        """To send `size` bytes to the next stage."""
        if self.measured and self.measured.stage_bytes and self._lay_alike("stage"):
            return size / self.measured.stage_bytes
        is_far = self.mesh.dcn.stage > 1
        return size / (self.accelerator.network_speed if is_far else self.accelerator.link_speed)

    def slowdown(self, busy_stages: int) -> float:
        """How many times longer work takes with this many stages at it. CPU devices share cores."""
        if not self.measured or self.accelerator.platform != "cpu":
            return 1
        in_a_stage = self.mesh.total.size / self.mesh.total.stage
        alone = min(1, in_a_stage / self.measured.devices_together)
        return max(alone, busy_stages * in_a_stage / self.measured.devices_at_once)

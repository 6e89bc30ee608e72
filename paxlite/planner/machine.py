"""The hardware that a plan is for."""

import dataclasses

from jax.sharding import AbstractDevice

from paxlite.errors import InputError
from paxlite.hardware import accelerators
from paxlite.hardware.accelerators import Accelerator
from paxlite.hardware.mesh import MeshShape
from paxlite.layers import kernels
from paxlite.layers.language_model import LanguageModel
from paxlite.planner.measurements import Measurements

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

    def kernels(self, model: LanguageModel) -> list[kernels.Choice]:
        """What each of the block's attention layers will run here."""
        return [kernels.choose(kernel, problem, self.device) for kernel, problem in model.attention]

    def excess(self, on_device: float, on_host: float) -> float:
        """How many of these bytes do not fit. A CPU's host memory is its device memory too."""
        on_device += on_host * (self.accelerator.platform == "cpu")
        return max(0, on_device - self.device_memory) + max(0, on_host - self.host_memory)

    @property
    def host_speed(self) -> float:
        return self.measured.host_bytes if self.measured else self.accelerator.host_speed

    def gather_seconds(self, axis: str, size: float) -> float:
        """To gather an array of `size` bytes along a mesh axis. To sum one takes twice as long."""
        near, far = getattr(self.mesh.ici, axis), getattr(self.mesh.dcn, axis)
        if self.measured and axis in self.measured.axis_bytes:
            return size * (1 - 1 / (near * far)) / self.measured.axis_bytes[axis]
        within = size * (1 - 1 / near) / self.accelerator.link_speed
        return within + size / near * (1 - 1 / far) / self.accelerator.network_speed

    def hop_seconds(self, size: float) -> float:
        """To send `size` bytes to the next stage."""
        if self.measured and self.measured.stage_bytes:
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

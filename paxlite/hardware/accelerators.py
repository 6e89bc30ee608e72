"""What each accelerator holds, computes and moves.

The TPUs' figures are from Google's Cloud TPU documentation and "How to Scale Your Model", but the
host memory of v4, v6e and TPU7x is unchecked. The GPUs' are NVIDIA's as others quote them, with the
network of a DGX, and have not been checked against NVIDIA's own documents. Trainium's products and
memory are from AWS's Neuron documentation; its links and its host are unchecked.
"""

from typing import NamedTuple

import jax
from jax.sharding import AbstractDevice

GIB = 2**30
PINNED = 64 * GIB  # All the host memory that XLA pins for a GPU, unless this variable is set:
PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_MOST_TOGETHER = {
    **{"TPU v4": 4096, "TPU v5e": 256, "TPU v5p": 6144, "TPU v6e": 256, "TPU7x": 18432},
    **{"GH200": 4, "GH200 144G": 2, "GB200": 4, "Trainium": 32, "Trainium2": 64, "CPU": 2**20},
}


class Accelerator(NamedTuple):
    """Each figure is for one device. Speeds are bytes a second, in one direction."""

    kinds: tuple[str, ...]  # What people call it, and what JAX does in `device_kind`.
    peak_flops: float  # In dense bfloat16 products.
    memory: float
    memory_speed: float
    link_speed: float  # Within a TPU slice or a GPU host.
    network_speed: float  # Between them.
    host_memory: float
    host_speed: float
    cuda_generation: int | None = None  # The first number of a GPU's compute capability.

    @property
    def eight_bits(self) -> tuple[str, ...]:
        """The values of `PRODUCT_DTYPE` that its matrix units multiply."""
        if self.cuda_generation:
            return ("int8", "float8") if self.cuda_generation >= 9 else ("int8",)
        if self.platform == "tpu":
            return ("float8",) if self.kinds[0] == "TPU7x" else ("int8",)
        return ()

    @property
    def most_together(self) -> int:
        """How many share the faster links, in the usual host or in the largest slice."""
        return _MOST_TOGETHER.get(self.kinds[0], 8)

    def can_divide(self, together: int) -> bool:
        """Whether the compiler takes a program for only some of a host or slice of this size."""
        return self.kinds[0] != "TPU v5e" or together <= 16

    @property
    def platform(self) -> str:
        if self.cuda_generation:
            return "gpu"
        return {"TPU": "tpu", "Tra": "neuron"}.get(self.kinds[0][:3], "cpu")


ACCELERATORS = (
    Accelerator(("TPU v4",), 275e12, 32 * GIB, 1200e9, 300e9, 6.25e9, 100e9, 16e9),
    Accelerator(("TPU v5e", "TPU v5 lite"), 197e12, 16 * GIB, 819e9, 200e9, 3.125e9, 48e9, 16e9),
    Accelerator(("TPU v5p", "TPU v5"), 459e12, 95 * GIB, 2765e9, 600e9, 6.25e9, 112e9, 16e9),
    Accelerator(("TPU v6e", "TPU v6 lite"), 918e12, 32 * GIB, 1638e9, 400e9, 12.5e9, 180e9, 32e9),
    # JAX sees each half of a chip as a device.
    Accelerator(("TPU7x", "TPU v7x"), 1153e12, 96 * GIB, 3690e9, 300e9, 6.25e9, 120e9, 16e9),
    Accelerator(("A100",), 312e12, 80 * GIB, 2039e9, 300e9, 25e9, PINNED, 32e9, 8),
    Accelerator(("A100 40GB",), 312e12, 40 * GIB, 1555e9, 300e9, 25e9, PINNED, 32e9, 8),
    Accelerator(("H100",), 989e12, 80 * GIB, 3350e9, 450e9, 50e9, PINNED, 64e9, 9),
    Accelerator(("H100 PCIe",), 756e12, 80 * GIB, 2000e9, 64e9, 50e9, PINNED, 64e9, 9),
    Accelerator(("H100 NVL",), 835e12, 94 * GIB, 3900e9, 300e9, 50e9, PINNED, 64e9, 9),
    Accelerator(("H200",), 989e12, 141 * GIB, 4800e9, 450e9, 50e9, PINNED, 64e9, 9),
    Accelerator(("H200 NVL",), 835e12, 141 * GIB, 4800e9, 450e9, 50e9, PINNED, 64e9, 9),
    Accelerator(("GH200",), 989e12, 96 * GIB, 4000e9, 150e9, 25e9, PINNED, 450e9, 9),
    Accelerator(("GH200 144G",), 989e12, 141 * GIB, 4900e9, 450e9, 25e9, PINNED, 450e9, 9),
    Accelerator(("B200",), 2250e12, 180 * GIB, 8000e9, 900e9, 50e9, PINNED, 64e9, 10),
    Accelerator(("GB200",), 2500e12, 184 * GIB, 8000e9, 900e9, 50e9, PINNED, 225e9, 10),
    # A device is one of a chip's 2 cores, and on Trainium2 one of its 4 logical ones.
    Accelerator(("Trainium", "NC_v2"), 95e12, 16 * GIB, 440e9, 96e9, 3.125e9, 16 * GIB, 8e9),
    Accelerator(("Trainium2", "NC_v3d"), 167e12, 24 * GIB, 725e9, 128e9, 6.25e9, 32 * GIB, 8e9),
)


def _words(kind: str) -> set[str]:
    return set(kind.lower().replace("-", " ").split())


def find(device_kind: str) -> Accelerator | None:
    """The entry that names most of `device_kind`, such as "NVIDIA H100 80GB HBM3"."""
    matches = [
        (len(_words(kind)), accelerator)
        for accelerator in ACCELERATORS
        for kind in accelerator.kinds
        if _words(kind) <= _words(device_kind)
    ]
    return max(matches, key=lambda match: match[0])[1] if matches else None


def same_kind(wanted: str, present: str) -> bool:
    if find(wanted):
        return find(wanted) == find(present)
    return _words(wanted) <= _words(present)


def cuda_generation(device: AbstractDevice) -> int | None:
    """8 for Ampere, 9 for Hopper, 10 for Blackwell. None for all but NVIDIA's GPUs."""
    if device.platform != "gpu":
        return None
    if known := find(device.device_kind):
        return known.cuda_generation
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdecimal() else None  # AMD's is a name, such as gfx942.

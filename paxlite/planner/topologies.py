"""Devices that are not there. Programs can be compiled for them, and nothing can run on them."""

import dataclasses
import importlib.util
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from paxlite.errors import InputError, gist
from paxlite.hardware import accelerators
from paxlite.hardware.compiler_options import Options

_MAX_GPUS_IN_A_HOST = 72


class _Gpu(NamedTuple):
    """What the compiler must know besides the row in `accelerators.py`."""

    kind: str
    cores: int
    units_in_a_core: int
    gigahertz: float
    shared_kib: int  # In one core.
    cache_mib: int


_GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 108, 64, 1.41, 164, 40),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 132, 128, 1.98, 228, 50),
    "h200": _Gpu("NVIDIA H200", 132, 128, 1.98, 228, 50),
    "b200": _Gpu("NVIDIA B200", 148, 128, 1.965, 228, 126),
}
_EXAMPLES = (
    f"Give a GPU ({', '.join(_GPUS)}) and how many a host has, such as h100:8; or a TPU slice's "
    "generation and shape, such as v5e:2x4 or v5p:4x4x4."
)


@dataclasses.dataclass(frozen=True)
class Topology:
    """One GPU host, or one TPU slice."""

    name: str
    gpus: int = 0

    @classmethod
    def parse(cls, given: str) -> "Topology":
        name = given.strip().lower()
        kind, _, count = name.partition(":")
        if kind in _GPUS and re.fullmatch("[0-9]{1,2}", count):
            if 1 <= int(count) <= _MAX_GPUS_IN_A_HOST:
                return cls(name, int(count))
        elif re.match(r"v\d(?!\d)|tpu", kind):  # The TPU compiler knows its own.
            return cls(name)
        raise InputError(f"there is no --topology={given}. {_EXAMPLES}")

    @property
    def compiler(self) -> str:
        return f"the {'GPU' if self.gpus else 'TPU'} compiler"

    def devices(self, count: int) -> list[jax.Device]:
        """Those of `count` hosts or slices."""
        return self._gpu_devices(count) if self.gpus else self._tpu_devices(count)

    def options(self, uses_cudnn: bool) -> Options:
        """What the compiler needs to do without the hardware."""
        if not self.gpus:
            return {}
        options = {"xla_gpu_autotune_level": 0}  # Tuning runs kernels.
        if uses_cudnn and jax.__version_info__ >= (0, 11):
            # This leaves cuDNN's calls unbuilt, as jax 0.10 does. Building needs NVIDIA's driver.
            options["xla_gpu_experimental_disable_binary_libraries"] = True
        return options

    def _gpu_devices(self, hosts: int) -> list[jax.Device]:
        if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
            raise self._not_installed("cuda")
        described = _description(_GPUS[self.name.partition(":")[0]])
        shape = f"1x{hosts}x{self.gpus}"
        return topologies.get_topology_desc(
            "", "cuda", target_config=described, topology=shape
        ).devices

    def _tpu_devices(self, slices: int) -> list[jax.Device]:
        if not importlib.util.find_spec("libtpu"):
            raise self._not_installed("tpu")
        # Without the first, the library would ask a cloud's metadata server about this machine.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
        os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
        os.environ.setdefault("TPU_LOG_DIR", "disabled")
        options: dict[str, object] = {"num_slices": slices}
        if self.name.endswith(":1x1"):  # Smaller than a host.
            options["chips_per_host_bounds"] = (1, 1, 1)
        if self.name.startswith(("v4", "v5p")):  # As on a real one, two cores are one device.
            options["chip_config_name"] = "megacore"
        try:
            return topologies.get_topology_desc(self.name, "tpu", **options).devices
        except RuntimeError as error:
            raise InputError(
                f"the TPU compiler has no --topology={self.name} ({gist(error)}). {_EXAMPLES}"
            ) from error

    def _not_installed(self, extra: str) -> InputError:
        return InputError(
            f"--topology={self.name} needs {self.compiler}. "
            f'In paxlite\'s folder, run pip install ".[{extra}]".'
        )


def _description(gpu: _Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    row = accelerators.find(gpu.kind)
    assert row and row.cuda_generation
    features = "ACCELERATED_FEATURES" if row.cuda_generation >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        runtime_version {{ major: 12 minor: 9 }}
        dnn_version_info {{ major: 9 minor: 22 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {row.cuda_generation} feature_extension: {features} }}
          core_count: {gpu.cores}
          fpus_per_core: {gpu.units_in_a_core}
          clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {int(row.memory)}
          memory_bandwidth: {int(row.memory_speed)}
          l2_cache_size: {gpu.cache_mib * 2**20}
          shared_memory_per_core: {gpu.shared_kib * 1024}
          shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
          shared_memory_per_block: 49152
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          registers_per_block_limit: 65536  registers_per_core_limit: 65536
        }}
    """

"""Checks what is installed, and that every process has the same and sees the others."""

import collections
import importlib.metadata
import os
import platform

import jax
from packaging.requirements import Requirement

from paxlite.errors import RunError
from paxlite.hardware import cluster, host
from paxlite.jobs.job import Job
from paxlite.storage.json_values import JsonObject
from paxlite.terminal import counted

_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorstore", "numpy"),
    *(*_PLUGINS, "nvidia-cudnn-cu12", "nvidia-nccl-cu12", "tokamax", "libtpu", "libneuronxla"),
)
_SETTINGS = ("XLA_", "JAX_", "PJRT_", "NCCL_", "LIBTPU_INIT_ARGS", "CUDA_VISIBLE_DEVICES")


def versions() -> str:
    installed = _installed()
    lines = [", ".join(f"{name} {version}" for name, version in installed.items())]
    lines.append(platform.platform())
    lines += [
        f"{name}={os.environ[name]}" for name in sorted(os.environ) if name.startswith(_SETTINGS)
    ]

    wanted = [Requirement(f"{plugin}=={installed['jaxlib']}") for plugin in _PLUGINS]
    wanted += map(Requirement, importlib.metadata.requires("paxlite") or ())
    misfits = [
        f"{each.name} is {installed[each.name]}, but must be {each.specifier}."
        for each in wanted
        if each.name in installed and not each.specifier.contains(installed[each.name], True)
    ]
    if misfits:
        advice = "Install paxlite again, with its extra, in a new virtual environment."
        raise RunError("\n".join([*dict.fromkeys(misfits), advice, *lines]))
    return "\n".join(lines)


def processes(job: Job) -> str:
    own: JsonObject = {
        "cores": host.cores(),
        "versions": _installed(),
    }
    everyone = cluster.gather(own)
    leaders = everyone[0]["versions"]
    for process, theirs in everyone.items():
        if theirs["versions"] != leaders:
            raise RunError(
                f"process {process} has {theirs['versions']}, but process 0 has {leaders}. "
                "Give every host the same environment."
            )
    counts = collections.Counter(device.process_index for device in job.devices)
    if len(counts) != cluster.size() or len(set(counts.values())) > 1:
        raise RunError(
            f"of {cluster.size()} processes, JAX sees these with this many devices: "
            f"{dict(counts)}. Give each the same number, with --local_device_ids."
        )
    was_chosen = jax.config.values["jax_platforms"] == "cpu"
    if job.devices[0].platform == "cpu" and not was_chosen and os.path.exists("/dev/nvidiactl"):
        raise RunError(
            'this host has an NVIDIA driver, but JAX sees only its CPU. Run pip install ".[cuda]" '
            "in paxlite's folder; or if the CPU is meant, set JAX_PLATFORMS=cpu."
        )

    hosts = len(set(cluster.hosts().values()))
    cores = min(each["cores"] for each in everyone.values())
    found = (
        f"{cluster.size()} on {counted(hosts, 'host')}, each with {counts[0]} x "
        f"{job.devices[0].device_kind} and {counted(cores, 'core')}; mesh "
        f"{job.shape}."
    )
    if job.devices[0].platform != "cpu" and cores < 2 * counts[0]:
        found += " So few cores will keep the devices waiting. Under Slurm, give --cpus-per-task."
    return found


def _installed() -> dict[str, str]:
    found = {"paxlite": importlib.metadata.version("paxlite"), "Python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found

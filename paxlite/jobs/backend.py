"""Starts JAX, and picks the devices of a run."""

import contextlib
import importlib.util
import logging
import math
import os
from collections.abc import Sequence

import jax
import jax.extend.backend
from jax.sharding import Mesh

from paxlite import terminal
from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.hardware import cluster, compiler_options, transfers
from paxlite.jobs import program_cache

logger = logging.getLogger(__name__)


def devices_for(experiment: Experiment, may_restart: bool = False) -> list[jax.Device]:
    """All the accelerators, or where there are none, as many CPU devices as the mesh needs.

    With `may_restart`, a JAX that has started with too few CPU devices is started again.
    """
    program_cache.use(experiment.data.cache_folder / "programs")
    # Otherwise the calling thread launches a GPU's kernels, so stages in one process take turns.
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
    if cluster.size() > 1:
        transfers.open_sockets(_spans_tpu_slices(experiment))
    # Each process needs a device, so with several, a -1 in the mesh may come to more than 1.
    wanted = experiment.mesh.num_devices or experiment.mesh_shape().total.size
    wanted = math.lcm(wanted, cluster.size())
    with contextlib.suppress(RuntimeError):  # JAX has started already, and has what it has.
        jax.config.update("jax_num_cpu_devices", wanted // cluster.size())
    devices = jax.devices()
    if devices[0].platform == "cpu":
        if len(devices) < wanted and may_restart:
            jax.extend.backend.clear_backends()  # The arrays that exist stay usable.
            jax.config.update("jax_num_cpu_devices", wanted)
            devices = jax.devices()
        if len(devices) < wanted:
            raise InputError(
                f"the mesh needs {wanted} CPU devices, but JAX had already started with "
                f"{len(devices)}. A module given to --gin_import must make no array on import."
            )
        devices = devices[:wanted]
    experiment.mesh.check_hardware(devices)
    compiler_options.check(experiment.compiler_options, jax.local_devices()[0])
    if devices[0].platform == "cpu":
        logger.info("No accelerator: running on %s.", terminal.counted(wanted, "CPU device"))
    return devices


def _spans_tpu_slices(experiment: Experiment) -> bool:
    """Whether stages lie on separate slices. JAX must be told before it can be asked."""
    platforms = jax.config.values["jax_platforms"] or "tpu"
    is_tpu = platforms.startswith("tpu") and importlib.util.find_spec("libtpu") is not None
    return is_tpu and experiment.mesh_shape().dcn.stage > 1


def use_no_accelerator() -> None:
    """For a command that computes nothing, so that it can run beside a job that holds them all."""
    jax.config.update("jax_platforms", "cpu")


def share_program_cache(meshes: Sequence[Mesh]) -> None:
    """Has the first process of each stage write the persistent compilation cache.

    On CPU, a collective never ends if one process has loaded its program from the cache and another
    has compiled it. So where a stage spans processes there, the cache is turned off.
    """
    # `Mesh.is_multi_process` would also hold for a stage that lies wholly on another process.
    by_stage = [{device.process_index for device in mesh.devices.flat} for mesh in meshes]
    firsts = {min(processes) for processes in by_stage}
    if jax.default_backend() == "cpu" and any(len(processes) > 1 for processes in by_stage):
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.process_index() in firsts - {0}:  # JAX lets process 0 write as it is.
        program_cache.write_from_this_process()

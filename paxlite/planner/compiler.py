"""Compiles a step's programs for accelerators that are not there, and reads what they take."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Traced

from paxlite.errors import InputError, RunError, gist
from paxlite.experiment import Experiment
from paxlite.hardware import mesh
from paxlite.hardware.compiler_options import Options, for_platform
from paxlite.planner.footprints import PASSES, Key
from paxlite.planner.machine import Machine
from paxlite.planner.topologies import Topology
from paxlite.policy import offloads
from paxlite.stages.executor import Executor
from paxlite.stages.rehearsal import Compilation
from paxlite.stages.runtime import OutOfMemoryError, Program, Role
from paxlite.stages.train_step import TrainStep
from paxlite.stages.trainee import HEAD
from paxlite.trees import Tree


class _EachKindOnce(Compilation):
    """Stages that differ only in which layers they hold take the same memory."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.meshes)
        self._executor, self._alike = executor, dict[Hashable, Future[Compiled]]()

    def is_local(self, stage: int) -> bool:
        return True

    def submit(self, program: Program, traced: Traced) -> Future[Compiled]:
        shapes = str(traced.jaxpr.in_avals), str(traced.jaxpr.out_avals)
        executor, programs = self._executor, self._executor.programs.get(program.owner)
        kinds = programs and tuple(executor.trainee.layers[i] for i in programs.unit.layers)
        key = program.name, executor.layout.policy_on(program.stage), kinds, shapes
        self._alike[key] = self._alike.get(key) or super().submit(program, traced)
        return self._alike[key]


def compiled(
    experiment: Experiment, machine: Machine, topology: Topology, devices: list[jax.Device]
) -> Compilation:
    """Every program of a step. `executables` gives them, and raises if one is refused."""
    grid = mesh.arrange(machine.mesh, devices)
    uses_cudnn = any(choice.name == "cudnn" for choice in machine.kernels(experiment.model))
    options = {**for_platform(devices[0].platform, experiment.compiler_options)}
    options |= topology.options(uses_cudnn)
    if experiment.layout.num_meshes == len(grid):
        _check_each_stage(grid, topology, options)
        grid = grid[[0] * len(grid)]  # So that alike stages can share their programs.
    executor = Executor(experiment.trainee, experiment.pipelining, grid, options)
    compilation, rows = _EachKindOnce(executor), experiment.data.rows_per_step(grid.size)
    # Tokamax chooses its kernel by the default device, whatever the mesh is.
    with jax.default_device(devices[0]) if topology.gpus else contextlib.nullcontext():
        TrainStep(executor, experiment.optimizer, seed=0).rehearse(compilation, rows)
    return compilation


def measure(
    experiment: Experiment, machine: Machine, topology: Topology, devices: list[jax.Device]
) -> dict[Key, dict[str, float]]:
    """The fields of `Figures` that the compiler knows, for each program of a step."""
    with _refusals(topology, "this run"):
        compilation = compiled(experiment, machine, topology, devices)
        executables = compilation.executables()
    figures = {}
    for program, executable in executables.items():
        if program.role not in PASSES:
            continue
        found = executable.memory_analysis()
        assert found
        figures[program.owner, program.role] = own = {"scratch": found.temp_size_in_bytes}
        if program.role is Role.FORWARD and program.owner != HEAD:
            y, _, kept = compilation.results[program]
            leaving = _bytes(kept.leaving if kept else [])
            own["kept"] = found.output_size_in_bytes - _bytes(y) - leaving
            own["offloaded"] = found.host_output_size_in_bytes + leaving
        elif program.role is Role.WEIGHTS:
            waiting = found.argument_size_in_bytes - found.alias_size_in_bytes
            is_offloaded = offloads(experiment.layout.policy_on(program.stage))
            own["offloaded" if is_offloaded else "kept"] = waiting
    return figures


def _bytes(arrays: Tree) -> int:
    """On one device."""
    each = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in each)


def _check_each_stage(grid: np.ndarray, topology: Topology, options: Options) -> None:
    """A later stage's devices may not form a mesh that the compiler takes, where the first's do."""
    for stage in range(len(grid)):
        own = mesh.mesh_of(grid[stage : stage + 1])
        spread = NamedSharding(own, PartitionSpec(*mesh.AXES))
        x = jax.ShapeDtypeStruct(own.devices.shape, jnp.float32, sharding=spread)
        sums = lambda x: [x.sum(axis) for axis in range(x.ndim)]
        with _refusals(topology, f"the devices of stage {stage}"):
            jax.jit(sums, compiler_options=dict(options)).lower(x).compile()


@contextlib.contextmanager
def _refusals(topology: Topology, what: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError as error:
        raise RunError(
            f"it does not fit: in {topology.compiler}, {error.fact}. Without --topology, the plan "
            "shows what takes the room."
        ) from error
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"{topology.compiler} refuses {what}: {gist(error)[-300:]}") from error

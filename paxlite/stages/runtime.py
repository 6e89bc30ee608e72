"""All that a step does to devices: it calls programs, and moves arrays."""

import collections
import contextlib
import enum
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite.errors import LostPeerError, RunError, gist
from paxlite.hardware.compiler_options import Options
from paxlite.trees import Shardings, Tree, TreeFunction


class OutOfMemoryError(RunError):
    def __init__(self, stage: int | None, reason: str) -> None:
        which = "a stage" if stage is None else f"stage {stage}"
        self.fact = f"{which} ran out of memory ({reason})"
        super().__init__(
            f"{self.fact}. Run `paxlite plan` with the same flags to see what each stage holds, "
            "and add --search to find policies that fit."
        )


@contextlib.contextmanager
def device_errors(stage: int | None = None) -> Iterator[None]:
    """Turns a device's running out of memory, or a peer's death in mid-transfer, into advice."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        reason = gist(error)
        if re.search(r"(recv|send)\(\) failed|Connection (closed|reset)|not connected", reason):
            raise LostPeerError(reason) from error
        if "RESOURCE_EXHAUSTED" not in reason and "Out of memory" not in reason:
            raise
        raise OutOfMemoryError(stage, reason[:300].rstrip(".")) from error


class Role(enum.Enum):
    """What a program does in a step. A step calls one program of a unit in each but the last."""

    PREPARE = enum.auto()  # Makes the working weights.
    FORWARD = enum.auto()  # The head's goes backward too.
    BACKWARD = enum.auto()
    WEIGHTS = enum.auto()
    OTHER = enum.auto()  # Once a step or outside one. It keeps nothing for a later action.


class Site(NamedTuple):
    """Where a program runs, and what it is for."""

    owner: str  # A unit's name, or the like.
    stage: int
    mesh: Mesh
    compiler_options: Options


class Program:
    """A function that is compiled for one stage's mesh, and always given the same shapes."""

    def __init__(
        self,
        function: TreeFunction,
        site: Site,
        outputs: Shardings,
        role: Role = Role.OTHER,
        donate: int | tuple[int, ...] = (),
    ) -> None:
        """`outputs` are the results' shardings. Where one is None, the compiler chooses."""

        def on_mesh(*args: Tree) -> Tree:
            with jax.sharding.use_abstract_mesh(site.mesh.abstract_mesh):
                return function(*args)

        self.name, self.owner = function.__name__.strip("_"), site.owner
        self.stage, self.role = site.stage, role
        on_mesh.__name__ = f"{self.name} {self.owner}".replace(" ", "_").replace("-", "_to_")
        self.outputs = outputs
        self.jitted = jax.jit(
            on_mesh,
            out_shardings=outputs,
            donate_argnums=donate,
            compiler_options=dict(site.compiler_options),
        )
        self.run: TreeFunction = self.jitted  # A rehearsal puts the executable here.


class Runtime:
    def __init__(self, meshes: Sequence[Mesh]) -> None:
        self.meshes = meshes
        self._results_elsewhere: dict[Program, tuple[list[jax.Array], jax.tree_util.PyTreeDef]] = {}
        self._in_flight = [collections.deque[jax.Array]() for _ in meshes]
        self._on_its_way_out: dict[int, Tree] = {}  # By stage, the latest copy to the host.

    def is_local(self, stage: int) -> bool:
        """Whether this process has any of the stage's devices."""
        return bool(self.meshes[stage].local_devices)

    def call(self, program: Program, *args: Tree) -> Tree:
        if self.is_local(program.stage):
            with device_errors(program.stage):
                return program.run(*args)
        # JAX would take the call too, but only after compiling the program.
        if program not in self._results_elsewhere:
            results = jax.tree.map(self.elsewhere, program.jitted.eval_shape(*args))
            self._results_elsewhere[program] = jax.tree.flatten(results)
        leaves, tree = self._results_elsewhere[program]
        return tree.unflatten(leaves)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def elsewhere(shape: jax.ShapeDtypeStruct) -> jax.Array:
        """Stands for an array that lies on other processes' devices."""
        make = jax.make_array_from_single_device_arrays
        return make(shape.shape, shape.sharding, [], dtype=shape.dtype)

    def from_host(self, array: np.ndarray, stage: int, spec: PartitionSpec) -> Tree:
        """`array` on a stage. Only the parts for this process's devices are read."""
        where = NamedSharding(self.meshes[stage], spec)
        return jax.make_array_from_callback(array.shape, where, array.__getitem__, array.dtype)

    def send(self, x: Tree, stage: int) -> Tree:
        """`x` on another stage, sharded there as it is here."""
        if x is None or x.sharding.mesh == self.meshes[stage]:
            return x
        target = NamedSharding(self.meshes[stage], x.sharding.spec)
        if not target.is_fully_addressable and _hosts(x.sharding.mesh) == _hosts(target.mesh):
            # JAX refuses a move within each of several processes, as when replicas span the hosts.
            return _shard_by_shard(x, target)
        sent = jax.device_put(x, target)
        return sent.block_until_ready() if self._queue_depth == 0 else sent

    def pace(self, result: jax.Array | None, stage: int) -> None:
        """Takes each action's result, and waits until few of its stage's are unfinished.

        A program's results take their memory when it is dispatched. So a host that ran far ahead
        would hold far more than the schedule's peak.
        """
        if result is not None:
            self._in_flight[stage].append(result)
            self._wait(stage, unfinished=self._queue_depth)

    def offload(self, arrays: Tree, stage: int) -> Tree:
        """Starts a copy to the host, once the one before has left the device."""
        with device_errors(stage):
            jax.block_until_ready(self._on_its_way_out.pop(stage, None))
            self._on_its_way_out[stage] = copies = _in_memory(arrays, "pinned_host")
        return copies

    def fetch(self, arrays: Tree, stage: int) -> Tree:
        """Starts a copy back, once the stage is at its latest action. It takes its room at once."""
        self._wait(stage, unfinished=1)
        with device_errors(stage):
            return _in_memory(arrays, "device")

    def _wait(self, stage: int, unfinished: int) -> None:
        with device_errors(stage):
            while len(self._in_flight[stage]) > unfinished:
                self._in_flight[stage].popleft().block_until_ready()

    @functools.cached_property
    def _queue_depth(self) -> int:
        # With several CPU devices in each of several processes, even one program that is queued
        # behind a transfer can starve the backend's threads, and it deadlocks.
        is_cpu = self.meshes[0].devices.flat[0].platform == "cpu"
        return 0 if is_cpu and jax.process_count() > 1 and jax.local_device_count() > 1 else 2


def _in_memory(arrays: Tree, kind: str) -> Tree:
    targets = jax.tree.map(lambda x: x.sharding.with_memory_kind(kind), arrays)
    if all(target.is_fully_addressable for target in jax.tree.leaves(targets)):
        return jax.device_put(arrays, targets)
    # JAX would compile a program for it, which would queue with the stage's own.
    return jax.tree.map(_shard_by_shard, arrays, targets)


def _shard_by_shard(x: jax.Array, target: NamedSharding) -> jax.Array:
    """`x`, which is sharded as `target` is, with each shard moved within its own process."""
    source: Shardings = x.sharding
    pairs = dict(zip(source.mesh.devices.flat, target.mesh.devices.flat, strict=True))
    on = functools.partial(jax.sharding.make_single_device_sharding, memory_kind=target.memory_kind)
    shards = [jax.device_put(s.data, on(pairs[s.device])) for s in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, target, shards, dtype=x.dtype)


@functools.cache
def _hosts(mesh: Mesh) -> tuple[int, ...]:
    return tuple(device.process_index for device in mesh.devices.flat)

"""Goes through a step on shapes alone. That finds every program, with what it will be given.

The trainer rehearses to compile the programs side by side, and the planner to measure them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent import futures

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.stages import Compiled, Lowered, Traced
from jax.typing import DTypeLike

from paxlite.hardware import host
from paxlite.stages.runtime import Program, Runtime, device_errors
from paxlite.trees import Shardings, Tree


class Rehearsal(Runtime):
    """Traces each program that is called. A subclass says what comes of it."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        super().__init__(meshes)
        self.results: dict[Program, Tree] = {}

    def chosen(self, program: Program, traced: Traced, args: Tree) -> Sequence[object]:
        """What stands for each of a program's results, if the compiler chooses its sharding."""
        raise NotImplementedError

    def call(self, program: Program, *args: Tree) -> Tree:
        if program not in self.results:
            traced = program.jitted.trace(*jax.tree.map(_shape_of, args))
            shapes, tree = jax.tree.flatten(traced.out_info)
            found = zip(
                shapes, given(program, traced), self.chosen(program, traced, args), strict=True
            )
            self.results[program] = jax.tree.unflatten(
                tree, [_shape_of(shape, where) if where else other for shape, where, other in found]
            )
        return jax.tree.map(lambda leaf: leaf, self.results[program])

    def from_host(self, array: np.ndarray, stage: int, spec: PartitionSpec) -> Tree:
        return _shape_of(array, NamedSharding(self.meshes[stage], spec))

    def send(self, x: Tree, stage: int) -> Tree:
        return None if x is None else self.from_host(x, stage, x.sharding.spec)

    def offload(self, arrays: Tree, stage: int) -> Tree:
        return arrays

    def fetch(self, arrays: Tree, stage: int) -> Tree:
        return arrays

    def pace(self, result: Tree, stage: int) -> None:
        pass


class Compilation(Rehearsal):
    """Compiles this process's programs side by side, while the next ones are being traced."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        super().__init__(meshes)
        self._pool = futures.ThreadPoolExecutor(min(16, host.cores()))
        self._pending: dict[Program, futures.Future[Compiled]] = {}

    def chosen(self, program: Program, traced: Traced, args: Tree) -> Sequence[object]:
        if self.is_local(program.stage):
            self._pending[program] = self.submit(program, traced)
        find = functools.cache(
            lambda: jax.tree.leaves(self._pending[program].result().output_shardings)
        )
        shapes = enumerate(jax.tree.leaves(traced.out_info))
        return [_Later(shape.shape, shape.dtype, index, find) for index, shape in shapes]

    def submit(self, program: Program, traced: Traced) -> futures.Future[Compiled]:
        return self._pool.submit(self._compile, program, traced.lower())

    def executables(self) -> dict[Program, Compiled]:
        with self._pool:
            return {program: future.result() for program, future in self._pending.items()}

    @staticmethod
    def _compile(program: Program, lowered: Lowered) -> Compiled:
        with device_errors(program.stage):
            return lowered.compile()


@dataclasses.dataclass(frozen=True)
class _Later:
    """The shape of a result whose sharding the compiler chooses. Asking for that waits for it."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    index: int
    find_shardings: Callable[[], list[Sharding]]

    @property
    def sharding(self) -> Sharding:
        return self.find_shardings()[self.index]


def given(program: Program, traced: Traced) -> list[Shardings]:
    """For each result, the sharding that the program gives it, or else False."""
    outputs = jax.tree.map(lambda s: s or False, program.outputs, is_leaf=lambda s: s is None)
    return jax.tree.leaves(jax.tree.broadcast(outputs, traced.out_info))


def _shape_of(x: Tree, sharding: Sharding | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding or getattr(x, "sharding", None))

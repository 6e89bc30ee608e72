"""Tries a model's kernels on the device before a run trusts them with a step."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractDevice

from paxlite.errors import gist
from paxlite.hardware import cluster, deadline, mesh
from paxlite.jobs.job import Job
from paxlite.layers import choosing
from paxlite.layers.choosing import AnyKernel, AnyProblem, Choice
from paxlite.trees import Tree, TreeFunction

TOLERANCE = 0.05  # At any one position. Rounding to bfloat16 comes to about a fifth of it.


class Outcome(NamedTuple):
    """For one of the model's problems. It is the same on every process."""

    problem: AnyProblem
    choice: Choice  # What will run.
    faults: tuple[str, ...]  # Of the kernels that were ruled out, and then perhaps of this one.
    is_sound: bool


class Check(NamedTuple):
    """For one kind of layer."""

    subject: str  # What its kernel is called.
    setting: str  # What binds that in a gin file.
    default: str
    others: str  # What can be bound in the default's place.
    asked: Callable[[Job], Sequence[tuple[AnyKernel, Hashable]]]  # Each kernel, with its problem.
    choose: Callable[[AnyKernel, AnyProblem, AbstractDevice], Choice]
    # What is wrong with a kernel's results, beside the portable one's.
    fault: Callable[[Job, AnyKernel, AnyProblem], str | None]

    def settle(self, job: Job) -> list[Outcome]:
        """Checks each kernel that would run, and rules a failing one out where there is a next."""
        return [self._settle(job, kernel, problem) for kernel, problem in self.asked(job)]

    def _settle(self, job: Job, kernel: AnyKernel, problem: Hashable) -> Outcome:
        faults: tuple[str, ...] = ()
        while True:
            choice = self.choose(kernel, problem, job.abstract_device)
            if not (fault := self._agreed_fault(job, choice, problem)):
                return Outcome(problem, choice, faults, is_sound=True)
            faults += (f"the {self.subject} {choice.name} {fault}",)
            if not choice.can_move_on:
                return Outcome(problem, choice, faults, is_sound=False)
            choosing.rule_out(choice.name, problem, "failed its check on these devices")

    def _agreed_fault(self, job: Job, choice: Choice, problem: Hashable) -> str | None:
        if type(choice.kernel) is choice.portable.kind:
            return None
        seconds = job.experiment.training.check_timeout_seconds
        late = (
            f"the {self.subject} {choice.name} has not ended on a few rows within {seconds:g} "
            f"seconds. Bind another as {self.setting}, such as {self.others}."
        )
        check = functools.partial(self.fault, job, choice.kernel, problem)
        for process, fault in cluster.gather(deadline.within(seconds, check, late)).items():
            return fault + (f", on process {process}" if cluster.size() > 1 else "")
        return None


def on_one_device(job: Job, function: TreeFunction, *arrays: Tree) -> Tree:
    """`function(*arrays)` on this process's first device, compiled as a step's programs are."""
    with jax.set_mesh(mesh.mesh_of(np.full((1,) * len(mesh.AXES), job.local_device))):
        return jax.jit(function, compiler_options=dict(job.compiler_options))(*arrays)


def failure(error: Exception) -> str:
    return f"fails ({type(error).__name__}: {gist(error)[:300]})"


def how_far(error: float) -> str:
    return f"is off by {error:.0%}" if np.isfinite(error) else "is not finite"


def relative(misses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each over its own place's size plus the usual one, since some are zero."""
    return misses / (sizes + max(sizes.mean(), 1e-2))

"""Tries the attention kernel on the device before a run trusts it with a step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxlite.errors import gist
from paxlite.hardware import cluster, deadline, mesh
from paxlite.jobs.job import Job
from paxlite.layers import kernels
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.kernels import Choice, Kernel, Problem

TOLERANCE = 0.05  # At any one position. Rounding to bfloat16 comes to about a fifth of it.
_LOW_CAP = 1.0  # Random logits reach this, but not a real cap, which could be ignored unseen.
_RESULTS = ("its result", "the queries' gradient", "the keys' gradient", "the values' gradient")


class Outcome(NamedTuple):
    """For one of the model's problems. It is the same on every process."""

    problem: Problem
    choice: Choice  # What will run.
    faults: tuple[str, ...]  # Of the kernels that were ruled out, and then perhaps of this one.
    is_sound: bool


def settle(job: Job) -> list[Outcome]:
    """Checks each kernel that would run, and rules a failing one out where there is a next."""
    return [_settle(job, kernel, problem) for kernel, problem in job.experiment.model.attention]


def _settle(job: Job, kernel: Kernel, problem: Problem) -> Outcome:
    faults: tuple[str, ...] = ()
    while True:
        choice = kernels.choose(kernel, problem, job.abstract_device)
        if not (fault := _agreed_fault(job, choice, problem)):
            return Outcome(problem, choice, faults, is_sound=True)
        faults += (f"the attention kernel {choice.name} {fault}",)
        if not choice.can_move_on:
            return Outcome(problem, choice, faults, is_sound=False)
        kernels.rule_out(choice.name, problem, "failed its check on these devices")


def _agreed_fault(job: Job, choice: Choice, problem: Problem) -> str | None:
    if type(choice.kernel) is BlockwiseAttention:
        return None
    seconds = job.experiment.training.check_timeout_seconds
    late = (
        f"the attention kernel {choice.name} has not ended on a few rows within {seconds:g} "
        "seconds. Bind another as ATTENTION_KERNEL, such as @CudnnAttention() or "
        "@BlockwiseAttention()."
    )
    check = functools.partial(fault_of, job, choice.kernel, BlockwiseAttention(512), problem)
    own = deadline.within(seconds, check, late)
    for process, fault in cluster.gather(own).items():
        return fault + (f", on process {process}" if cluster.size() > 1 else "")
    return None


def fault_of(job: Job, kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    """How `kernel` departs from `reference` on one device's share of the heads, if it does."""
    fault = _departure(job, kernel, reference, problem)
    if fault or problem.soft_cap is None or problem.soft_cap <= _LOW_CAP:
        return fault
    fault = _departure(job, kernel, reference, problem._replace(soft_cap=_LOW_CAP))
    return fault and f"{fault}, with a soft cap of {_LOW_CAP:g}"


def _departure(job: Job, kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    arrays, segment_ids = _rows(problem, job.grid.shape[-1], job.experiment.data.packed)
    run = functools.partial(_both_passes, job, problem, segment_ids)
    try:
        found = run(kernel, arrays)
    except Exception as error:  # Whatever a kernel, its compiler or the device can raise.
        return f"fails ({type(error).__name__}: {gist(error)[:300]})"
    with jax.default_matmul_precision("highest"):
        expected = run(reference, [x.astype(np.float32) for x in arrays])
    for name, actual, wanted in zip(_RESULTS, found, expected, strict=True):
        error_BT = np.where(segment_ids > 0, _errors(actual, wanted), 0)
        if not error_BT.max() <= TOLERANCE:  # A NaN fails too.
            _, position = np.unravel_index(error_BT.argmax(), error_BT.shape)
            return f"is wrong: {name} is off by {error_BT.max():.0%} at position {position}"
    return None


def _rows(problem: Problem, ways: int, packed: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """q, k, v and the result's gradient for two rows, and their segment ids. The second is padded.

    In the short documents, a single key too many or too few shows.
    """
    random, length = np.random.default_rng(0), problem.length
    starts = np.zeros((2, length), np.int32)
    if packed:
        starts[0, [at for at in (1, 3, 6, length // 2) if at < length]] = 1
        starts[1, random.integers(length, size=6)] = 1
    starts[:, 0] = 1
    segment_ids = starts.cumsum(axis=1, dtype=np.int32)
    segment_ids[1, length - length // 8 :] = 0

    heads, kv_heads = (max(1, count // ways) for count in (problem.heads, problem.kv_heads))
    q, k, v, d_context = (
        random.standard_normal((2, length, count, problem.width), np.float32)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    d_context[segment_ids == 0] = 0
    return [x.astype(problem.dtype) for x in (q, k, v, d_context)], segment_ids


def _both_passes(
    job: Job,
    problem: Problem,
    segment_ids: np.ndarray,
    kernel: Kernel,
    arrays: list[np.ndarray],
) -> list[np.ndarray]:
    """The result and the three gradients. As in a step, it runs under `vmap` over the replicas."""
    alone = mesh.mesh_of(np.full((1,) * len(mesh.AXES), job.local_device))
    attend, window = kernels.with_cap(kernel, problem.soft_cap), problem.window

    def one_replica(segment_ids: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *qkv, d_context = arrays
        context, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, segment_ids, window), *qkv)
        return [context, *pullback(jnp.asarray(d_context, context.dtype))]

    options = dict(job.compiler_options)
    with jax.set_mesh(alone):
        program = jax.jit(jax.vmap(one_replica), compiler_options=options)
        results = program(*(x[None] for x in (segment_ids, *arrays)))
    return [np.asarray(x)[0].astype(np.float32) for x in results]


def _errors(actual_BTNH: np.ndarray, wanted_BTNH: np.ndarray) -> np.ndarray:
    """At each position, over that position's size plus the usual one, since some are zero."""
    size = lambda x: np.sqrt(np.einsum("btnh,btnh->bt", x, x))
    sizes_BT = size(wanted_BTNH)
    return size(actual_BTNH - wanted_BTNH) / (sizes_BT + max(sizes_BT.mean(), 1e-2))

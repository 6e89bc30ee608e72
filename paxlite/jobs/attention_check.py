"""The trial of the attention kernel: both passes, on two rows of the run's length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from paxlite.jobs import kernel_check
from paxlite.jobs.job import Job
from paxlite.layers import kernels
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.kernels import Kernel, Problem

_LOW_CAP = 1.0  # Random logits reach this, but not a real cap, which could be ignored unseen.
_RESULTS = ("its result", "the queries' gradient", "the keys' gradient", "the values' gradient")


def fault_of(job: Job, kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    """How `kernel` departs from `reference` on one device's share of the heads, if it does."""
    fault = _departure(job, kernel, reference, problem)
    if fault or problem.soft_cap is None or problem.soft_cap <= _LOW_CAP:
        return fault
    fault = _departure(job, kernel, reference, problem._replace(soft_cap=_LOW_CAP))
    return fault and f"{fault}, with a soft cap of {_LOW_CAP:g}"


def _departure(job: Job, kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    ways = job.shape.model * job.shape.context
    arrays, segment_ids = _rows(problem, ways, job.experiment.data.packed)
    run = functools.partial(_both_passes, job, problem, segment_ids)
    try:
        found = run(kernel, arrays)
    except Exception as error:  # Whatever a kernel, its compiler or the device can raise.
        return kernel_check.failure(error)
    with jax.default_matmul_precision("highest"):
        expected = run(reference, [x.astype(np.float32) for x in arrays])
    for name, actual, wanted in zip(_RESULTS, found, expected, strict=True):
        error_BT = np.where(segment_ids > 0, _errors(actual, wanted), 0)
        if not error_BT.max() <= kernel_check.TOLERANCE:  # A NaN fails too.
            _, position = np.unravel_index(error_BT.argmax(), error_BT.shape)
            how_far = kernel_check.how_far(error_BT.max())
            return f"is wrong: {name} {how_far} at position {position}"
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
    attend, window = kernels.with_cap(kernel, problem.soft_cap), problem.window

    def one_replica(segment_ids: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *qkv, d_context = arrays
        context, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, segment_ids, window), *qkv)
        return [context, *pullback(jnp.asarray(d_context, context.dtype))]

    by_replica = (x[None] for x in (segment_ids, *arrays))
    results = kernel_check.on_one_device(job, jax.vmap(one_replica), *by_replica)
    return [np.asarray(x)[0].astype(np.float32) for x in results]


def _errors(actual_BTNH: np.ndarray, wanted_BTNH: np.ndarray) -> np.ndarray:
    size = lambda x: np.sqrt(np.einsum("btnh,btnh->bt", x, x))
    return kernel_check.relative(size(actual_BTNH - wanted_BTNH), size(wanted_BTNH))


CHECK = kernel_check.Check(
    subject="attention kernel",
    setting="ATTENTION_KERNEL",
    default="@PlatformAttention()",
    others="@CudnnAttention() or @BlockwiseAttention()",
    asked=lambda job: [(k, problem.on(job.shape)) for k, problem in job.experiment.model.attention],
    choose=kernels.choose,
    fault=lambda job, kernel, problem: fault_of(job, kernel, BlockwiseAttention(512), problem),
)

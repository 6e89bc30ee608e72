"""The trial of the experts' kernel: its three products, at the model's widths."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from paxlite.jobs import kernel_check
from paxlite.jobs.job import Job
from paxlite.layers.experts import kernels
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.kernels import Problem, TileLoop
from paxlite.trees import Tree

_ROWS = 384
# How many rows each of four experts has. The rest are unused, and hold NaN.
_LOADS = {
    "with an empty expert and unused rows": (131, 0, 1, 165),
    "with all the rows in one expert": (0, 0, _ROWS, 0),
    "with no rows in use": (0, 0, 0, 0),
}
_RESULTS = ("its result", "the rows' gradient", "the matrices' gradient")

_Norms = list[tuple[Tree, Tree]]  # For each result, row by row: its error's, and its own.


def fault_of(
    job: Job, kernel: GroupedKernel, reference: GroupedKernel, problem: Problem
) -> str | None:
    """How `kernel` departs from `reference` on one device, if it does."""
    compare = functools.partial(_compared, kernel, reference, problem)
    loads = np.array(list(_LOADS.values()), np.int32)
    try:
        found = jax.device_get(kernel_check.on_one_device(job, compare, loads))
    except Exception as error:  # Whatever a kernel, its compiler or the device can raise.
        return kernel_check.failure(error)
    return next(_departures(found), None)


def _departures(found: list[_Norms]) -> Iterator[str]:
    for each_way in found:
        for name, by_load in zip(_RESULTS, each_way, strict=True):
            for load, misses, norms in zip(_LOADS, *by_load, strict=True):
                error = kernel_check.relative(misses, norms).max()
                if not error <= kernel_check.TOLERANCE:  # A NaN fails too.
                    yield f"is wrong: {name} {kernel_check.how_far(error)}, {load}"


def _compared(
    kernel: GroupedKernel, reference: GroupedKernel, problem: Problem, loads: jax.Array
) -> list[_Norms]:
    """To the hidden width, and from it. The matrices are large, so they stay on the device."""

    def one_way(inputs: int, outputs: int, sizes_E: jax.Array) -> _Norms:
        shapes = (_ROWS, inputs), (_ROWS, outputs), (len(sizes_E), inputs, outputs)
        x, dy, w = (_noise(shape, seed, problem.dtype) for seed, shape in enumerate(shapes))
        is_used_R1 = jnp.arange(_ROWS)[:, None] < sizes_E.sum()
        spoilt = [jnp.where(is_used_R1, rows, jnp.nan) for rows in (x, dy)]
        actual = _products(kernel, sizes_E, *spoilt, w)
        with jax.default_matmul_precision("highest"):
            wanted = _products(reference, sizes_E, *(a.astype(jnp.float32) for a in (x, dy, w)))
        norm = functools.partial(jnp.linalg.norm, axis=-1)
        return [(norm(a - b), norm(b)) for a, b in zip(actual, wanted, strict=True)]

    widths = problem.model_dims, problem.hidden_dims
    return [jax.lax.map(functools.partial(one_way, *way), loads) for way in (widths, widths[::-1])]


def _products(kernel: GroupedKernel, sizes_E: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    x_RI, dy_RO, w_EIO = operands
    return [
        kernel.multiply(x_RI, w_EIO, sizes_E, transposed=False),
        kernel.multiply(dy_RO, w_EIO, sizes_E, transposed=True),
        kernel.weight_gradient(x_RI, dy_RO, sizes_E),
    ]


def _noise(shape: tuple[int, ...], seed: int, dtype: DTypeLike) -> jax.Array:
    """From XLA's own generator, which compiles many times faster than JAX's default."""
    return jax.random.uniform(jax.random.key(seed, impl="unsafe_rbg"), shape, dtype, -1, 1)


CHECK = kernel_check.Check(
    subject="experts' kernel",
    setting="Experts.kernel",
    default="@PlatformExperts()",
    others="@TileLoop()",
    asked=lambda job: job.experiment.model.grouped_products(job.shape.model),
    choose=kernels.choose,
    fault=lambda job, kernel, problem: fault_of(job, kernel, TileLoop(), problem),
)

"""Times one thing at a time on a stage's devices: a product, the kernel, a link.

Every process makes the same calls. Each figure is for one device, on the slowest process.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from paxlite.hardware import cluster, sharding
from paxlite.hardware.mesh import AXES
from paxlite.jobs.job import Job
from paxlite.layers.kernels import Kernel, Problem, with_cap
from paxlite.stages.runtime import Program
from paxlite.trees import Tree, TreeFunction

_EACH_DEVICE = PartitionSpec(AXES)  # Of the leading axis.
_MAX_TRIES = 200

Work = Callable[[], Tree]


def tries(works: Sequence[Work], patience: float) -> list[list[float]]:
    """Each work's seconds, in turn: 3 times after one to warm up, and more within `patience`."""

    def timed(work: Work) -> float:
        cluster.gather(None)  # All start together.
        started = time.perf_counter()
        jax.block_until_ready(work())
        return max(cluster.gather(time.perf_counter() - started).values())

    for work in works:
        timed(work)
    times: list[list[float]] = []
    while len(times) < 3 or (sum(map(sum, times)) < patience and len(times) < _MAX_TRIES):
        times.append([timed(work) for work in works])
    return times


def seconds(work: Work, patience: float) -> float:
    return statistics.median(taken for (taken,) in tries([work], patience))


class Probes:
    def __init__(self, job: Job) -> None:
        self._job, self._mesh = job, job.executor.meshes[0]
        is_cpu = job.local_device.platform == "cpu"
        self._matrix_side, self._message_bytes = (768, 2**22) if is_cpu else (8192, 2**27)

    def product_flops(self) -> float:
        side = self._matrix_side
        x = self._on_each_device((side, side), self._job.experiment.model.dtype)
        return 2 * side**3 / self._program_seconds(lambda x: x @ x, x)

    def attention_seconds(self, kernel: Kernel, problem: Problem) -> float:
        """For the job's batch, in both passes."""
        length, heads, kv_heads, width, dtype, window, soft_cap = problem
        attend = with_cap(kernel, soft_cap)
        rows = self._job.batch_size // self._mesh.shape["replica"]

        def noise(count: int) -> jax.Array:
            shape, axes = (rows, length, count, width), sharding.BY_HEADS
            return self._noise(shape, dtype, sharding.partition_spec(shape, axes, self._mesh.shape))

        def both_passes(*qkv: jax.Array) -> Tree:
            segment_ids = jnp.ones((rows, length), jnp.int32)
            context, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, segment_ids, window), *qkv)
            return pullback(context)

        return self._program_seconds(both_passes, noise(heads), noise(kv_heads), noise(kv_heads))

    def axis_bytes(self) -> dict[str, float]:
        speeds = {}
        for axis, ways in self._mesh.shape.items():
            if ways > 1:
                x = self._on_each_device((self._message_bytes // 4 // ways,), jnp.float32)
                gather = jax.shard_map(
                    functools.partial(jax.lax.all_gather, axis_name=axis, tiled=True),
                    in_specs=_EACH_DEVICE,
                    out_specs=_EACH_DEVICE,
                    check_vma=False,
                )
                received = self._message_bytes * (1 - 1 / ways)
                speeds[axis] = received / self._program_seconds(gather, x)
        return speeds

    def stage_bytes(self) -> float | None:
        """Over the slowest link from a stage to the next."""
        runtime, times = self._job.executor.runtime, []
        for stage in range(len(runtime.meshes) - 1):
            x = self._on_each_device((self._message_bytes // 4,), jnp.float32, stage)
            times.append(seconds(functools.partial(runtime.send, x, stage + 1), patience=0.2))
        return self._message_bytes / max(times) if times else None

    def host_bytes(self) -> float:
        place = functools.partial(jax.sharding.make_single_device_sharding, self._job.local_device)
        x = jax.device_put(np.ones(self._message_bytes // 4, np.float32), place())

        def there_and_back() -> jax.Array:
            on_host = jax.device_put(x, place(memory_kind="pinned_host"), may_alias=False)
            return jax.device_put(on_host, place(memory_kind="device"), may_alias=False)

        return 2 * self._message_bytes / seconds(there_and_back, patience=0.2)

    def _on_each_device(
        self, shape: tuple[int, ...], dtype: DTypeLike, stage: int = 0
    ) -> jax.Array:
        return self._noise((self._mesh.size, *shape), dtype, _EACH_DEVICE, stage)

    def _noise(
        self, shape: tuple[int, ...], dtype: DTypeLike, spec: PartitionSpec, stage: int = 0
    ) -> jax.Array:
        """Zeros would flatter a GPU, whose clock falls with the power that it draws."""
        where = NamedSharding(self._job.executor.meshes[stage], spec)

        @functools.cache
        def shard() -> np.ndarray:
            random = np.random.default_rng(0)
            return random.standard_normal(where.shard_shape(shape), np.float32).astype(dtype)

        return jax.make_array_from_callback(shape, where, lambda index: shard(), dtype)

    def _program_seconds(self, function: TreeFunction, *args: jax.Array) -> float:
        """On the first stage."""

        def probe(*args: jax.Array) -> Tree:
            return function(*args)

        runtime = self._job.executor.runtime
        program = Program(probe, self._job.executor.site("doctor", 0), None)
        return seconds(lambda: runtime.is_local(0) and runtime.call(program, *args), patience=1)

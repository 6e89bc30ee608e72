"""Checks the devices' parts one at a time: links, collectives, the kernels, and host memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from paxlite.errors import RunError
from paxlite.hardware.mesh import AXES
from paxlite.jobs import attention_check, experts_check
from paxlite.jobs.job import Job
from paxlite.jobs.kernel_check import Check, Outcome
from paxlite.layers import remat
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.kernels import TileLoop
from paxlite.policy import CheckpointPolicy
from paxlite.stages import links
from paxlite.stages.runtime import Program

_PLAIN_LENGTH = 384  # Three of the blockwise kernel's tiles. The plain formula is quadratic.
_PLAIN_WIDTH = 128  # Of the experts. The plain formula gives every row to every one.


def transfers(job: Job) -> str:
    runtime = job.executor.runtime
    if len(runtime.meshes) == 1:
        return "The run sends nothing between programs: it has one stage, or is 'spmd'."
    links.check(runtime, job.experiment.training.peer_timeout_seconds)
    count = len(links.neighbours(len(runtime.meshes)))
    return f"An array came through each of the {count} ways between neighbouring stages."


def collectives(job: Job) -> str:
    executor, spread = job.executor, PartitionSpec(*AXES)
    axes = [axis for axis, size in executor.meshes[0].shape.items() if size > 1]
    wrong = []
    for stage, mesh in enumerate(executor.meshes if axes else ()):

        def sums(x: jax.Array) -> list[jax.Array]:
            along_each = lambda own: [jax.lax.psum(own, axis) for axis in axes]
            return jax.shard_map(along_each, in_specs=spread, out_specs=spread, check_vma=False)(x)

        numbers = np.arange(mesh.size, dtype=np.int32).reshape(mesh.devices.shape)
        x = executor.runtime.from_host(numbers, stage, spread)
        program = Program(sums, executor.site("doctor", stage), x.sharding)
        for axis, found in zip(axes, executor.runtime.call(program, x), strict=True):
            expected = np.broadcast_to(numbers.sum(AXES.index(axis), keepdims=True), numbers.shape)
            shards = found.addressable_shards
            if not all(np.array_equal(shard.data, expected[shard.index]) for shard in shards):
                wrong.append(f"the {axis} axis of stage {stage}")
    if wrong:
        raise RunError(f"a sum is wrong over {', '.join(wrong)}. Check those devices' links.")
    if not axes:
        return "The run needs none: each stage has one device."
    return f"A sum is right over {' and '.join(axes)}, on every stage."


def attention(job: Job) -> str:
    lines = []
    for outcome in attention_check.CHECK.settle(job):
        short = outcome.problem._replace(length=min(outcome.problem.length, _PLAIN_LENGTH))
        if fault := attention_check.fault_of(job, BlockwiseAttention(), _plain_formula, short):
            raise RunError(f"the blockwise kernel {fault}. Try other devices, and report this.")
        rows = "packed rows" if job.experiment.data.packed else "rows"
        lines.append(_verdict(attention_check.CHECK, outcome, rows))
    return "\n".join(lines) or "The block has no Attention layer."


def experts(job: Job) -> str:
    lines = []
    for outcome in experts_check.CHECK.settle(job):
        narrow = outcome.problem._replace(model_dims=_PLAIN_WIDTH, hidden_dims=_PLAIN_WIDTH // 2)
        if fault := experts_check.fault_of(job, TileLoop(), _EveryExpert(), narrow):
            raise RunError(f"the tile_loop kernel {fault}. Try other devices, and report this.")
        lines.append(_verdict(experts_check.CHECK, outcome, "empty, uneven and full experts"))
    return "\n".join(lines)


def _verdict(check: Check, outcome: Outcome, inputs: str) -> str:
    faults, choice = "; ".join(outcome.faults), outcome.choice
    if faults and outcome.is_sound:
        raise RunError(
            f"{faults}. A run would go on with {choice.name}, which is slower. "
            'For the faster one, see that the driver suits what pip install ".[cuda]" brings.'
        )
    if faults:
        raise RunError(
            f"{faults}. A run would use it all the same, since the config names it. Mend it, or "
            f"set {check.setting} = {check.default}."
        )
    return f"{choice} agrees with the plain formula on {inputs}, forward and backward."


class _EveryExpert(GroupedKernel):
    """The grouped product's plain formula."""

    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        return jnp.einsum("eri,eio->ro", self._own(x_RI, sizes_E), w.mT if transposed else w)

    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        return jnp.einsum("eri,ro->eio", self._own(x_RI, sizes_E), dy_RO)

    def _own(self, x_RI: jax.Array, sizes_E: jax.Array) -> jax.Array:
        expert_R = (sizes_E.cumsum()[:, None] <= jnp.arange(len(x_RI))).sum(axis=0)
        return jax.nn.one_hot(expert_R, len(sizes_E), axis=0)[..., None] * x_RI


def _plain_formula(
    q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, window: int | None
) -> jax.Array:
    visible_BTT = jnp.tril(segment_ids[:, :, None] == segment_ids[:, None, :])
    visible_BTT = jnp.triu(visible_BTT, 1 - window) if window else visible_BTT
    return jax.nn.dot_product_attention(q, k, v, mask=visible_BTT[:, None], implementation="xla")


def offload(job: Job) -> str:
    """A layer's input must come out in host memory, leave the device, and come back unchanged."""
    device = job.local_device
    layer = remat.checkpoint(
        lambda _, x: x * x, CheckpointPolicy.OFFLOAD_LAYER_INPUT, fills_scan=False
    )
    jit = functools.partial(jax.jit, compiler_options=dict(job.compiler_options))
    forward = jit(lambda x: jax.vjp(lambda x: layer(None, x + 1).sum(), x)[1])
    backward = jit(lambda pullback: pullback(jnp.float32(1))[0])

    numbers = np.arange(2**22, dtype=np.float32) % 256
    x = jax.block_until_ready(jax.device_put(numbers, device))
    before = _bytes_in_use(device)
    pullback = jax.block_until_ready(forward(x))
    growth = _bytes_in_use(device) - before
    kinds = {leaf.sharding.memory_kind for leaf in jax.tree.leaves(pullback) if leaf.size == x.size}
    advice = "On these devices, use no OFFLOAD policy and no OFFLOAD_OPTIMIZER."
    if kinds != {"pinned_host"} or growth > x.nbytes / 2:
        raise RunError(
            f"an offloaded array of {x.nbytes:,} bytes lies in {sorted(kinds)}, and the device "
            f"holds {growth:,} bytes more for it. {advice}"
        )
    if not np.array_equal(backward(pullback), 2 * (numbers + 1)):
        raise RunError(f"an offloaded array came back changed. {advice}")
    if device.platform == "cpu":
        return "An offloaded array goes to pinned_host and back. On a CPU that is the same memory."
    return "An offloaded array leaves the device for pinned_host, and comes back unchanged."


def _bytes_in_use(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_in_use", 0)

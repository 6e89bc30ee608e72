"""Sends an array between stages, the way that a step will."""

import functools

import jax
import numpy as np
from jax.sharding import PartitionSpec

from paxlite.errors import RunError
from paxlite.hardware import cluster, deadline
from paxlite.stages.runtime import Runtime, device_errors

ADVICE = (
    "Stages on different hosts talk over ports of their own, or on GPUs over NCCL. Let the hosts "
    "reach one another on every port; on GPUs, NCCL_DEBUG=INFO shows which interface NCCL takes."
)


def neighbours(num_stages: int) -> list[tuple[int, int]]:
    """Each way between stages that follow one another. The first follows the last."""
    onward = [(stage, (stage + 1) % num_stages) for stage in range(num_stages)]
    both_ways = {*onward, *((there, here) for here, there in onward)}
    return sorted((here, there) for here, there in both_ways if here != there)


def check(runtime: Runtime, seconds: float) -> None:
    """A link that is down makes a step hang without a word, and only after all the compiling."""
    garbled = []
    for here, there in neighbours(len(runtime.meshes)):
        cluster.gather(None)  # So that the time is this link's, and not a wait for earlier ones.
        late = (
            f"a small array took over {seconds:g} seconds (PEER_TIMEOUT_SECONDS) from stage {here} "
            f"to stage {there}. {ADVICE}"
        )
        if not deadline.within(seconds, functools.partial(_arrives, runtime, here, there), late):
            garbled.append(f"from stage {here} to stage {there}")
    for links in cluster.gather(garbled or None).values():
        raise RunError(f"an array changed on its way {links[0]}. Check that link's hardware.")


def _arrives(runtime: Runtime, here: int, there: int) -> bool:
    numbers = np.arange(8, dtype=np.int32) + here
    with device_errors():
        sent = runtime.send(runtime.from_host(numbers, here, PartitionSpec()), there)
        shards = jax.block_until_ready(sent).addressable_shards
        return all(np.array_equal(shard.data, numbers) for shard in shards)

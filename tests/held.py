"""Measures what the devices hold through a real step, as an accelerator would hold it."""

import collections
import math

import jax

from paxlite.stages.copies import Copy, Direction
from paxlite.stages.executor import Step


def bytes_on(device, tree, memory_kind="device"):
    arrays = {id(x): x for x in jax.tree.leaves(tree)}.values()
    own = (x for x in arrays if device in x.devices() and x.sharding.memory_kind == memory_kind)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in own)


def peaks(executor, weights, batch, devices):
    """The most that each of `devices` holds at once, by its index and what it is held for.

    A moment is an action with the copies that run beside it. It holds what the action uses up, what
    it makes, what the action before is sending, and what is fetched for the next.
    """
    step, found = Step(executor, weights, executor.place(batch)), collections.Counter()
    now = lambda: {"activations": [*step.residuals.values()], "waiting": [*step.put_off.values()]}
    sending = {}
    for action in executor.order:
        stage, before = executor.stage_of[action.chunk], now()
        step.run(action)
        after = now()
        if not isinstance(action, Copy):
            earlier = [before, sending.pop(stage, {})]
        elif action.kind is Direction.OUT:
            kept = set(map(id, jax.tree.leaves(after)))
            sending[stage] = jax.tree.map(lambda x, kept=kept: None if id(x) in kept else x, before)
        held = {part: [after[part], [each.get(part) for each in earlier]] for part in after}
        for index, device in enumerate(devices):
            if device in executor.meshes[stage].devices:
                sizes = {part: bytes_on(device, tree) for part, tree in held.items()}
                sizes["both"] = bytes_on(device, held)
                sizes["host"] = bytes_on(device, held, "pinned_host")
                found |= collections.Counter({(index, part): n for part, n in sizes.items()})
    assert not (step.residuals or step.put_off or step.inbox)
    return found

"""Reduces a `STACK`, a tree of `Repeat` and `Pipeline`, to the macros that it is shorthand for."""

import math

from paxlite.errors import InputError
from paxlite.layers import Pipeline, Repeat
from paxlite.layers.stack import Stack, block_of, check_wrappers, depth, wrappers


def as_macros(stack: Stack) -> dict[str, object]:
    """A `Repeat` outside the `Pipeline` is passes through the stages; one inside is a chunk."""
    chain = wrappers(stack)
    pipelines = [wrapper for wrapper in chain if isinstance(wrapper, Pipeline)]
    if len(pipelines) > 1:
        raise InputError(f"STACK has {len(pipelines)} Pipelines, but the trainer runs one.")
    policies = check_wrappers(stack)
    outside = chain[: chain.index(pipelines[0])] if pipelines else []
    stages = pipelines[0].num_stages if pipelines else 1
    passes = math.prod(wrapper.size for wrapper in outside)

    macros: dict[str, object] = {
        "BLOCK": block_of(stack),
        "NUM_LAYERS": depth(stack),
        "NUM_STAGES": stages,
        "CHUNKS_PER_STAGE": passes,
        "LAYER_SPLIT": (depth(stack) // (stages * passes),) * (stages * passes),
    }
    if pipelines:
        macros["NUM_MICROBATCHES"] = pipelines[0].num_microbatches
    if policies:
        macros["CHECKPOINT_POLICY"] = policies
    scans = {wrapper.scan for wrapper in chain if isinstance(wrapper, Repeat)}
    if len(scans) > 1:
        raise InputError("the Repeats of STACK differ in scan. Give them all the same.")
    if scans:
        macros["USE_REPEATED_LAYER"] = scans.pop()
    return macros

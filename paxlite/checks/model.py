"""Checks the model, and how it is trained, by tracing them."""

from collections.abc import Callable

import flax.linen as nn

from paxlite.checkpoints import identity
from paxlite.checks import adapters, groups, optimizer, sharding
from paxlite.errors import InputError, blamed_on_input
from paxlite.experiment import Experiment
from paxlite.layers import remat
from paxlite.layers.loss import Z_LOSS
from paxlite.layers.traced import TracedBlock
from paxlite.stages import trainee

_BLOCKS = ("BLOCK", "FIRST_BLOCKS")

# What a module can say of itself.
_STATEMENTS: dict[str, tuple[Callable[[object], bool], str]] = {
    "product_weights": (
        lambda names: isinstance(names, tuple | list | set | frozenset),
        "an attribute or a property that lists names of weights, as in `('kernel',)`",
    ),
    "used_share": (
        lambda share: isinstance(share, int | float) and 0 < share <= 1,
        "an attribute or a property that gives a number above 0, and 1 at most",
    ),
    "mixing_flops": (callable, "a method that takes the rows' length and the width"),
}


def check(experiment: Experiment) -> None:
    """Traces the blocks and the optimizer, which may be the user's own code."""
    model, plain = experiment.model, experiment.model.without_adapters()
    for block in plain.distinct_blocks:
        _check_block(block, experiment)
    with blamed_on_input("tracing the embedding and the head", "NORM"):
        trainee.owners(plain)
    adapters.check(experiment)
    with blamed_on_input("describing the model for its checkpoints", *_BLOCKS):
        identity.describe(model)
    special = trainee.expert_weights(model)
    groups.check(experiment.optimizer, trainee.owners(model), special, bool(model.lora))
    optimizer.check(experiment.optimizer, trainee.trainable(model), special)

    blocks = " or ".join(dict.fromkeys(block.name for block in model.distinct_blocks))
    with blamed_on_input(f"tracing {blocks}'s gradient", *_BLOCKS):
        policies = [chunk.policy for chunk in experiment.layout.chunks]
    remat.check_names(policies, blocks, lambda: model.checkpoint_names(training=True))
    _check_offload(experiment)


def _check_block(block: TracedBlock, experiment: Experiment) -> None:
    with blamed_on_input(f"tracing {block.name}", *_BLOCKS):
        sown = block.sown_names
        block.checkpoint_names(training=True)
    if experiment.data.eval_files:
        doing = f"tracing {block.name} for evaluation, with deterministic=True"
        with blamed_on_input(doing, *_BLOCKS):
            block.checkpoint_names(training=False)
    sharding.check_axis_counts(block.shapes)
    for module in block.trace.owners.values():
        _check_statements(module)
    if experiment.model.z_loss and Z_LOSS in sown:
        raise InputError(
            f"{block.name} sows {Z_LOSS}, which is also the name of the loss that Z_LOSS adds. "
            "Sow it by another name.",
            "Z_LOSS",
            *_BLOCKS,
        )


def _check_statements(module: nn.Module) -> None:
    for name, (is_fit, wanted) in _STATEMENTS.items():
        if hasattr(module, name) and not is_fit(getattr(module, name)):
            raise InputError(f"{type(module).__name__}.{name} must be {wanted}.", *_BLOCKS)


def _check_offload(experiment: Experiment) -> None:
    offload, layout = experiment.optimizer.offload, experiment.layout
    if isinstance(offload, tuple) and not len(offload) == layout.num_meshes == layout.num_stages:
        raise InputError(
            f"OFFLOAD_OPTIMIZER is {list(offload)}, with NUM_STAGES {layout.num_stages}. Give "
            "True or False, or under any schedule but 'spmd', one of them for each stage.",
            "OFFLOAD_OPTIMIZER",
        )

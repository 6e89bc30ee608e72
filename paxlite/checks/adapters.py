"""Refuses settings for adapters that would have no effect."""

from paxlite.checks import groups
from paxlite.errors import InputError
from paxlite.experiment import Experiment

_WHICH = (
    "Adapters go on the projections of attention, of FeedForward and of shared experts, but not on "
    "routed experts, routers, the embedding or the head"
)


def check(experiment: Experiment) -> None:
    model = experiment.model
    if model.lora is None:
        without = {
            "LORA_ALPHA": model.lora_alpha is not None,
            "LORA_TARGETS": model.lora_targets is not None,
            "CHECKPOINT_BASE": experiment.checkpointing.with_base,
        }
        for macro, is_set in without.items():
            if is_set:
                raise InputError(
                    f"{macro} is set, but LORA_RANK is None. Set both or neither.", macro
                )
        return

    kernels = [path for layer in range(model.num_layers) for path in model.linears_at(layer)]
    if not kernels:
        raise InputError(
            f"LORA_RANK is {model.lora.rank}, but no block has a projection to adapt. {_WHICH}.",
            "LORA_RANK",
            "BLOCK",
        )
    if not model.lora.expressions:
        raise InputError("LORA_TARGETS is []. Give an expression, or None for all.", "LORA_TARGETS")
    for expression in model.lora.expressions:
        if not any(map(groups.compiled("LORA_TARGETS", expression).search, kernels)):
            one_of_each = {path.split("/", 2)[2]: path for path in reversed(kernels)}
            raise InputError(
                f"LORA_TARGETS has {expression!r}, which matches no weight that can take an "
                f"adapter. {_WHICH}. Those are {', '.join(sorted(one_of_each.values()))}, and the "
                "same in other layers.",
                "LORA_TARGETS",
            )

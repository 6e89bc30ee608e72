"""What the rules for the families' experts share."""

from collections.abc import Callable

from paxlite.huggingface.architecture import Architecture, Mixture
from paxlite.huggingface.fields import Config, Obstacle, checked, is_count


def counts(config: Config, name: str, alias: str) -> tuple[int, int]:
    """How many experts there are, by the field `name` or its alias, and how many a token takes."""
    name = alias if alias in config else name
    experts = checked(config, name, is_count)
    chosen = checked(config, "num_experts_per_tok", is_count)
    if chosen > experts:
        raise Obstacle("num_experts_per_tok", chosen, f"more than its {name}, {experts}")
    return experts, chosen


def placed(
    a: Architecture, config: Config, mixture: Mixture, has_experts: Callable[[int], bool]
) -> Architecture:
    """With `mixture` in some layers, at the width that the config gives an expert."""
    hidden = checked(config, "moe_intermediate_size", is_count)
    with_widths = a.by_layer("hidden", lambda i: hidden if has_experts(i) else a.blocks[i].hidden)
    return with_widths.by_layer("mixture", lambda i: mixture if has_experts(i) else None)


def widths(a: Architecture) -> Config:
    """Of a dense layer and of an expert. A config has both, even if the model lacks one."""
    by_kind = {bool(block.mixture): block.hidden for block in reversed(a.blocks)}
    return {
        "intermediate_size": by_kind.get(False, a.blocks[0].hidden),
        "moe_intermediate_size": by_kind.get(True, a.blocks[0].hidden),
    }


def nearest(a: Architecture) -> Mixture:
    """What to write for `a`. A config describes experts even if no layer has them."""
    return a.mixture or Mixture(num_experts=2, experts_per_token=1)

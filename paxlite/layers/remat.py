"""Applies a checkpoint policy to a layer, and checks that its names mean something there."""

from collections.abc import Callable, Iterable

import jax
from jax import checkpoint_policies
from jax.ad_checkpoint import checkpoint_name

from paxlite import jaxprs
from paxlite.errors import InputError, suggestion
from paxlite.policy import (
    CONTEXT_STATISTICS,
    EXPERT_CHOICES,
    FEED_FORWARD,
    LAYER_INPUT,
    CheckpointPolicy,
    Policy,
    PolicySpec,
    spec_of,
)
from paxlite.trees import Tree, Weights

Layer = Callable[[Weights, jax.Array], Tree]


def checkpoint(layer: Layer, policy: Policy, fills_scan: bool) -> Layer:
    """`layer`, keeping for its backward pass only its input and what `policy` allows."""
    if policy is CheckpointPolicy.SAVE_EVERYTHING:
        return layer

    def with_named_input(weights: Weights, x: jax.Array) -> Tree:
        return layer(weights, checkpoint_name(x, LAYER_INPUT))

    # Left to itself, XLA merges the recomputation with the forward pass, or does that of several
    # layers at once, and holds all their values. A scan of this layer alone already prevents both.
    return jax.checkpoint(with_named_input, policy=_jax_policy(policy), prevent_cse=not fills_scan)


def _jax_policy(policy: Policy) -> Callable[..., bool]:
    if policy is CheckpointPolicy.SAVE_DOT_ONLY:
        # Attention's product is its context. Without the name, each tile of logits would be kept.
        # The experts' products are no plain ones either.
        names = "context", CONTEXT_STATISTICS, *FEED_FORWARD, EXPERT_CHOICES
        return checkpoint_policies.save_from_both_policies(
            checkpoint_policies.dots_saveable, checkpoint_policies.save_only_these_names(*names)
        )
    spec = spec_of(policy)
    statistics = (CONTEXT_STATISTICS,) if "context" in spec.names else ()
    return checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=(*spec.names_which_can_be_saved, *statistics, EXPERT_CHOICES),
        names_which_can_be_offloaded=spec.names_which_can_be_offloaded,
        offload_src="device",
        offload_dst=spec.offload_dst,
    )


def names_in(layer: Layer, weights: Weights, x: jax.Array) -> frozenset[str]:
    """The checkpoint names in `layer`, those in the forward rule of a `custom_vjp` included."""
    traced = jax.make_jaxpr(lambda weights, x: jax.vjp(layer, weights, x)[0])(weights, x)
    named = (eqn for eqn, _ in jaxprs.equations(traced.jaxpr) if eqn.primitive.name == "name")
    names = {LAYER_INPUT, *(eqn.params["name"] for eqn in named)}
    return frozenset(names - {CONTEXT_STATISTICS, EXPERT_CHOICES})


def check_names(
    policies: Iterable[Policy], block: str, find_names: Callable[[], frozenset[str]]
) -> None:
    """Refuses a policy that would silently keep nothing, which is what JAX makes of a wrong name.

    A spec must match with every name. A built-in policy need only match with one.
    """
    by_names = [policy for policy in dict.fromkeys(policies) if spec_of(policy).names]
    known = find_names() if by_names else frozenset()
    for policy in by_names:
        unknown = sorted(spec_of(policy).names - known)
        if isinstance(policy, PolicySpec) and unknown:
            raise InputError(
                f"the checkpoint policy names {unknown[0]!r}, which {block} does not have."
                f"{suggestion(unknown[0], known)} Its names are {', '.join(sorted(known))}.",
                "CHECKPOINT_POLICY",
            )
        if not spec_of(policy).names & known:
            raise InputError(
                f"the checkpoint policy {policy} keeps {', '.join(unknown)}, but the names in "
                f"{block} are {', '.join(sorted(known))}. Choose a policy that needs no names "
                "(SAVE_EVERYTHING, SAVE_DOT_ONLY, SAVE_NOTHING, SAVE_ITERATION_INPUT, "
                "OFFLOAD_LAYER_INPUT), or name its values with jax.ad_checkpoint.checkpoint_name.",
                "CHECKPOINT_POLICY",
                "BLOCK",
            )


def suits(policy: Policy, names: frozenset[str]) -> bool:
    """Whether `check_names` takes `policy` for a block with these names."""
    try:
        check_names([policy], "", lambda: names)
    except InputError:
        return False
    return True

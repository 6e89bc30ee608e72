"""Checkpoint policies: what a layer keeps between its forward and its backward pass.

A policy is plain data. `paxlite/layers/remat.py` applies it.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Literal

from paxlite.errors import InputError


class CheckpointPolicy(enum.StrEnum):
    """The built-in policies. `docs/policies.md` says how to choose."""

    SAVE_EVERYTHING = enum.auto()
    SAVE_DOT_ONLY = enum.auto()
    SAVE_DOT_EXCEPT_LOGITS = enum.auto()
    SAVE_DOT_EXCEPT_LOGITS_FFN1 = enum.auto()
    SAVE_QKV_OUT_PROJ = enum.auto()
    SAVE_CONTEXT_AND_OUT_PROJ = enum.auto()
    SAVE_CONTEXT = enum.auto()
    SAVE_OUT_PROJ = enum.auto()
    SAVE_NOTHING = enum.auto()
    SAVE_ITERATION_INPUT = enum.auto()
    OFFLOAD_ATTENTION = enum.auto()
    OFFLOAD_FEED_FORWARD = enum.auto()
    OFFLOAD_DOTS = enum.auto()
    OFFLOAD_LAYER_INPUT = enum.auto()

    def __str__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    """A policy of your own, by the names that a layer gives with `checkpoint_name`.

    Whatever is not named is recomputed from the layer's input.
    """

    names_which_can_be_saved: tuple[str, ...] = ()
    names_which_can_be_offloaded: tuple[str, ...] = ()
    offload_dst: Literal["pinned_host"] = "pinned_host"

    def __post_init__(self) -> None:
        # Tuples keep a spec hashable, which a field of a Flax module must be.
        for field in ("names_which_can_be_saved", "names_which_can_be_offloaded"):
            names = getattr(self, field)
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(names))
        if both := set(self.names_which_can_be_saved) & set(self.names_which_can_be_offloaded):
            raise InputError(f"a policy both saves and offloads {sorted(both)}. Choose one.")

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.names_which_can_be_saved + self.names_which_can_be_offloaded)

    def __str__(self) -> str:
        kept = {"save": self.names_which_can_be_saved, "offload": self.names_which_can_be_offloaded}
        parts = [f"{verb} {', '.join(names)}" for verb, names in kept.items() if names]
        return "; ".join(parts) or "save nothing"


Policy = CheckpointPolicy | PolicySpec

LAYER_INPUT = "layer_input"
# Attention's log-sum-exp. It is kept whenever "context" is, but always on the device: it is small,
# and the TPU compiler fails on some scans that fetch such a thin array from the host.
CONTEXT_STATISTICS = "context_statistics"
# The experts that a router has chosen. Every policy keeps them: recomputed, a near tie could go the
# other way, and the products that were kept would then belong to other tokens.
EXPERT_CHOICES = "expert_choices"
_QKV = ("query_proj", "key_proj", "value_proj")
_ATTENTION = (*_QKV, "context", "out_proj")
FEED_FORWARD = ("ffn1", "ffn2")

# The members that go by names. The other four suit any module.
SPECS: dict[Policy, PolicySpec] = {
    CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS: PolicySpec(_ATTENTION + FEED_FORWARD),
    CheckpointPolicy.SAVE_DOT_EXCEPT_LOGITS_FFN1: PolicySpec((*_ATTENTION, "ffn2")),
    CheckpointPolicy.SAVE_QKV_OUT_PROJ: PolicySpec((*_QKV, "out_proj")),
    CheckpointPolicy.SAVE_CONTEXT_AND_OUT_PROJ: PolicySpec(("context", "out_proj")),
    CheckpointPolicy.SAVE_CONTEXT: PolicySpec(("context",)),
    CheckpointPolicy.SAVE_OUT_PROJ: PolicySpec(("out_proj",)),
    CheckpointPolicy.OFFLOAD_ATTENTION: PolicySpec((), _ATTENTION),
    CheckpointPolicy.OFFLOAD_FEED_FORWARD: PolicySpec((), FEED_FORWARD),
    CheckpointPolicy.OFFLOAD_DOTS: PolicySpec((), _ATTENTION + FEED_FORWARD),
    CheckpointPolicy.OFFLOAD_LAYER_INPUT: PolicySpec((), (LAYER_INPUT,)),
}


def spec_of(policy: Policy) -> PolicySpec:
    """The names that `policy` goes by; none for a member that needs none."""
    return policy if isinstance(policy, PolicySpec) else SPECS.get(policy, PolicySpec())


def offloads(policy: Policy) -> bool:
    return bool(spec_of(policy).names_which_can_be_offloaded)


def on_the_device(policy: Policy) -> Policy:
    """The policy that keeps the same values, and offloads none."""
    return PolicySpec(tuple(sorted(spec_of(policy).names))) if offloads(policy) else policy


def one_for_each_stage(
    policy: Policy | Sequence[Policy],
    num_stages: int,
    names: tuple[str, str] = ("checkpoint_policy", "num_stages"),
) -> tuple[Policy, ...]:
    """`policy` as a tuple of `num_stages` policies. `names` are what the user calls the two."""
    policies = tuple(policy) if isinstance(policy, list | tuple) else (policy,)
    if len(policies) not in (1, num_stages):
        raise InputError(
            f"{names[0]} lists {len(policies)} policies, but {names[1]} is {num_stages}. "
            "Give one policy, or one for each stage.",
            *filter(str.isupper, names),
        )
    for each in policies:
        if not isinstance(each, Policy):
            raise InputError(
                f"{each!r} is not a checkpoint policy. Give a member of paxlite.CheckpointPolicy, "
                "or a paxlite.PolicySpec."
            )
    return policies * (num_stages // len(policies))

"""Which experts each token goes to, with what weights; and how evenly that comes out.

Everything is worked out within a row, so it is the same however the batch is cut up.
"""

import fractions
from typing import Literal, NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from paxlite.errors import InputError
from paxlite.layers.linear import matrix_init
from paxlite.layers.sown import LOADS, LOSSES, METRICS
from paxlite.policy import EXPERT_CHOICES

Scoring = Literal["softmax", "sigmoid"]

_BIAS = "bias"
_TINY = 1e-20  # Added to a sum of scores, since a sigmoid's can all be rounded to zero.


class Choices(NamedTuple):
    expert_BTC: jax.Array  # The number of experts stands for none: padding, or a dropped choice.
    weight_BTC: jax.Array
    # With a capacity: how many earlier tokens of its row chose that expert, and the most it takes.
    rank_BTC: jax.Array | None = None
    most_in_a_row: int | None = None


class Router(nn.Module):
    """It computes in float32. `Experts` says what its settings mean.

    It sows the balance loss, the share of choices dropped, and each row's count for each expert.
    """

    num_experts: int
    experts_per_token: int
    scoring: Scoring
    renormalise: bool
    routed_scale: float
    num_groups: int
    groups_per_token: int
    capacity: float | None
    balance_loss: float
    bias_rate: float | None
    init_std: float

    product_weights = ()

    @nn.compact
    def __call__(self, x_BTD: jax.Array, is_real_BT: jax.Array) -> Choices:
        self._check()
        D, E = x_BTD.shape[-1], self.num_experts
        kernel_DE = self.param("kernel", matrix_init(self.init_std, "width", None), (D, E))
        logits_BTE = jnp.dot(x_BTD.astype(jnp.float32), kernel_DE, precision="highest")
        score = jax.nn.softmax if self.scoring == "softmax" else jax.nn.sigmoid
        scores_BTE = score(logits_BTE)

        bias_E = 0 if self.bias_rate is None else self.param(_BIAS, nn.initializers.zeros, (E,))
        best_BTC = self._best(jax.lax.stop_gradient(scores_BTE + bias_E))
        expert_BTC = checkpoint_name(jnp.where(is_real_BT[..., None], best_BTC, E), EXPERT_CHOICES)

        weight_BTC = _at(scores_BTE, expert_BTC)
        if self.renormalise:
            weight_BTC = _normalised(weight_BTC)
        choices = Choices(expert_BTC, weight_BTC * self.routed_scale)

        is_chosen_BTE = (expert_BTC[..., None] == jnp.arange(E)).any(axis=2)
        if self.capacity is not None:
            choices = self._within_capacity(choices, is_chosen_BTE, is_real_BT, self.capacity)

        counts_BE = is_chosen_BTE.sum(axis=1, dtype=jnp.float32)
        self.sow(LOADS, "counts", counts_BE)
        self.sow(METRICS, "dropped", (choices.expert_BTC != expert_BTC).mean(axis=-1))
        if self.balance_loss:
            unevenness_B = self._unevenness(scores_BTE, counts_BE, is_real_BT)
            self.sow(LOSSES, "balance", self.balance_loss * unevenness_B[:, None])
        return choices

    @nn.nowrap
    def _best(self, scores_BTE: jax.Array) -> jax.Array:
        if self.groups_per_token < self.num_groups:
            by_group = scores_BTE.reshape(*scores_BTE.shape[:2], self.num_groups, -1)
            two_best = _at(by_group, _top(by_group, min(2, by_group.shape[-1])))
            groups = _top(two_best.sum(axis=-1), self.groups_per_token)
            is_open = (groups[..., None] == jnp.arange(self.num_groups)).any(axis=2)
            scores_BTE = jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(scores_BTE.shape)
        return _top(scores_BTE, self.experts_per_token)

    @nn.nowrap
    def _within_capacity(
        self, choices: Choices, is_chosen_BTE: jax.Array, is_real_BT: jax.Array, capacity: float
    ) -> Choices:
        """Earlier positions win. The limits are whole numbers, which no device rounds otherwise."""
        share = fractions.Fraction(capacity).limit_denominator(10**6)
        share = min(share * self.experts_per_token / self.num_experts, fractions.Fraction(1))
        tokens = np.arange(is_real_BT.shape[1] + 1)
        limit_by_tokens = np.maximum(1, -(-tokens * share.numerator // share.denominator))
        limit_B = jnp.asarray(limit_by_tokens)[is_real_BT.sum(axis=1)]

        rank_BTC = _at(is_chosen_BTE.cumsum(axis=1) - 1, choices.expert_BTC)
        is_taken_BTC = rank_BTC < limit_B[:, None, None]
        expert_BTC = jnp.where(is_taken_BTC, choices.expert_BTC, self.num_experts)
        return Choices(expert_BTC, choices.weight_BTC, rank_BTC, int(limit_by_tokens[-1]))

    @nn.nowrap
    def _unevenness(
        self, scores_BTE: jax.Array, counts_BE: jax.Array, is_real_BT: jax.Array
    ) -> jax.Array:
        """For each row, the experts' loads over an even one, weighted by their mean probability."""
        tokens_B1 = jnp.maximum(is_real_BT.sum(axis=1, keepdims=True), 1)
        load_BE = counts_BE * self.num_experts / (self.experts_per_token * tokens_B1)
        probability_BTE = scores_BTE if self.scoring == "softmax" else _normalised(scores_BTE)
        mean_BE = probability_BTE.sum(axis=1, where=is_real_BT[..., None]) / tokens_B1
        return (load_BE * mean_BE).sum(axis=-1)

    @nn.nowrap
    def _check(self) -> None:
        experts, choices, groups = self.num_experts, self.experts_per_token, self.num_groups
        if self.scoring not in get_args(Scoring):
            raise InputError(
                f"Experts.scoring is {self.scoring!r}. Make it 'softmax' or 'sigmoid'.",
                "Experts.scoring",
            )
        if choices > experts:
            raise InputError(
                f"EXPERTS_PER_TOKEN is {choices}, but NUM_EXPERTS is only {experts}. A token "
                "chooses each expert once at most: choose fewer, or add experts.",
                "EXPERTS_PER_TOKEN",
                "NUM_EXPERTS",
            )
        if experts % groups:
            raise InputError(
                f"Experts.num_groups is {groups}, which does not divide NUM_EXPERTS, {experts}. "
                "Give each group the same number of experts.",
                "Experts.num_groups",
                "NUM_EXPERTS",
            )
        if self.groups_per_token > groups:
            raise InputError(
                f"Experts.groups_per_token is {self.groups_per_token}, but Experts.num_groups is "
                f"only {groups}. Cut the experts into more groups, or choose within fewer.",
                "Experts.groups_per_token",
                "Experts.num_groups",
            )
        fewest = -(-choices * groups // experts)
        if self.groups_per_token < fewest:
            raise InputError(
                f"Experts.groups_per_token is {self.groups_per_token}, but a token chooses "
                f"{choices} experts (EXPERTS_PER_TOKEN), and Experts.num_groups is {groups}, with "
                f"{experts // groups} in each. Give from {fewest} to {groups}, or None for all.",
                "Experts.groups_per_token",
                "Experts.num_groups",
                "EXPERTS_PER_TOKEN",
            )


def bias_name(router: str) -> str:
    """Among a block's weights, given the router's name there."""
    return f"{router}.{_BIAS}"


def _top(scores: jax.Array, count: int) -> jax.Array:
    """Where the highest lie along the last axis. Of equal ones, the first.

    `lax.top_k` would do, but for that XLA's CPU compiler gathers all the rows onto each device.
    """
    found = []
    for _ in range(count):
        found.append(scores.argmax(axis=-1))
        scores = jnp.where(found[-1][..., None] == jnp.arange(scores.shape[-1]), -jnp.inf, scores)
    return jnp.stack(found, axis=-1)


@jax.checkpoint  # Keeps the indices for the backward pass, not a mask for each.
def _at(values: jax.Array, indices: jax.Array) -> jax.Array:
    """`values` at `indices` along the last axis, and zero past its end."""
    is_there = indices[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_there, values[..., None, :], 0).sum(axis=-1)


def _normalised(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(axis=-1, keepdims=True) + _TINY)

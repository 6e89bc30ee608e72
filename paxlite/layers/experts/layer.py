"""`Experts`: several feed-forward layers, of which each token goes through a few."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from paxlite.errors import InputError, Natural, NonNegative, Positive, Size, SmallCount
from paxlite.hardware.sharding import from_stream, to_stream
from paxlite.layers.eight_bits import ProductDtype
from paxlite.layers.experts import dispatch, grouped, kernels
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.kernels import PlatformExperts, Problem
from paxlite.layers.experts.router import Router, Scoring
from paxlite.layers.experts.ways import Ways
from paxlite.layers.feed_forward import FeedForward
from paxlite.layers.linear import matrix_init


class Experts(nn.Module):
    """The weighted sum, for each token, of the experts that its router chooses.

    Padding goes to no expert. No row's result depends on another row.

    Attributes:
        expert: what each expert is like: its width, activation, gate and `product_dtype`.
        hidden_dims: one expert's width, in place of `expert`'s.
        scoring: what makes the router's logits into scores, of which the highest are chosen.
        renormalise: divide the chosen scores by their sum.
        routed_scale: then multiply them by this.
        num_groups: the experts are cut into this many groups of neighbours.
        groups_per_token: a token chooses within this many, those whose two best scores have the
            highest sums. None: all.
        shared_experts: how many more experts every token goes through, with a weight of 1.
        capacity: how many times its even share of a row's tokens an expert takes. None: all.
        balance_loss: the weight of the loss that it sows, which is that weight for an even router.
        bias_rate: gives the router a bias, which the trainer moves by this much after each step,
            away from the experts that were chosen most. None: no bias.
    """

    expert: FeedForward
    num_experts: SmallCount
    experts_per_token: SmallCount
    hidden_dims: Size | None = None
    scoring: Scoring = "softmax"
    renormalise: bool = True
    routed_scale: Positive = 1.0
    num_groups: SmallCount = 1
    groups_per_token: SmallCount | None = None
    shared_experts: Natural = 0
    capacity: Positive | None = None
    balance_loss: NonNegative = 0.0
    bias_rate: NonNegative | None = None
    kernel: GroupedKernel | PlatformExperts = PlatformExperts()

    not_the_model = ("capacity", "balance_loss", "bias_rate", "kernel")

    @property
    def expert_width(self) -> int:
        return self.hidden_dims or self.expert.hidden_dims

    @nn.nowrap
    def problem(self, model_dims: int, dtype: np.dtype, model_ways: int) -> Problem:
        """What it asks of its kernel, where the mesh's `model` axis has that size."""
        width = self.expert_width
        return Problem(model_dims, width if width % model_ways else width // model_ways, dtype)

    @nn.compact
    def __call__(self, x_BTD: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        self._check_expert()
        (B, T, D), E, F = x_BTD.shape, self.num_experts, self.expert_width
        is_real_BT = jnp.ones((B, T), bool) if segment_ids is None else segment_ids > 0
        whole_BTD = from_stream(x_BTD)
        choices = self._router()(whole_BTD, is_real_BT)

        ways = Ways.of(B, T, E, F)
        kernel = kernels.for_target(self.kernel, self.problem(D, x_BTD.dtype, ways.model))
        route = dispatch.route(choices, E, ways)
        x_RD = route.tokens_to_rows(whole_BTD)
        weight_R1 = route.choices_to_rows(choices.weight_BTC)

        def linear(name: str, x_RI: jax.Array, widens: bool) -> jax.Array:
            settings = self.expert.init_std, self.experts_per_token / E, self.expert.product_dtype
            module = ExpertLinear(E, D, F, widens, *settings, kernel, name=name)
            return module(x_RI, route.sizes_E, ways)

        # Weighted before the last product, whose result the backward pass then does not need.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def activate(weight_R1: jax.Array, first_RF: jax.Array, *up_RF: jax.Array) -> jax.Array:
            hidden_RF = math.prod(up_RF, start=self.expert.activation(first_RF))
            return (hidden_RF * weight_R1).astype(hidden_RF.dtype)

        names = ("gate", "up") if self.expert.gated else ("up",)
        widened = [checkpoint_name(linear(name, x_RD, widens=True), "ffn1") for name in names]
        y_BTD = route.rows_to_tokens(linear("down", activate(weight_R1, *widened), widens=False))
        y_BTD = checkpoint_name(to_stream(y_BTD), "ffn2")
        if self.shared_experts:
            y_BTD += self.expert.copy(name="shared", hidden_dims=self.shared_experts * F)(x_BTD)
        return y_BTD

    @nn.nowrap
    def _router(self) -> Router:
        return Router(
            num_experts=self.num_experts,
            experts_per_token=self.experts_per_token,
            scoring=self.scoring,
            renormalise=self.renormalise,
            routed_scale=self.routed_scale,
            num_groups=self.num_groups,
            groups_per_token=self.groups_per_token or self.num_groups,
            capacity=self.capacity,
            balance_loss=self.balance_loss,
            bias_rate=self.bias_rate,
            init_std=self.expert.init_std,
            name="router",
        )

    @nn.nowrap
    def _check_expert(self) -> None:
        if type(self.expert) is not FeedForward:
            raise InputError(
                f"Experts.expert is a {type(self.expert).__name__}, but the experts' kernels can "
                "only compute a FeedForward. Bind @FeedForward()."
            )
        if self.expert.use_bias:
            raise InputError(
                "FeedForward.use_bias is True, but experts have no biases. Set USE_BIAS = False; "
                "or to keep the other layers' biases, FeedForward.use_bias = False.",
                "USE_BIAS",
            )


class ExpertLinear(nn.Module):
    """A matrix for each expert, to the hidden width if it `widens`, and else from it."""

    num_experts: int
    model_dims: int
    hidden_dims: int
    widens: bool
    init_std: float
    used_share: float
    product_dtype: ProductDtype | None
    grouped_kernel: GroupedKernel

    product_weights = ("kernel",)

    @nn.compact
    def __call__(self, x_RI: jax.Array, sizes_E: jax.Array, ways: Ways) -> jax.Array:
        sides = [("expert_width", self.model_dims), ("hidden", self.hidden_dims)]
        axes, shape = zip(*(sides if self.widens else reversed(sides)), strict=True)
        init = matrix_init(self.init_std, "experts", *axes)
        w_EIO = self.param("kernel", init, (self.num_experts, *shape)).astype(x_RI.dtype)
        products = grouped.Products(self.grouped_kernel, ways, self.widens, self.product_dtype)
        return products(x_RI, w_EIO, sizes_E)

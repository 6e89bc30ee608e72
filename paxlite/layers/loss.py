"""What the head minimises, summed over slices of the positions so that all logits never exist."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from paxlite.layers.contract import Sums
from paxlite.trees import Tree, Weights

LOSS, TOKENS, Z_LOSS = "loss", "tokens", "losses/z"

Logits = Callable[[Weights, jax.Array], jax.Array]  # From the head's weights and x.
Slice = tuple[jax.Array, jax.Array, jax.Array]  # x, targets, and whether each target counts.


@dataclasses.dataclass(frozen=True)
class Objective:
    """For each counted target: the cross-entropy, plus `z_loss` times the squared log-sum-exp."""

    z_loss: float = 0.0

    @property
    def names(self) -> tuple[str, ...]:
        return (LOSS, TOKENS, Z_LOSS) if self.z_loss else (LOSS, TOKENS)

    def __call__(
        self, logits_BTV: jax.Array, targets_BT: jax.Array, counted_BT: jax.Array
    ) -> tuple[Sums, jax.Array]:
        """The sums, and the gradient, which takes fewer passes over the logits than JAX's."""
        targets, counted = targets_BT[..., None], counted_BT[..., None]
        peak = logits_BTV.max(axis=-1, keepdims=True)
        odds_BTV = jnp.exp(logits_BTV - peak)
        total = odds_BTV.sum(axis=-1, keepdims=True)
        log_total, scale = peak + jnp.log(total), 1 / total
        losses = log_total - jnp.take_along_axis(logits_BTV, targets, axis=-1, mode="clip")
        sums = {LOSS: losses.sum(where=counted), TOKENS: counted.sum(dtype=jnp.float32)}
        if self.z_loss:
            sums[Z_LOSS] = self.z_loss * jnp.square(log_total).sum(where=counted)
            scale *= 1 + 2 * self.z_loss * log_total
        is_target_BTV = jnp.arange(logits_BTV.shape[-1]) == targets
        return sums, jnp.where(counted, odds_BTV * scale - is_target_BTV, 0)

    def sums(self, logits: Logits, weights: Weights, inputs: Slice, slice_length: int) -> Sums:
        def add(sums: Sums, part: Slice) -> tuple[Sums, None]:
            x_BTD, *targets = part
            return jax.tree.map(jnp.add, sums, self(logits(weights, x_BTD), *targets)[0]), None

        return jax.lax.scan(add, self._no_sums(), _slices(inputs, slice_length))[0]

    def sums_and_gradients(
        self,
        logits: Logits,
        weights: Weights,
        inputs: Slice,
        slice_length: int,
        accumulator: Weights,
    ) -> tuple[Sums, jax.Array, Weights]:
        """The sums, the gradient by x, and `accumulator` plus the gradient by the weights.

        Each slice goes forward and backward at once, so its logits are neither kept nor recomputed.
        """

        def add(totals: Tree, part: Slice) -> tuple[Tree, jax.Array]:
            x_BTD, *targets = part
            logits_BTV, pullback = jax.vjp(logits, weights, x_BTD)
            sums, d_logits_BTV = self(logits_BTV, *targets)
            d_weights, dx_BTD = pullback(d_logits_BTV)
            return jax.tree.map(jnp.add, totals, (sums, d_weights)), dx_BTD

        start = (self._no_sums(), accumulator)
        (sums, accumulator), dx_nBtD = jax.lax.scan(add, start, _slices(inputs, slice_length))
        B, T, D = inputs[0].shape
        return sums, dx_nBtD.swapaxes(0, 1).reshape(B, -1, D)[:, :T], accumulator

    def _no_sums(self) -> Sums:
        return {name: jnp.float32(0) for name in self.names}


def _slices(inputs: Slice, slice_length: int) -> Slice:
    """`inputs` with a leading axis of equal slices. Targets added to fill the last do not count."""
    length = inputs[0].shape[1]
    count = -(-length // slice_length)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % count)] + [(0, 0)] * (x.ndim - 2), mode="constant")
        return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(cut, inputs)

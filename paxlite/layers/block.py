"""The decoder block. GPT, Llama and Gemma differ only in the parts that they pass in."""

import inspect

import flax.linen as nn
import jax

from paxlite.errors import Probability
from paxlite.layers.dropout import RowDropout


class DecoderBlock(nn.Module):
    """Attention, then feed-forward, each on a normed copy of `x` and added back to it.

    Attributes:
        feed_forward: is also given `segment_ids` if it declares them, as `Experts` does.
        post_norm: norms the output of each before it is added, as in Gemma.
    """

    norm: nn.Module
    attention: nn.Module
    feed_forward: nn.Module
    dropout_rate: Probability = 0.0
    post_norm: nn.Module | None = None

    not_the_model = ("dropout_rate",)

    @nn.compact
    def __call__(
        self,
        x_BTD: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        rows: jax.Array | None = None,
        deterministic: bool = True,
    ) -> jax.Array:
        def normed(norm: nn.Module | None, name: str, x_BTD: jax.Array) -> jax.Array:
            return x_BTD if norm is None else norm.copy(name=name)(x_BTD).astype(x_BTD.dtype)

        def dropout(y_BTD: jax.Array) -> jax.Array:
            return RowDropout(self.dropout_rate)(y_BTD, rows, deterministic)

        y_BTD = self.attention(normed(self.norm, "attention_norm", x_BTD), segment_ids, positions)
        x_BTD += dropout(normed(self.post_norm, "attention_post_norm", y_BTD))
        takes_ids = "segment_ids" in inspect.signature(self.feed_forward.__call__).parameters
        given = {"segment_ids": segment_ids} if takes_ids else {}
        y_BTD = self.feed_forward(normed(self.norm, "feed_forward_norm", x_BTD), **given)
        return x_BTD + dropout(normed(self.post_norm, "feed_forward_post_norm", y_BTD))

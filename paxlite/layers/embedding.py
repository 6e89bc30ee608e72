"""The two ends of a language model: from tokens to vectors, and from vectors to logits."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from paxlite.hardware.sharding import constrain
from paxlite.layers.linear import matrix_init, product

TABLE = "table"  # The weight that the two share when embeddings are tied.


class Embedding(nn.Module):
    vocab_size: int
    model_dims: int
    init_std: float
    positions: nn.Module | None
    scale: float

    @nn.compact
    def __call__(self, tokens_BT: jax.Array, positions_BT: jax.Array) -> jax.Array:
        shape = (self.vocab_size, self.model_dims)
        table_VD = self.param(TABLE, matrix_init(self.init_std, "vocab", "width"), shape)
        # FSDP gathers the table's width first, so that each device looks up its own rows only.
        tokens_BT = constrain(tokens_BT, "outer_batch", "row_positions")
        x_BTD = constrain(table_VD, "vocab", None)[tokens_BT]
        if self.scale != 1:
            x_BTD *= self.scale
        if self.positions is not None:
            x_BTD = self.positions(x_BTD, positions_BT)
        return constrain(x_BTD, "outer_batch", "stream_positions", None)


class Head(nn.Module):
    vocab_size: int
    init_std: float
    norm: nn.Module
    soft_cap: float | None

    product_weights = (TABLE,)

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        """Float32 logits."""
        shape = (self.vocab_size, x_BTD.shape[-1])
        table_VD = self.param(TABLE, matrix_init(self.init_std, "vocab", "width"), shape)
        x_BTD = constrain(x_BTD, "row_parts", None, None)
        operands = self.norm(x_BTD).astype(x_BTD.dtype), table_VD.astype(x_BTD.dtype)
        logits_BTV = product(*operands, jnp.float32, transposed=True)
        if self.soft_cap:
            logits_BTV = self.soft_cap * jnp.tanh(logits_BTV / self.soft_cap)
        return constrain(logits_BTV, "row_parts", None, "vocab")

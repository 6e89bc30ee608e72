"""The feed-forward layer, plain or gated."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name

from paxlite.errors import Positive, Size
from paxlite.hardware.sharding import constrain, from_stream, to_stream
from paxlite.layers.eight_bits import ProductDtype
from paxlite.layers.linear import Linear


class FeedForward(nn.Module):
    """`down(activation(up(x)))`, or if gated, `down(activation(gate(x)) * up(x))`."""

    hidden_dims: Size
    activation: Callable[[jax.Array], jax.Array] = jax.nn.gelu
    gated: bool = False
    use_bias: bool = False
    init_std: Positive = 0.02
    product_dtype: ProductDtype | None = None

    not_the_model = ("init_std", "product_dtype")

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        D, F = x_BTD.shape[-1], self.hidden_dims
        settings = self.use_bias, self.init_std, self.product_dtype
        x_BTD = from_stream(x_BTD)

        def widen(name: str) -> jax.Array:
            linear = Linear(D, F, ("width", "hidden"), *settings, name=name)
            y_BTF = constrain(linear(x_BTD), "batch", "row_positions", "hidden")
            return checkpoint_name(y_BTF, "ffn1")

        # Keeps its inputs for the backward pass, not the several arrays that it makes on the way.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def activate(first_BTF: jax.Array, *up_BTF: jax.Array) -> jax.Array:
            return math.prod(up_BTF, start=self.activation(first_BTF))

        hidden_BTF = activate(widen("gate"), widen("up")) if self.gated else activate(widen("up"))
        down = Linear(F, D, ("hidden", "width"), *settings, name="down")
        return checkpoint_name(to_stream(down(hidden_BTF)), "ffn2")

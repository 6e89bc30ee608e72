"""DeepSeek's attention, whose keys and values come from one narrow latent for each token.

In shapes, R is the width of a latent.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from paxlite.errors import Count, InputError, NonNegative, Positive, Size
from paxlite.hardware.sharding import BY_LENGTH, WITHIN_A_LAYER, constrain, from_stream
from paxlite.layers.attention import SelfAttention
from paxlite.layers.eight_bits import ProductDtype
from paxlite.layers.kernels import Kernel, PlatformAttention
from paxlite.layers.positions import Rotary, YarnScaling


class LatentAttention(SelfAttention):
    """Attention within each document of a row, computed in the dtype of its input.

    A query or a key is `plain_dims` that know no position, and then `rotary_dims` that are turned.
    All heads share the turned part of the key, which does not pass through the latent.

    Attributes:
        query_rank: the width of the queries' own latent. None: they come straight from the input.
        key_value_rank: the width of the latent of the keys and values.
        interleaved: the turned pairs are neighbours, where `Rotary` has them half a head apart.
        epsilon: of the RMSNorm on each latent.
    """

    num_heads: Count
    query_rank: Size | None = None
    key_value_rank: Size = 512
    plain_dims: Size = 128
    rotary_dims: Size = 64
    value_dims: Size = 128
    rotary: Rotary = Rotary()
    interleaved: bool = False
    epsilon: NonNegative = 1e-6
    init_std: Positive = 0.02
    kernel: Kernel = PlatformAttention()
    product_dtype: ProductDtype | None = None

    window = None
    soft_cap = None
    not_the_model = ("init_std", "kernel", "product_dtype")

    @nn.nowrap
    def head_shape(self, model_dims: int) -> tuple[int, int, int]:
        if self.rotary_dims % 2:
            raise InputError(
                "rotary positions turn pairs of dimensions, but LatentAttention.rotary_dims is "
                f"{self.rotary_dims}. Make it even."
            )
        return self.num_heads, self.num_heads, self.plain_dims + self.rotary_dims

    @nn.nowrap
    def value_width(self, model_dims: int) -> int:
        return self.value_dims

    @nn.compact
    def __call__(
        self,
        x_BTD: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        D = x_BTD.shape[-1]
        N, _, H = self.head_shape(D)
        x_BTD, positions = from_stream(x_BTD), self._positions(positions, x_BTD)

        if self.query_rank is None:
            q_BTNH = self._to_heads("query", x_BTD, H)
        else:
            latent_BTR = checkpoint_name(self._down("query", x_BTD, self.query_rank), "query_proj")
            q_BTNH = self._to_heads("query_up", self._normed("query", latent_BTR), H)
        q_plain, q_rotary = jnp.split(checkpoint_name(q_BTNH, "query_proj"), [self.plain_dims], -1)

        narrow = self._down("key_value", x_BTD, self.key_value_rank + self.rotary_dims)
        narrow = checkpoint_name(narrow, "key_proj")
        latent_BTR, k_rotary = jnp.split(narrow, [self.key_value_rank], -1)
        latent_BTR = self._normed("key_value", latent_BTR)
        wide = self._to_heads("key_value_up", latent_BTR, self.plain_dims + self.value_dims)
        k_plain, v_BTNH = jnp.split(wide, [self.plain_dims], -1)
        k_plain, v_BTNH = (
            checkpoint_name(k_plain, "key_proj"),
            checkpoint_name(v_BTNH, "value_proj"),
        )

        k_rotary = jnp.repeat(self._turned(k_rotary[:, :, None], positions), N, axis=2)
        q_BTNH = jnp.concatenate([q_plain, self._turned(q_rotary, positions)], axis=-1)
        k_BTNH = jnp.concatenate([k_plain, k_rotary], axis=-1)
        context_BTNH = self._attend(q_BTNH, k_BTNH, v_BTNH, segment_ids, self._scale(H))
        return self._out(context_BTNH, D, use_bias=False)

    @nn.nowrap
    def _down(self, name: str, x_BTD: jax.Array, width: int) -> jax.Array:
        """The `model` axis shares the product, and then gathers it, since every head reads all."""
        linear = self._linear(f"{name}_down", x_BTD.shape[-1], width, ("width", "hidden"))
        return constrain(linear(x_BTD), *WITHIN_A_LAYER)

    @nn.nowrap
    def _normed(self, name: str, latent_BTR: jax.Array) -> jax.Array:
        return nn.RMSNorm(self.epsilon, name=f"{name}_norm")(latent_BTR).astype(latent_BTR.dtype)

    @nn.nowrap
    def _to_heads(self, name: str, x_BTR: jax.Array, width: int) -> jax.Array:
        (B, T, R), N = x_BTR.shape, self.num_heads
        linear = self._linear(name, R, N * width, ("width", "heads"))
        return constrain(linear(x_BTR).reshape(B, T, N, width), *BY_LENGTH)

    @nn.nowrap
    def _turned(self, x_BTNH: jax.Array, positions: jax.Array) -> jax.Array:
        if self.interleaved:
            # Queries and keys are both left in this order, which their products do not notice.
            x_BTNH = x_BTNH.reshape(*x_BTNH.shape[:-1], -1, 2).mT.reshape(x_BTNH.shape)
        return self.rotary(x_BTNH, positions)

    @nn.nowrap
    def _scale(self, width: int) -> float:
        """YaRN's amplitude reaches only what is turned. `mscale_all_dim` is for the whole head."""
        scaling = self.rotary.scaling
        if isinstance(scaling, YarnScaling) and scaling.mscale_all_dim:
            return width**-0.5 * scaling.sharpening(scaling.mscale_all_dim) ** 2
        return width**-0.5

"""Causal self-attention, with grouped queries."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from paxlite.errors import Count, InputError, Positive, Size
from paxlite.hardware.sharding import BY_LENGTH, constrain, from_stream, to_stream
from paxlite.layers import context
from paxlite.layers.eight_bits import ProductDtype
from paxlite.layers.kernels import Kernel, PlatformAttention, Problem, with_cap
from paxlite.layers.linear import Linear, fused
from paxlite.layers.positions import Rotary


class SelfAttention(nn.Module):
    """What attention layers share: they differ only in how they make queries, keys and values.

    Each has the attributes `kernel`, `window`, `soft_cap`, `init_std` and `product_dtype`.
    """

    @nn.nowrap
    def head_shape(self, model_dims: int) -> tuple[int, int, int]:
        """N, K and H."""
        raise NotImplementedError

    @nn.nowrap
    def value_width(self, model_dims: int) -> int:
        return self.head_shape(model_dims)[-1]

    @nn.nowrap
    def problem(self, length: int, model_dims: int, dtype: np.dtype) -> Problem:
        """What it asks of its kernel."""
        heads, kv_heads, key_width = self.head_shape(model_dims)
        width = max(key_width, self.value_width(model_dims))
        return Problem(length, heads, kv_heads, width, dtype, self.window, self.soft_cap)

    @nn.nowrap
    def mixing_flops(self, length: int, model_dims: int) -> int:
        """For a token, forward, with the keys that it sees and their values."""
        heads, _, key_width = self.head_shape(model_dims)
        widths = key_width + self.value_width(model_dims)
        reach = min(self.window or length, length)
        return heads * widths * reach * (2 * length - reach) // length

    @nn.nowrap
    def _attend(
        self,
        q_BTNH: jax.Array,
        k_BTKH: jax.Array,
        v_BTKH: jax.Array,
        segment_ids: jax.Array | None,
        scale: float | None,
    ) -> jax.Array:
        """Each head's result. A kernel takes one width, so the narrower side is given zeros."""
        if segment_ids is None:
            segment_ids = jnp.ones(q_BTNH.shape[:2], jnp.int32)
        value_width = v_BTKH.shape[-1]
        H = max(k_BTKH.shape[-1], value_width)
        if scale is not None:
            # Every kernel divides by the root of H. Put into the queries, a scale holds for all.
            q_BTNH = (q_BTNH * np.float32(scale * H**0.5)).astype(q_BTNH.dtype)
        kernel = with_cap(self.kernel, self.soft_cap)

        def attend(*qkv: jax.Array) -> jax.Array:
            q, k, v = (_widened(x, H) for x in qkv)
            return kernel(q, k, v, segment_ids, self.window)[..., :value_width]

        return context.on_whole_rows(attend, q_BTNH, k_BTKH, v_BTKH)

    @nn.nowrap
    def _positions(self, given_BT: jax.Array | None, x_BTD: jax.Array) -> jax.Array:
        if given_BT is None:
            given_BT = jnp.broadcast_to(jnp.arange(x_BTD.shape[1]), x_BTD.shape[:2])
        return constrain(given_BT, "batch", "row_positions")

    @nn.nowrap
    def _linear(
        self, name: str, inputs: int, outputs: int, axes: tuple[str, str], use_bias: bool = False
    ) -> Linear:
        return Linear(inputs, outputs, axes, use_bias, self.init_std, self.product_dtype, name=name)

    @nn.nowrap
    def _out(self, context_BTNH: jax.Array, model_dims: int, use_bias: bool) -> jax.Array:
        B, T, N, H = context_BTNH.shape
        out = self._linear("out", N * H, model_dims, ("heads", "width"), use_bias)
        return checkpoint_name(to_stream(out(context_BTNH.reshape(B, T, N * H))), "out_proj")


def _widened(x_BTNH: jax.Array, width: int) -> jax.Array:
    missing = width - x_BTNH.shape[-1]
    return jnp.pad(x_BTNH, [(0, 0), (0, 0), (0, 0), (0, missing)]) if missing else x_BTNH


class Attention(SelfAttention):
    """Attention within each document of a row, computed in the dtype of its input.

    Attributes:
        num_heads: None fills the input's width with heads of `dims_per_head`.
        num_kv_heads: None gives as many as `num_heads`.
        dims_per_head: None shares the input's width among the heads.
        fused_qkv: join q, k and v for one product. They are separate weights either way.
        window: how many keys a query sees, its own included. None: all before it.
        qkv_bias: biases on q, k and v, even without `use_bias`.
        qk_norm: a norm over each head of the queries and of the keys, before rotary positions.
            True is `nn.RMSNorm()`.
        query_scale: what a query's product with a key is multiplied by. None: `H ** -0.5`.
        soft_cap: each scaled product `s` becomes `soft_cap * tanh(s / soft_cap)`.
        product_dtype: of the operands of the four projections. The kernel's are not rounded.
    """

    num_heads: Count | None
    num_kv_heads: Count | None = None
    dims_per_head: Size | None = None
    use_bias: bool = False
    init_std: Positive = 0.02
    fused_qkv: bool = False
    rotary: Rotary | None = None
    kernel: Kernel = PlatformAttention()
    window: Size | None = None
    qkv_bias: bool = False
    qk_norm: bool | nn.Module = False
    query_scale: Positive | None = None
    soft_cap: Positive | None = None
    product_dtype: ProductDtype | None = None

    not_the_model = (
        *("init_std", "fused_qkv", "kernel", "product_dtype"),
        # Any of these may be None, so a checkpoint records `head_shape` in their place.
        *("num_heads", "num_kv_heads", "dims_per_head"),
    )

    @nn.nowrap
    def head_shape(self, model_dims: int) -> tuple[int, int, int]:
        given = self.num_heads or self.dims_per_head
        if not given or (not (self.num_heads and self.dims_per_head) and model_dims % given):
            raise InputError(
                f"MODEL_DIMS is {model_dims}, NUM_HEADS is {self.num_heads} and DIMS_PER_HEAD is "
                f"{self.dims_per_head}. Give one of the last two that divides the first, or both.",
                "MODEL_DIMS",
                "NUM_HEADS",
                "DIMS_PER_HEAD",
            )
        heads = self.num_heads or model_dims // given
        kv_heads, width = self.num_kv_heads or heads, self.dims_per_head or model_dims // heads
        if heads % kv_heads:
            raise InputError(
                f"NUM_HEADS is {heads}, which is no multiple of NUM_KV_HEADS, {kv_heads}. "
                "Give each key/value head the same number of query heads.",
                "NUM_HEADS",
                "NUM_KV_HEADS",
            )
        if self.rotary and width % 2:
            raise InputError(
                f"rotary positions turn pairs of dimensions, but a head has {width}. "
                "Make DIMS_PER_HEAD even.",
                *(["DIMS_PER_HEAD"] if self.dims_per_head else ["MODEL_DIMS", "NUM_HEADS"]),
            )
        return heads, kv_heads, width

    @nn.compact
    def __call__(
        self,
        x_BTD: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        B, T, D = x_BTD.shape
        N, K, H = self.head_shape(D)
        x_BTD, positions = from_stream(x_BTD), self._positions(positions, x_BTD)

        has_bias = self.use_bias or self.qkv_bias
        linears = [
            self._linear(name, D, heads * H, ("width", "heads"), has_bias)
            for name, heads in (("query", N), ("key", K), ("value", K))
        ]
        qkv = fused(linears, x_BTD, K) if self.fused_qkv else [f(x_BTD) for f in linears]
        q_BTNH, k_BTKH, v_BTKH = (
            constrain(checkpoint_name(y, f"{linear.name}_proj").reshape(B, T, -1, H), *BY_LENGTH)
            for linear, y in zip(linears, qkv, strict=True)
        )
        if self.qk_norm:
            norm = self.qk_norm if isinstance(self.qk_norm, nn.Module) else nn.RMSNorm(parent=None)
            q_BTNH = norm.copy(name="query_norm")(q_BTNH).astype(q_BTNH.dtype)
            k_BTKH = norm.copy(name="key_norm")(k_BTKH).astype(k_BTKH.dtype)
        if self.rotary:
            q_BTNH, k_BTKH = self.rotary(q_BTNH, positions), self.rotary(k_BTKH, positions)
        context_BTNH = self._attend(q_BTNH, k_BTKH, v_BTKH, segment_ids, self.query_scale)
        return self._out(context_BTNH, D, self.use_bias)

"""The projection that every layer is made of."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from paxlite.hardware.sharding import WITHIN_A_LAYER, constrain
from paxlite.layers import eight_bits, lora
from paxlite.layers.derivatives import Arrays, with_backward
from paxlite.layers.eight_bits import ProductDtype


def matrix_init(std: float, *axes: str | None) -> nn.initializers.Initializer:
    """Normal weights that carry the logical axis names of `paxlite/hardware/sharding.py`."""
    return nn.with_logical_partitioning(nn.initializers.normal(std), axes)


def product(
    x: jax.Array,
    matrix: jax.Array,
    dtype: DTypeLike,
    transposed: bool = False,
    product_dtype: ProductDtype | None = None,
) -> jax.Array:
    """`x @ matrix`, or `x @ matrix.T`, as `dtype`. `product_dtype` is the operands' in both passes.

    For the matrix's gradient, XLA on CPU transposes the left operand, slowly if it has yet to be
    computed. JAX's own rule always puts the result's gradient there. This puts the narrower one.
    """

    def tensordot(a: jax.Array, b: jax.Array, axes: list[list[int]], dtype: DTypeLike) -> jax.Array:
        if product_dtype:
            return eight_bits.tensordot(a, b, axes, product_dtype, dtype)
        return jnp.tensordot(a, b, axes, preferred_element_type=dtype)

    def multiply(x: jax.Array, matrix: jax.Array, dtype: DTypeLike, transposed: bool) -> jax.Array:
        # On a CPU, XLA would else make a transposed copy of the matrix. But rows that are cut along
        # their length cannot be joined without gathering them.
        is_cut = jax.sharding.get_abstract_mesh().shape.get("context", 1) > 1
        rows = x if is_cut else x.reshape(-1, x.shape[-1])
        y = tensordot(rows, matrix, [[rows.ndim - 1], [int(transposed)]], dtype)
        return y.reshape(*x.shape[:-1], -1)

    def forward(x: jax.Array, matrix: jax.Array) -> tuple[jax.Array, Arrays]:
        return multiply(x, matrix, dtype, transposed), ()

    def backward(operands: Arrays, dy: jax.Array) -> Arrays:
        x, matrix = operands
        dy = dy.astype(x.dtype)
        narrow, wide = (x, dy) if x.shape[-1] <= dy.shape[-1] else (dy, x)
        d_matrix = tensordot(narrow, wide, [list(range(x.ndim - 1))] * 2, x.dtype)
        d_matrix = d_matrix.T if (narrow is x) == transposed else d_matrix
        return multiply(dy, matrix, x.dtype, not transposed), d_matrix

    exact = functools.partial(product, dtype=dtype, transposed=transposed)
    return with_backward(forward, backward, exact if product_dtype else None)(x, matrix)


class Linear(nn.Module):
    """`x @ kernel + bias`, with float32 weights, computed in the dtype of `x`.

    If its weights include an adapter, `x @ lora_a @ lora_b` is added.
    """

    input_dims: int
    output_dims: int
    axes: tuple[str, str]
    use_bias: bool
    init_std: float
    product_dtype: ProductDtype | None

    product_weights = (lora.KERNEL,)

    def setup(self) -> None:
        shape = (self.input_dims, self.output_dims)
        self.kernel = self.param(lora.KERNEL, matrix_init(self.init_std, *self.axes), shape)
        zeros: Any = nn.with_logical_partitioning(nn.initializers.zeros, self.axes[1:])
        self.bias = self.param("bias", zeros, shape[1:]) if self.use_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.finish(x, _by_kernel(x, self.kernel, self.product_dtype))

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Adds the adapter's product and the bias to `y`, which is `x @ kernel`."""
        if self.has_variable("params", lora.A):
            narrow = _by_kernel(x, self.get_variable("params", lora.A), None)
            narrow = constrain(narrow, *WITHIN_A_LAYER)
            y += _by_kernel(narrow, self.get_variable("params", lora.B), None)
        # Added in float32, so that the bias's gradient is summed in float32.
        return y if self.bias is None else (y + self.bias).astype(y.dtype)


def fused(linears: Sequence[Linear], x: jax.Array, groups: int) -> list[jax.Array]:
    """`[linear(x) for linear in linears]`, as one product.

    The kernels are joined group by group, so that each shard of the `model` axis joins its own.
    """

    @jax.checkpoint  # Keeps the kernels for the backward pass, not a joined copy of them.
    def all_at_once(x: jax.Array, kernels: list[jax.Array]) -> jax.Array:
        joined = jnp.concatenate([k.reshape(len(k), groups, -1) for k in kernels], axis=-1)
        return _by_kernel(x, joined.reshape(len(joined), -1), product_dtype)

    product_dtype, rows = linears[0].product_dtype, x.shape[:-1]
    y = all_at_once(x, [linear.kernel for linear in linears]).reshape(*rows, groups, -1)
    widths = [linear.output_dims // groups for linear in linears]
    parts = jax.lax.split(y, widths, axis=y.ndim - 1)
    return [
        linear.finish(x, part.reshape(*rows, -1))
        for linear, part in zip(linears, parts, strict=True)
    ]


def _by_kernel(x: jax.Array, kernel: jax.Array, product_dtype: ProductDtype | None) -> jax.Array:
    return product(x, kernel.astype(x.dtype), x.dtype, product_dtype=product_dtype)

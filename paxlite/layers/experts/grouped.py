"""The grouped product: rows that are sorted by expert, each times its own expert's matrix.

It is a primitive, which becomes a kernel only as its program is compiled. So the policies, the
split of a backward pass and the planner see one product, whatever the kernel is made of.
"""

import abc
import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from paxlite import jaxprs
from paxlite.hardware.sharding import on_each_device
from paxlite.jaxprs import Aval
from paxlite.layers import eight_bits
from paxlite.layers.derivatives import Arrays, mapped_axis_first, with_backward
from paxlite.layers.eight_bits import ProductDtype, Scaled
from paxlite.layers.experts.ways import Ways
from paxlite.trees import Tree


class GroupedKernel(abc.ABC):
    """Works on one device. The first `sizes_E[0]` rows are the first expert's, and so on.

    An expert may have no rows. Rows past the last expert's count for nothing, and give zeros.
    Results have the operands' dtype, and are summed in float32. From eight bits, they are the sums.
    """

    name: ClassVar[str]
    takes_eight_bits: ClassVar[bool] = True

    @abc.abstractmethod
    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        """`[R, O]`. `w` is `[E, I, O]`, or if `transposed`, `[E, O, I]`."""

    @abc.abstractmethod
    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        """`[E, I, O]`: for each expert, `x.T @ dy` over its own rows."""


@dataclasses.dataclass(frozen=True)
class Products:
    """Each device's own rows, by its own part of the matrices.

    The `model` axis splits their outputs if the product `widens`, and else their inputs.
    """

    kernel: GroupedKernel
    ways: Ways
    widens: bool
    product_dtype: ProductDtype | None

    def __call__(self, x_RI: jax.Array, w_EIO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        own, hidden = self.ways.by_device, self.ways.axes("model")
        sides = (None, hidden) if self.widens else (hidden, None)
        matrices = PartitionSpec(self.ways.axes("expert"), *sides)
        by_tokens = PartitionSpec(self.ways.axes("data", "context"), *matrices)

        def forward(x: jax.Array, w: jax.Array, sizes: jax.Array) -> tuple[jax.Array, Arrays]:
            return on_each_device(self._y, (own, matrices, own), own)(x, w, sizes), ()

        def backward(operands: Arrays, dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
            """Two calls, so that a zero-bubble schedule can put the second off."""
            x, w, sizes = operands
            dx = on_each_device(self._dx, (own, matrices, own), own)(dy, w, sizes)
            dw = on_each_device(self._dw, (own, own, own), by_tokens)(x, dy, sizes)
            return dx, dw.sum(axis=0), None

        exact = dataclasses.replace(self, product_dtype=None) if self.product_dtype else None
        return with_backward(forward, backward, exact)(x_RI, w_EIO, sizes_E)

    def _y(self, x_RI: jax.Array, w_EIO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        if not self.product_dtype:
            return _bind(self.kernel, "y", x_RI, w_EIO, sizes_E)
        x, w = (self._rounded(array, 1, is_hidden=not self.widens) for array in (x_RI, w_EIO))
        sums_RO = _bind(self.kernel, "y", x.values, w.values, sizes_E)
        return _scaled_rows(sums_RO, x, w, sizes_E).astype(x_RI.dtype)

    def _dx(self, dy_RO: jax.Array, w_EIO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        if not self.product_dtype:
            return _bind(self.kernel, "x", w_EIO, dy_RO, sizes_E)
        dy, w = (self._rounded(array, -1, is_hidden=self.widens) for array in (dy_RO, w_EIO))
        sums_RI = _bind(self.kernel, "x", w.values, dy.values, sizes_E)
        return _scaled_rows(sums_RI, dy, w, sizes_E).astype(dy_RO.dtype)

    def _dw(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        """With a leading axis for the devices that have other tokens."""
        if not self.product_dtype:
            return _bind(self.kernel, "w", x_RI, dy_RO, sizes_E)[None]
        x, dy = (self._rounded(rows, 0, is_hidden=False) for rows in (x_RI, dy_RO))
        sums_EIO = _bind(self.kernel, "w", x.values, dy.values, sizes_E)
        return (sums_EIO * x.scale[:, None] * dy.scale).astype(x_RI.dtype)[None]

    def _rounded(self, array: jax.Array, summed: int, is_hidden: bool) -> Scaled:
        """`is_hidden` says whether the summed axis is the one that `model` splits."""
        assert self.product_dtype
        is_native = eight_bits.target_has(self.product_dtype)
        if is_native and not self.kernel.takes_eight_bits:
            reason = f"the experts' kernel, {self.kernel.name}, has no such products"
            eight_bits.warn_of_no_gain(self.product_dtype, reason)
            is_native = False
        split_over = "model" if is_hidden and self.ways.model > 1 else None
        return eight_bits.rounded(array, [summed], self.product_dtype, is_native, split_over)


def _scaled_rows(sums: jax.Array, rows: Scaled, w: Scaled, sizes_E: jax.Array) -> jax.Array:
    """Each row by its own scale, and by those of its expert's matrix."""
    by_row = jnp.repeat(w.scale, sizes_E, axis=0, total_repeat_length=len(sums))
    return sums * rows.scale[:, None] * by_row


# Of the three arrays in `y = x @ w` or their gradients, it is given two, in this order, and the
# sizes. It `gives` the third. So its transposes are the same primitive. All may have more axes in
# front, from `vmap`. Were those taken off outside it, W would hold a copy of what B has already.
Side = Literal["x", "w", "y"]
_SIDES: tuple[Side, ...] = ("x", "w", "y")
_product_p = Primitive(jaxprs.GROUPED_PRODUCT)


def _given(gives: Side) -> list[Side]:
    return [side for side in _SIDES if side != gives]


def _bind(kernel: GroupedKernel, gives: Side, *operands: jax.Array) -> jax.Array:
    return _product_p.bind(*operands, kernel=kernel, gives=gives)


def _run(
    a: jax.Array, b: jax.Array, sizes_E: jax.Array, *, kernel: GroupedKernel, gives: Side
) -> jax.Array:
    if sizes_E.ndim > 1:  # One at a time. In the trainer, a device has just one.
        one = lambda operands: _run(*operands, kernel=kernel, gives=gives)
        if len(sizes_E) == 1:
            # Else XLA would compute rows twice: as a residual, and again without this axis.
            # Weights get no barrier, since a GPU would then copy them out of a scan's stack.
            given = zip(_given(gives), (a, b), strict=True)
            a, b = (x if side == "w" else jax.lax.optimization_barrier(x) for side, x in given)
            return one((a[0], b[0], sizes_E[0]))[None]
        return jax.lax.map(one, (a, b, sizes_E))
    if gives == "y":
        return kernel.multiply(a, b, sizes_E, transposed=False)
    if gives == "x":
        return kernel.multiply(b, a, sizes_E, transposed=True)
    return kernel.weight_gradient(a, b, sizes_E)


def _result_type(a: Aval, b: Aval, sizes_E: Aval, *, kernel: GroupedKernel, gives: Side) -> Aval:
    dtype = eight_bits.sums_dtype(a.dtype)
    if gives == "y":
        return a.update(shape=(*a.shape[:-1], b.shape[-1]), dtype=dtype)
    if gives == "x":
        return b.update(shape=(*b.shape[:-1], a.shape[-2]), dtype=dtype)
    return jax.core.ShapedArray((*sizes_E.shape, a.shape[-1], b.shape[-1]), dtype)


def _transpose(
    d_result: Tree, *operands: Tree, kernel: GroupedKernel, gives: Side
) -> list[jax.Array | None]:
    *pair, sizes_E = operands
    given = dict(zip(_given(gives), pair, strict=True))
    known = given | {gives: ad.instantiate_zeros(d_result)}

    def gradient(side: Side) -> jax.Array:
        return _bind(kernel, side, *(known[other] for other in _given(side)), sizes_E)

    return [gradient(s) if ad.is_undefined_primal(x) else None for s, x in given.items()] + [None]


def _batch(
    operands: Arrays, axes: tuple[int | None, ...], **parameters: object
) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return _product_p.bind(*mapped_axis_first(operands, axes, size), **parameters), 0


_product_p.def_impl(jax.jit(_run, static_argnames=("kernel", "gives")))
_product_p.def_abstract_eval(_result_type)
mlir.register_lowering(_product_p, mlir.lower_fun(_run, multiple_results=False))
ad.defjvp(
    _product_p,
    lambda da, a, b, sizes, **parameters: _product_p.bind(da, b, sizes, **parameters),
    lambda db, a, b, sizes, **parameters: _product_p.bind(a, db, sizes, **parameters),
    None,
)
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch

"""The grouped product: rows that are sorted by expert, each times its own expert's matrix.

It is a primitive, which becomes a kernel only as its program is compiled. So the policies, the
split of a backward pass and the planner see one product, whatever the kernel is made of.
"""

import abc
import functools
from typing import Any, Literal

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from paxlite import jaxprs
from paxlite.layers.derivatives import Arrays, mapped_axis_first, with_backward
from paxlite.layers.experts.ways import Ways, on_each_device


class GroupedKernel(abc.ABC):
    """Works on one device. The first `sizes_E[0]` rows are the first expert's, and so on.

    An expert may have no rows. Rows past the last expert's count for nothing, and give zeros.
    Results have the operands' dtype, and are summed in float32.
    """

    @abc.abstractmethod
    def multiply(
        self, x_RI: jax.Array, w: jax.Array, sizes_E: jax.Array, transposed: bool
    ) -> jax.Array:
        """`[R, O]`. `w` is `[E, I, O]`, or if `transposed`, `[E, O, I]`."""

    @abc.abstractmethod
    def weight_gradient(self, x_RI: jax.Array, dy_RO: jax.Array, sizes_E: jax.Array) -> jax.Array:
        """`[E, I, O]`: for each expert, `x.T @ dy` over its own rows."""


def product(
    kernel: GroupedKernel,
    ways: Ways,
    widens: bool,
    x_RI: jax.Array,
    w_EIO: jax.Array,
    sizes_E: jax.Array,
) -> jax.Array:
    """Each device's own rows, by its own part of the matrices.

    The `model` axis splits their outputs if the product `widens`, and else their inputs.
    """
    own, hidden = ways.by_device, ways.axes("model")
    matrices = PartitionSpec(ways.axes("expert"), *((None, hidden) if widens else (hidden, None)))
    by_data = PartitionSpec(ways.axes("data"), *matrices)
    y, dx, dw = (functools.partial(_bind, kernel, gives) for gives in ("y", "x", "w"))

    def forward(x: jax.Array, w: jax.Array, sizes: jax.Array) -> tuple[jax.Array, Arrays]:
        return on_each_device(y, (own, matrices, own), own)(x, w, sizes), ()

    def backward(operands: Arrays, dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        """Two calls, so that a zero-bubble schedule can put the second off."""
        x, w, sizes = operands
        d_x = on_each_device(dx, (matrices, own, own), own)(w, dy, sizes)
        d_w = on_each_device(lambda *a: dw(*a)[None], (own, own, own), by_data)(x, dy, sizes)
        return d_x, d_w.sum(axis=0), None

    return with_backward(forward, backward)(x_RI, w_EIO, sizes_E)


# Of the three arrays in `y = x @ w` or their gradients, it is given two, in this order, and the
# sizes. It `gives` the third. So its transposes are the same primitive. All may have more axes in
# front, from `vmap`. Were those taken off outside it, W would hold a copy of what B has already.
Side = Literal["x", "w", "y"]
_SIDES: tuple[Side, ...] = ("x", "w", "y")
_product_p = Primitive(jaxprs.GROUPED_PRODUCT)


def _bind(kernel: GroupedKernel, gives: Side, *operands: jax.Array) -> jax.Array:
    return _product_p.bind(*operands, kernel=kernel, gives=gives)


def _run(
    a: jax.Array, b: jax.Array, sizes_E: jax.Array, *, kernel: GroupedKernel, gives: Side
) -> jax.Array:
    if sizes_E.ndim > 1:  # One at a time. In the trainer, a device has just one.
        one = lambda operands: _run(*operands, kernel=kernel, gives=gives)
        if len(sizes_E) == 1:
            return one((a[0], b[0], sizes_E[0]))[None]
        return jax.lax.map(one, (a, b, sizes_E))
    if gives == "y":
        return kernel.multiply(a, b, sizes_E, transposed=False)
    if gives == "x":
        return kernel.multiply(b, a, sizes_E, transposed=True)
    return kernel.weight_gradient(a, b, sizes_E)


def _result_type(a: Any, b: Any, sizes_E: Any, *, kernel: GroupedKernel, gives: Side) -> Any:
    if gives == "y":
        return a.update(shape=(*a.shape[:-1], b.shape[-1]))
    if gives == "x":
        return b.update(shape=(*b.shape[:-1], a.shape[-2]))
    return jax.core.ShapedArray((*sizes_E.shape, a.shape[-1], b.shape[-1]), a.dtype)


def _transpose(d_result: Any, *operands: Any, kernel: GroupedKernel, gives: Side) -> list[Any]:
    *pair, sizes_E = operands
    given = dict(zip((side for side in _SIDES if side != gives), pair, strict=True))
    known = given | {gives: ad.instantiate_zeros(d_result)}

    def gradient(side: Side) -> jax.Array:
        return _bind(kernel, side, *(known[other] for other in _SIDES if other != side), sizes_E)

    return [gradient(s) if ad.is_undefined_primal(x) else None for s, x in given.items()] + [None]


def _batch(operands: Arrays, axes: tuple[int | None, ...], **parameters: Any) -> Any:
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

"""A backward pass of our own for a function that can still be differentiated forward.

`jax.custom_vjp` rules out `jax.jvp`. Here the result's tangent is one primitive. Forward mode
computes it as JAX would. Reverse mode only ever transposes it, which gives our backward pass, so no
trace of it is left in a gradient's program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from paxlite.trees import Tree, TreeFunction

Arrays = tuple[jax.Array, ...]
Forward = Callable[..., tuple[jax.Array, Arrays]]
Backward = Callable[[Arrays, jax.Array], Sequence[jax.Array | None]]
Parameter = Any  # Of a primitive.
MappedAxis = Any  # What JAX tells a primitive's rule of the axis under `vmap`.

# Its operands are `count` residuals, and then tangents. `push` maps the two to the result's
# tangent, whose type is `aval`. `pull` is the transpose of that.
_tangent_p = Primitive("tangent")


def with_backward(
    forward: Forward, backward: Backward, exact: Callable[..., jax.Array] | None = None
) -> Callable[..., jax.Array]:
    """A function of arrays, from its two passes.

    Args:
        forward: gives the result, and what the backward pass needs besides the inputs.
        backward: is given those residuals, inputs first, and the result's gradient. It gives each
            input's gradient, or None for one of integers.
        exact: if `forward` rounds its inputs, what it stands for. Forward mode differentiates that.
    """

    def result_of(*inputs: jax.Array) -> jax.Array:
        return forward(*inputs)[0]

    def with_tangent(inputs: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        varying = [i for i, tangent in enumerate(tangents) if _varies(tangent)]

        def push(residuals: Arrays, tangents: Arrays) -> jax.Array:
            given = dict(enumerate(residuals[: len(inputs)]))
            of_varying = lambda changed: (exact or result_of)(*(given | changed).values())
            at, along = {i: given[i] for i in varying}, dict(zip(varying, tangents, strict=True))
            return jax.jvp(of_varying, [at], [along])[1]

        def pull(residuals: Arrays, d_result: jax.Array) -> list[jax.Array | None]:
            gradients = backward(residuals, d_result)
            return [gradients[i] for i in varying]

        result, kept = forward(*inputs)
        operands = *inputs, *kept, *(tangents[i] for i in varying)
        count, aval = len(inputs) + len(kept), jax.typeof(result).to_tangent_aval()
        return result, _tangent_p.bind(*operands, count=count, aval=aval, push=push, pull=pull)

    function = jax.custom_jvp(result_of)
    function.defjvp(with_tangent, symbolic_zeros=True)
    return function


def with_transpose(
    linear: Callable[[jax.Array, Tree], jax.Array],
    transpose: Callable[[jax.Array, Tree], jax.Array],
) -> Callable[[jax.Array, Tree], jax.Array]:
    """A function that is linear in an array, given a tree of integers. It keeps only those."""

    def with_tangent(inputs: tuple[Tree, ...], tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        integers, tree = jax.tree.flatten(inputs[1])
        push = lambda kept, tangents: linear(tangents[0], jax.tree.unflatten(tree, kept))
        pull = lambda kept, d_result: [transpose(d_result, jax.tree.unflatten(tree, kept))]
        result = linear(*inputs)
        count, aval = len(integers), jax.typeof(result).to_tangent_aval()
        operands = *integers, tangents[0]
        return result, _tangent_p.bind(*operands, count=count, aval=aval, push=push, pull=pull)

    function = jax.custom_jvp(linear)
    function.defjvp(with_tangent)
    return function


def _varies(tangent: jax.Array) -> bool:
    return not isinstance(tangent, SymbolicZero) and jax.typeof(tangent).dtype != jax.dtypes.float0


def _push(
    *operands: jax.Array, count: int, push: Callable[..., jax.Array], **_: Parameter
) -> jax.Array:
    return push(operands[:count], operands[count:])


def _pull(d_result: Tree, *operands: Tree, count: int, pull: TreeFunction, **_: Parameter) -> Tree:
    if isinstance(d_result, ad.Zero):
        return [None] * len(operands)
    gradients = zip(operands[count:], pull(operands[:count], d_result), strict=True)
    return [None] * count + [d if ad.is_undefined_primal(x) else None for x, d in gradients]


def _differentiate(operands: Arrays, tangents: Sequence[Tree], **parameters: Parameter) -> Tree:
    along = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_push, **parameters), tuple(operands), along)


def mapped_axis_first(arrays: Arrays, axes: Sequence[int | None], size: int) -> list[jax.Array]:
    """For a primitive's rule under `vmap`. An array that lacks the axis gains it."""
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]


def _batch(
    mapped: MappedAxis, operands: Arrays, axes: Sequence[int | None], **parameters: Parameter
) -> tuple[jax.Array, int | None]:
    """Every tangent gains the axis, so that the gradient of one that had none is summed.

    The axis stays on its mesh axis. Else a `shard_map` in the backward pass would give each device
    the work of every replica.
    """
    if all(axis is None for axis in axes):
        return _tangent_p.bind(*operands, **parameters), None
    count, size = parameters["count"], mapped.size
    tangents = mapped_axis_first(operands[count:], axes[count:], size)
    over_axis = functools.partial(
        jax.vmap, in_axes=(tuple(axes[:count]), 0), spmd_axis_name=mapped.spmd_name
    )
    batched = {
        "aval": unmapped_aval(size, 0, parameters["aval"]),
        "push": over_axis(parameters["push"]),
        "pull": over_axis(parameters["pull"]),
    }
    return _tangent_p.bind(*operands[:count], *tangents, count=count, **batched), 0


_tangent_p.def_impl(_push)
_tangent_p.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_push, multiple_results=False))
ad.primitive_transposes[_tangent_p] = _pull
ad.primitive_jvps[_tangent_p] = _differentiate
batching.fancy_primitive_batchers[_tangent_p] = _batch

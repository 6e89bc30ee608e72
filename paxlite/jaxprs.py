"""Reads traced programs, in the same way on every JAX that paxlite supports."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params, primitives

T = TypeVar("T")
Atom = Any  # A variable or a literal, whose `aval` has a shape.
Aval = Any  # An array's type.
MaybeClosed = Any  # A jaxpr, with its constants or without. That differs between versions of JAX.

GROUPED_PRODUCT = "grouped_product"  # The name of the experts' primitive.
# What JAX may do to a residual on its way out of a `checkpoint`, a `vmap` or a `shard_map`.
_REARRANGING = ("reduce_precision", "broadcast_in_dim", "reshape", "squeeze", "transpose", "copy")


def opened(jaxpr: MaybeClosed) -> tuple[Jaxpr, Sequence[object]]:
    """A jaxpr that may be closed, and its constants."""
    inner = jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr
    return inner, getattr(jaxpr, "consts", ())


def equations(jaxpr: Jaxpr, runs: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation at any depth, with how many times the scans round it run it."""
    for eqn in jaxpr.eqns:
        yield eqn, runs
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner, runs * eqn.params.get("length", 1))


def spread(
    jaxpr: Jaxpr, marks: Sequence[frozenset[T]], stops: Callable[[JaxprEqn], bool]
) -> list[frozenset[T]]:
    """For each output, the `marks` of the inputs that reach it by equations that `stops` lets by.

    In a loop, every operand is taken to reach every result.
    """
    marked = dict(zip(jaxpr.invars, marks, strict=True))

    def marks_of(values: Sequence[Atom]) -> list[frozenset[T]]:
        return [marked.get(v, frozenset()) if isinstance(v, Var) else frozenset() for v in values]

    for eqn in jaxpr.eqns:
        if stops(eqn):
            continue
        operands, inner = marks_of(eqn.invars), list(jaxprs_in_params(eqn.params))
        if eqn.primitive is primitives.cond_p:
            index, *operands = operands
            by_branch = [spread(branch, operands, stops) for branch in inner]
            results = [index.union(*options) for options in zip(*by_branch, strict=True)]
        elif eqn.primitive is primitives.jit_p:
            results = spread(inner[0], operands, stops)
        else:
            results = [frozenset().union(*operands)] * len(eqn.outvars)
        marked.update(zip(eqn.outvars, results, strict=True))
    return marks_of(jaxpr.outvars)


def names_of_results(jaxpr: MaybeClosed, given: Sequence[str | None] = ()) -> list[str | None]:
    """For each result, its `checkpoint_name`, if it is such a value or a scan's stack of them."""
    jaxpr = opened(jaxpr)[0]
    names = dict(zip(jaxpr.invars, given, strict=False))
    read = lambda atoms: [names.get(atom) if isinstance(atom, Var) else None for atom in atoms]
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "name":
            names[eqn.outvars[0]] = eqn.params["name"]
        elif eqn.primitive.name in _REARRANGING:
            names[eqn.outvars[0]] = read(eqn.invars)[0]
        for inner in jaxprs_in_params(eqn.params):
            operands = read(eqn.invars) if len(inner.invars) == len(eqn.invars) else ()
            if len(inner.outvars) == len(eqn.outvars):
                names.update(zip(eqn.outvars, names_of_results(inner, operands), strict=True))
    return read(jaxpr.outvars)


def scan_operands(eqn: JaxprEqn, values: list[T]) -> tuple[list[T], list[T], list[T]]:
    """`values`, one for each input of a scan, as its constants, its carry and its sliced inputs."""
    if "ft_in" in eqn.params:  # From jax 0.11.
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return values[:consts], values[consts : consts + carry], values[consts + carry :]


def is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.dot_general_p or is_grouped(eqn)


def is_grouped(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == GROUPED_PRODUCT


def is_batched(eqn: JaxprEqn) -> bool:
    is_plain = eqn.primitive is primitives.dot_general_p
    return is_plain and bool(eqn.params["dimension_numbers"][1][0])


def product_flops(jaxpr: Jaxpr, counts: Callable[[JaxprEqn], bool] = is_product) -> int:
    """Of all its products, or of those that `counts` picks."""
    return sum(runs * _flops(eqn) for eqn, runs in equations(jaxpr) if counts(eqn))


def rows_of(grouped: JaxprEqn) -> list[Atom]:
    """Of a grouped product's operands and result, the two that are rows, not matrices or sizes."""
    arrays: list[Atom] = [*grouped.invars, *grouped.outvars]
    _, _, sizes, _ = arrays
    return [array for array in arrays if array.aval.ndim == sizes.aval.ndim + 1]


def _flops(product: JaxprEqn) -> int:
    if is_grouped(product):  # It counts as if all its rows were in use.
        x, y = (rows.aval for rows in rows_of(product))
        return 2 * x.size * y.shape[-1]
    arrays: list[Atom] = [*product.invars, *product.outvars]
    first, _, result = (array.aval for array in arrays)
    (summed, _), _ = product.params["dimension_numbers"]
    return 2 * result.size * math.prod(first.shape[axis] for axis in summed)

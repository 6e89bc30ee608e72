"""Reads traced programs, in the same way on every JAX that paxlite supports."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

T = TypeVar("T")


def opened(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr that may be closed, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def equations(jaxpr: Jaxpr, runs: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation at any depth, with how many times the scans round it run it."""
    for eqn in jaxpr.eqns:
        yield eqn, runs
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner, runs * eqn.params.get("length", 1))


def scan_operands(eqn: JaxprEqn, values: list[T]) -> tuple[list[T], list[T], list[T]]:
    """`values`, one for each input of a scan, as its constants, its carry and its sliced inputs."""
    if "ft_in" in eqn.params:  # From jax 0.11.
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return values[:consts], values[consts : consts + carry], values[consts + carry :]


def is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.dot_general_p


def product_flops(jaxpr: Jaxpr, batched_only: bool = False) -> int:
    total = 0
    for eqn, runs in equations(jaxpr):
        if not is_product(eqn):
            continue
        (summed, _), (batched, _) = eqn.params["dimension_numbers"]
        if batched or not batched_only:
            operand, result = (getattr(v.aval, "shape", ()) for v in (eqn.invars[0], *eqn.outvars))
            total += 2 * runs * math.prod(result) * math.prod(operand[axis] for axis in summed)
    return total

"""Splits a backward pass into B, the input's gradient, and W, the products for the weights'.

Differentiating twice, once for each, would repeat the work that they share. So B interprets the
traced backward pass and steps over each product that the input's gradient does not need, and over
all that follows from one. It returns those steps as a function that carries its own operands,
which is W. A loop, a kernel or a `shard_map` is put off whole, if all its products can be.
Below, None stands for a value that only W will have.
"""

import functools
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params, primitives
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import Partial

from paxlite import jaxprs
from paxlite.jaxprs import Atom, MaybeClosed
from paxlite.trees import Tree

Values = list[Tree]
Rest = Callable[[Values], Values]  # From the arguments that were None to the results that were.

_INLINED = (primitives.jit_p, primitives.remat_p)


class _CarryPutOffError(Exception):
    """A scan sums a weight's gradient in its carry, so it cannot be cut in two."""


def start(backward: Callable[..., tuple[Tree, Tree]], *args: Tree) -> tuple[Tree, Tree, Partial]:
    """Runs B of `backward`, which returns the input's gradient and the weights'.

    Returns the input's, the weights' with None for those that are put off, and a function of no
    arguments that returns those with None for the others.
    """
    traced, shapes = jax.make_jaxpr(backward, return_shape=True)(*args)
    tree: Tree = jax.tree.structure(shapes)
    count = len(jax.tree.leaves(shapes[0]))
    for_input, _ = dce_jaxpr(traced.jaxpr, [i < count for i in range(tree.num_leaves)])
    unneeded = _products(traced.jaxpr) - _products(for_input)
    results, rest = _run(traced, jax.tree.leaves(args), unneeded)
    if any(result is None for result in results[:count]):  # One `cond` or loop makes both.
        results, rest = _run(traced, jax.tree.leaves(args), set())
    finish = lambda rest: tree.unflatten(rest([None] * len(traced.in_avals)))[1]
    dx, d_weights = tree.unflatten(results)
    return dx, d_weights, Partial(finish, rest)


def _products(jaxpr: Jaxpr) -> set[Var]:
    return {eqn.outvars[0] for eqn, _ in jaxprs.equations(jaxpr) if jaxprs.is_product(eqn)}


def _products_of(eqn: JaxprEqn) -> set[Var]:
    if jaxprs.is_product(eqn):
        return {eqn.outvars[0]}
    return set[Var]().union(*map(_products, jaxprs_in_params(eqn.params)))


def _run(closed: MaybeClosed, args: Values, put_off: set[Var]) -> tuple[Values, Partial]:
    """The results that B can have, and the rest of the work."""
    jaxpr, consts = jaxprs.opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    steps, rests = [], []
    for eqn in jaxpr.eqns:
        results, rest = _step(eqn, [_read(known, atom) for atom in eqn.invars], put_off)
        known.update(zip(eqn.outvars, results, strict=True))
        if any(result is None for result in results):
            steps.append(eqn)
            rests.append(rest)

    def finish(rests: list[Rest], late_args: Values) -> Values:
        late = dict(zip(jaxpr.invars, late_args, strict=True))
        read = lambda atom: late.get(atom) if isinstance(atom, Var) else None
        for eqn, rest in zip(steps, rests, strict=True):
            late.update(zip(eqn.outvars, rest([read(atom) for atom in eqn.invars]), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    return [_read(known, atom) for atom in jaxpr.outvars], _holding(finish, rests)


def _step(eqn: JaxprEqn, args: Values, put_off: set[Var]) -> tuple[Values, Partial | None]:
    is_late = any(arg is None for arg in args)
    if eqn.primitive in _INLINED:
        if eqn.params.get("prevent_cse"):  # It keeps the recomputation from being done early.
            args = jax.lax.optimization_barrier(args)
        return _run(eqn.params["jaxpr"], args, put_off)
    if eqn.primitive is primitives.scan_p and not is_late:
        try:
            return _scan(eqn, args, put_off)
        except _CarryPutOffError:
            return _bind(eqn, args), None
    own = _products_of(eqn)
    if not (is_late or (own and own <= put_off)):
        return _bind(eqn, args), None

    def finish(early: Values, late: Values) -> Values:
        return _bind(eqn, [a if a is not None else b for a, b in zip(early, late, strict=True)])

    return [None] * len(eqn.outvars), Partial(finish, args)


def _scan(eqn: JaxprEqn, args: Values, put_off: set[Var]) -> tuple[Values, Partial | None]:
    """B's scan stacks each iteration's rest, and W's scan runs them."""
    body = eqn.params["jaxpr"]
    if put_off.isdisjoint(_products(jaxprs.opened(body)[0])):
        return _bind(eqn, args), None
    consts, carry, xs = jaxprs.scan_operands(eqn, list(args))
    scan = functools.partial(jax.lax.scan, length=eqn.params["length"], unroll=eqn.params["unroll"])

    def iteration(carry: Values, x: Values) -> tuple[Values, Tree]:
        results, rest = _run(body, [*consts, *carry, *x], put_off)
        if any(result is None for result in results[: len(carry)]):
            raise _CarryPutOffError
        return results[: len(carry)], (results[len(carry) :], rest)

    def finish(rests: Tree, late_args: Values) -> Values:
        return scan(lambda _, rest: (None, rest(late_args)), None, rests)[1]

    carry, (ys, rests) = scan(iteration, carry, xs, reverse=eqn.params["reverse"])
    return [*carry, *ys], Partial(finish, rests)


def _holding(function: Callable[..., Values], held: Tree) -> Partial:
    """`Partial(function, held)`, with an array that several steps need held only once."""
    leaves, tree = jax.tree.flatten(held)
    distinct = {id(leaf): leaf for leaf in leaves}
    position = {key: index for index, key in enumerate(distinct)}
    indices = [position[id(leaf)] for leaf in leaves]
    call = lambda arrays, *args: function(
        jax.tree.unflatten(tree, [arrays[i] for i in indices]), *args
    )
    return Partial(call, list(distinct.values()))


def _read(known: dict[Var, Tree], atom: Atom) -> Tree:
    return known[atom] if isinstance(atom, Var) else atom.val


def _bind(eqn: JaxprEqn, args: Values) -> Values:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]

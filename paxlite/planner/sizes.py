"""Estimates from a traced program what one device holds and exchanges while it runs.

Each array is split over some mesh axes, which it inherits from its operands until a sharding
constraint says otherwise. Two more axes, ROWS and LAYERS, mark the arrays that grow with the
microbatch and with the chunk, so that one trace serves for every size of either.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from paxlite import jaxprs
from paxlite.hardware.sharding import axes_of

ROWS, LAYERS = "rows", "layers"

Axes = frozenset[str]
# Bytes that are fixed, that grow with the rows, with the layers, and with both.
Bytes = np.ndarray

# Each of these writes its results to memory. XLA fuses the others into what uses them.
_KERNELS = {"pallas_call", "ffi_call"}
_UNFUSED = {"dot_general", "device_put", "scatter-add", "cond", "while", "sort", *_KERNELS}


def fixed(count: float) -> Bytes:
    return np.array([count, 0.0, 0, 0])


def scaled(sizes: Bytes, rows: float = 1, layers: float = 1) -> float:
    """With the rows and the layers multiplied by these. Of several sizes, the largest."""
    return float(np.max(sizes @ [1, rows, layers, rows * layers]))


def bytes_of(shape: Any, axes: Axes, mesh: Mapping[str, int]) -> Bytes:
    count = shape.size * shape.dtype.itemsize / math.prod(mesh.get(axis, 1) for axis in axes)
    return np.roll(fixed(count), (ROWS in axes) + 2 * (LAYERS in axes))


@dataclasses.dataclass(eq=False)
class _Buffer:
    size: Bytes
    written: int
    last_read: int


class _Value(NamedTuple):
    axes: Axes = frozenset()
    buffers: frozenset[_Buffer] = frozenset()  # The scratch memory that it is read or made from.


class Walk:
    """Goes through a program once, with its loops' bodies inlined."""

    def __init__(self, closed: Any, given: Sequence[Axes], mesh: Mapping[str, int]) -> None:
        self._mesh, self._now, self._runs = mesh, 0, fixed(1)
        self._buffers, self._copied, self._gathers = set[_Buffer](), set[_Buffer](), list[_Value]()
        self.gathered = fixed(0)  # Weights and their gradients, over the data axis.
        self.reduced = fixed(0)  # Activations, over the model axis.
        jaxpr = jaxprs.opened(closed)[0]
        needed, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        self._results = self._jaxpr(needed, [_Value(axes) for axes in given])
        self.axes = [result.axes for result in self._results]

    def scratch(self, is_kept: Sequence[bool]) -> Bytes:
        """What it holds at each moment, beside its arguments and its results."""
        for value, is_so in zip(self._results, is_kept, strict=True):
            self._in_place(value, is_so)
        changes = np.zeros((self._now + 2, 4))
        for buffer in self._buffers:
            changes[buffer.written] += buffer.size
            changes[buffer.last_read + 1] -= buffer.size
        return np.unique(changes.cumsum(axis=0).round(), axis=0)

    def _jaxpr(self, jaxpr: Any, args: Sequence[_Value]) -> list[_Value]:
        jaxpr = jaxprs.opened(jaxpr)[0]
        values = dict(zip(jaxpr.invars, args, strict=True))
        read = lambda atom: values.get(atom, _Value()) if isinstance(atom, Var) else _Value()
        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._eqn(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _eqn(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        axes = Axes().union(*(arg.axes for arg in args))
        if name == "scan":
            return self._scan(eqn, args)
        if name == "shard_map":  # The shapes inside are one device's already.
            local = [arg._replace(axes=arg.axes.difference(self._mesh)) for arg in args]
            return [value._replace(axes=axes) for value in self._jaxpr(inner[0], local)]
        if name == "optimization_barrier":
            return self._barrier(args)
        if inner and name not in _UNFUSED and len(inner[0].invars) == len(args):
            return self._jaxpr(inner[0], args)

        self._read(args)
        if name == "sharding_constraint":
            before, axes = axes, axes_of(eqn.params["sharding"].spec) | axes.difference(self._mesh)
            if "data" in before - axes and self._mesh["data"] > 1:  # A gather.
                return [self._gather(eqn.outvars[0], axes - {ROWS})]
        elif name == "dot_general":
            axes = self._product(eqn, args, axes)
        buffers = frozenset().union(*(arg.buffers for arg in args))
        held = sum(buffer.size.sum() for buffer in buffers)
        # An array is also written out as soon as that frees more than it takes.
        is_fused = lambda var: name not in _UNFUSED and self._bytes(var, axes).sum() >= held
        return [_Value(axes, buffers) if is_fused(v) else self._write(v, axes) for v in eqn.outvars]

    def _barrier(self, args: list[_Value]) -> list[_Value]:
        """One that holds weights' gradients parts two layers of a scan's body, and their gathers.

        Where stages share a program, the compiler's figures are nearer if it frees nothing.
        """
        ends_layer = any("data" in arg.axes and ROWS not in arg.axes for arg in args)
        if ends_layer and self._mesh["stage"] == 1:
            self._read(self._gathers)
            self._gathers.clear()
        return args

    def _product(self, eqn: JaxprEqn, args: list[_Value], axes: Axes) -> Axes:
        """The result's axes. One that both operands sum over calls for a collective."""
        (result,), (summed, _) = eqn.outvars, eqn.params["dimension_numbers"][0]
        weights = [(v, a.axes) for v, a in zip(eqn.invars, args, strict=True) if ROWS not in a.axes]
        if weights and "model" in args[0].axes & args[1].axes:
            axes -= {"model"}
            self.reduced = self.reduced + self._each_run(self._bytes(result, axes))
        if not weights and len(summed) > 1:  # Over rows and positions: a weight's gradient.
            axes -= {ROWS}
            weights = [(result, axes)]
        for var, own in weights:
            if "data" in own and self._mesh["data"] > 1:
                self._gather(var, own - {"data", LAYERS})
        return axes

    def _gather(self, var: Any, axes: Axes) -> _Value:
        value = self._write(var, axes)
        self._copied.update(value.buffers)
        self._gathers.append(value)
        self.gathered = self.gathered + self._each_run(self._bytes(var, axes))
        return value

    def _scan(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        consts, carry, xs = jaxprs.scan_operands(eqn, args)
        layers = Axes().union(*(x.axes for x in xs)) & {LAYERS}
        # A carry that starts as zeros is split like the arrays that are added to it.
        every = Axes().union(*(arg.axes for arg in args)) - {LAYERS}
        carry = [value if value.axes else _Value(every) for value in carry]
        # And under `vmap` over the stages, any carry is split among them.
        carry = [value._replace(axes=value.axes | every & {"stage"}) for value in carry]
        slices = [_Value(x.axes - layers) for x in xs]
        start, outer, earlier, self._gathers = self._now, self._runs, self._gathers, []
        self._runs = np.roll(outer, 2 * len(layers)) * eqn.params["length"]
        results = self._jaxpr(eqn.params["jaxpr"], [*consts, *carry, *slices])
        self._runs = outer
        # XLA starts a layer's gathers early, so all of them are there at once.
        self._read([*args, *results, *self._gathers])
        self._gathers = earlier + self._gathers
        for value in results[: len(carry)]:
            self._in_place(value)
        ys = zip(eqn.outvars[len(carry) :], results[len(carry) :], strict=True)
        stacked = [self._write(var, value.axes | layers, start) for var, value in ys]
        self._copied.update(*(value.buffers for value in stacked))
        return [*(_Value(value.axes) for value in results[: len(carry)]), *stacked]

    def _in_place(self, value: _Value, is_kept: bool = False) -> None:
        """XLA writes `value` straight to where it is going, unless it is stacked or gathered."""
        if len(value.buffers) == 1 and (is_kept or not value.buffers & self._copied):
            self._buffers -= value.buffers

    def _read(self, values: Sequence[_Value]) -> None:
        self._now += 1
        for buffer in (buffer for value in values for buffer in value.buffers):
            buffer.last_read = self._now

    def _write(self, var: Any, axes: Axes, since: int | None = None) -> _Value:
        buffer = _Buffer(self._bytes(var, axes), self._now if since is None else since, self._now)
        if is_on_host(var.aval):
            return _Value(axes)
        self._buffers.add(buffer)
        return _Value(axes, frozenset([buffer]))

    def _bytes(self, var: Any, axes: Axes) -> Bytes:
        return bytes_of(var.aval, axes, self._mesh)

    def _each_run(self, size: Bytes) -> Bytes:
        return self._runs[0] * size + self._runs[2] * np.roll(size, 2)


def is_on_host(aval: Any) -> bool:
    return aval.memory_space is jax.memory.Space.Host

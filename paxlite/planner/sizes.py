"""Estimates from a traced program what one device holds and exchanges while it runs.

Each array is split over some mesh axes, which it inherits from its operands until a sharding
constraint says otherwise. Two more axes, ROWS and LAYERS, mark the arrays that grow with the
microbatch and with the chunk, so that one trace serves for every size of either.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import PartitionSpec

from paxlite import jaxprs
from paxlite.hardware import sharding
from paxlite.hardware.sharding import FSDP_AXES, STREAM_AXES
from paxlite.jaxprs import Atom, Aval, MaybeClosed
from paxlite.layers.experts.mosaic_gpu import MosaicGpuExperts
from paxlite.layers.experts.ragged import RaggedKernel
from paxlite.trees import Shapes

ROWS, LAYERS = "rows", "layers"
STREAM = "stream"  # The `model` axis, where it splits the length and not a width.

Axes = frozenset[str]
# Bytes that are fixed, that grow with the rows, with the layers, and with both.
Bytes = np.ndarray
Amount = Any  # `Bytes` as a program is traced, and a number once they are `scaled`.

# Each of these writes its results to memory. XLA fuses the others into what uses them.
_KERNELS = {"pallas_call", "ffi_call"}
_UNFUSED = {"dot_general", "device_put", "scatter-add", "cond", "while", "sort", *_KERNELS}
# These copy nothing if they keep the array's size.
_VIEWS = {
    *("reshape", "squeeze", "broadcast_in_dim", "slice", "copy"),
    *("name", "reduce_precision", "sharding_constraint", "layout_constraint"),
}
_COLLECTIVES = ("psum", "all_gather", "reduce_scatter", "all_to_all")


def fixed(count: float) -> Bytes:
    return np.array([count, 0.0, 0, 0])


def for_each_layer(count: float) -> Bytes:
    return np.array([0.0, 0, count, 0])


def scaled(sizes: Bytes, rows: float = 1, layers: float = 1) -> float:
    """With the rows and the layers multiplied by these. Of several sizes, the largest."""
    return float(np.max(sizes @ [1, rows, layers, rows * layers]))


def axes_of(spec: PartitionSpec) -> Axes:
    axes = sharding.axes_of(spec)
    return axes - {"model"} | {STREAM} if STREAM_AXES in tuple(spec) else axes


def bytes_of(shape: Shapes, axes: Axes, mesh: Mapping[str, int]) -> Bytes:
    ways = math.prod(mesh.get(axis, 1) for axis in {"model" if a == STREAM else a for a in axes})
    count = shape.size * shape.dtype.itemsize / ways
    return np.roll(fixed(count), (ROWS in axes) + 2 * (LAYERS in axes))


class Traffic(NamedTuple):
    """The bytes that a program moves, with each array at its largest on one device."""

    over_data: Amount = 0  # Weights that FSDP gathers, and their gradients.
    over_batch: Amount = 0  # The same, over `expert` as well.
    over_model: Amount = 0  # Activations that are gathered or scattered. A whole sum does both.
    heads: Amount = 0  # From all to all over `context`.
    tokens: Amount = 0  # Gathered or scattered over `expert`.
    slots: Amount = 0  # From all to all over `expert`.
    rows: Amount = 0  # The experts', through the device's own memory, whether in use or not.


NO_TRAFFIC = Traffic(*(fixed(0) for _ in Traffic._fields))


@dataclasses.dataclass(eq=False)
class _Buffer:
    size: Bytes
    written: int
    last_read: int


class _Value(NamedTuple):
    axes: Axes = frozenset()
    buffers: frozenset[_Buffer] = frozenset()  # The scratch memory that it is read or made from.
    place: _Buffer | None = None  # Where it is written after all, if something cannot fuse it.


class Walk:
    """Goes through a program once, with its loops' bodies inlined."""

    def __init__(self, closed: MaybeClosed, given: Sequence[Axes], mesh: Mapping[str, int]) -> None:
        self._mesh, self._now, self._runs = {**mesh, STREAM: mesh["model"]}, 0, fixed(1)
        self._has_stream = any(STREAM in axes for axes in given)
        self._buffers, self._copied, self._gathers = set[_Buffer](), set[_Buffer](), list[_Value]()
        self._masked: dict[frozenset[_Buffer], _Value] = {}
        self._fsdp = Axes(axis for axis in FSDP_AXES if mesh[axis] > 1)
        self.traffic = NO_TRAFFIC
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

    def _jaxpr(self, jaxpr: MaybeClosed, args: Sequence[_Value]) -> list[_Value]:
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
        if name == "shard_map":
            return self._shard_map(eqn, args)
        if jaxprs.is_grouped(eqn):
            return [self._grouped_product(eqn, args, axes)]
        if name in _COLLECTIVES:
            return self._collective(eqn, args, axes)
        if name == "optimization_barrier":
            return self._barrier(args)
        if inner and name not in _UNFUSED and len(inner[0].invars) == len(args):
            return self._jaxpr(inner[0], args)

        self._read(args)
        if name == "sharding_constraint":
            before, axes = axes, axes_of(eqn.params["sharding"].spec) | axes.difference(self._mesh)
            if over := self._fsdp & before - axes:
                return [self._gather(eqn.outvars[0], axes - {ROWS}, over)]
            if STREAM in before - axes:
                self._send("over_model", eqn.outvars[0], axes)
                return [self._write(eqn.outvars[0], axes)]
        elif name == "dot_general":
            axes = self._product(eqn, args, axes)
        elif name == "reduce_max" and _ndim(eqn.invars[0]) - 2 in eqn.params["axes"]:
            axes -= {ROWS}  # Over the tokens: the scale of eight bits, for a weight's gradient.
        buffers = frozenset().union(*(arg.buffers for arg in args))
        held = sum(buffer.size.sum() for buffer in buffers)
        # An array is also written out as soon as that frees more than it takes.
        is_fused = lambda var: name not in _UNFUSED and self._bytes(var, axes).sum() >= held
        if name in _VIEWS and _size(eqn.outvars[0]) == _size(eqn.invars[0]):
            fused = lambda var: _Value(axes, buffers, args[0].place)
        else:
            fused = lambda var: _Value(axes, buffers, self._place(var, axes))
        return [fused(var) if is_fused(var) else self._write(var, axes) for var in eqn.outvars]

    def _shard_map(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        """The shapes inside are one device's. FSDP gathers a weight on its way in."""
        local = []
        for var, arg, spec in zip(eqn.invars, args, eqn.params["in_specs"], strict=True):
            over = self._fsdp & arg.axes - axes_of(spec)
            if over and ROWS not in arg.axes:
                self._read([arg])
                arg = self._gather(var, arg.axes - over, over)
            local.append(arg._replace(axes=arg.axes.difference(self._mesh)))
        results = zip(self._jaxpr(eqn.params["jaxpr"], local), eqn.params["out_specs"], strict=True)
        return [value._replace(axes=value.axes | axes_of(spec)) for value, spec in results]

    def _grouped_product(self, eqn: JaxprEqn, args: list[_Value], axes: Axes) -> _Value:
        """Its shapes have every row that the experts could be given."""
        self._read_whole(args)
        result: Atom = eqn.outvars[0]
        gives, kernel = eqn.params["gives"], eqn.params["kernel"]
        for var in jaxprs.rows_of(eqn):
            self._send("rows", var, axes)
        if gives == "x" and isinstance(kernel, MosaicGpuExperts):  # It transposes by copying.
            self._write(eqn.invars[0], Axes())
        if gives != "w":
            return self._write(result, axes)

        if isinstance(kernel, RaggedKernel):
            for var, rows in zip(eqn.invars[:2], args, strict=False):
                self._mask(var, rows)
        elif result.aval.dtype != np.float32:  # Its sums.
            sums = jax.ShapeDtypeStruct(result.aval.shape, np.float32)
            self._buffers.add(_Buffer(bytes_of(sums, Axes(), self._mesh), self._now, self._now))
        if over := self._fsdp - {"expert"}:
            return self._gather(result, axes - {ROWS}, over)
        return self._write(result, axes - {ROWS})

    def _mask(self, var: Atom, rows: _Value) -> None:
        """A copy with its unused rows zeroed. XLA makes it once, together with the original."""
        sources = frozenset(self._sources(rows))
        if not sources or sources not in self._masked:
            since = max((buffer.written for buffer in sources), default=self._now)
            self._masked[sources] = self._write(var, rows.axes, since)
        self._read([self._masked[sources]])

    def _collective(self, eqn: JaxprEqn, args: list[_Value], axes: Axes) -> list[_Value]:
        self._read_whole(args)
        largest = max((*eqn.invars, *eqn.outvars), key=_size)
        if eqn.primitive.name == "psum":
            self._send("over_model", largest, axes, times=2)
        elif eqn.primitive.name == "all_to_all":
            self._send("heads" if "context" in eqn.params["axis_name"] else "slots", largest, axes)
        else:
            self._send("tokens", largest, axes)
        return [self._write(var, axes) for var in eqn.outvars]

    def _barrier(self, args: list[_Value]) -> list[_Value]:
        """One that holds weights' gradients parts two layers of a scan's body, and their gathers.

        Where stages share a program, the compiler's figures are nearer if it frees nothing.
        """
        ends_layer = any(self._fsdp & arg.axes and ROWS not in arg.axes for arg in args)
        if ends_layer and self._mesh["stage"] == 1:
            self._read(self._gathers)
            self._gathers.clear()
        return args

    def _product(self, eqn: JaxprEqn, args: list[_Value], axes: Axes) -> Axes:
        """The result's axes. One that both operands sum over calls for a collective."""
        (result,), (summed, _) = eqn.outvars, eqn.params["dimension_numbers"][0]
        weights = [(v, a.axes) for v, a in zip(eqn.invars, args, strict=True) if ROWS not in a.axes]
        for var, arg in zip(eqn.invars, args, strict=True):
            if STREAM in arg.axes and "model" in axes:  # In a block that leaves the gather to XLA.
                axes -= {STREAM}
                self._send("over_model", var, arg.axes - {STREAM})
        if weights and "model" in args[0].axes & args[1].axes:
            axes -= {"model"}
            self._send("over_model", result, axes, times=1 if self._has_stream else 2)
        if not weights and len(summed) > 1:  # Over rows and positions: a weight's gradient.
            axes -= {ROWS, STREAM}
            weights = [(result, axes)]
        for var, own in weights:
            if over := self._fsdp & own:
                self._gather(var, own - over - {LAYERS}, over)
        return axes

    def _gather(self, var: Atom, axes: Axes, over: Axes) -> _Value:
        """A weight as FSDP gathers it `over` some axes, or a gradient before it is scattered."""
        value = self._write(var, axes)
        self._copied.update(value.buffers)
        self._gathers.append(value)
        self._send("over_batch" if "expert" in over else "over_data", var, axes)
        return value

    def _send(self, field: str, var: Atom, axes: Axes, times: int = 1) -> None:
        size = times * self._bytes(var, axes)
        every_run = self._runs[0] * size + self._runs[2] * np.roll(size, 2)
        self.traffic = self.traffic._replace(**{field: getattr(self.traffic, field) + every_run})

    def _scan(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        consts, carry, xs = jaxprs.scan_operands(eqn, args)
        layers = Axes().union(*(x.axes for x in xs)) & {LAYERS}
        # A carry that starts as zeros is split like the arrays that are added to it.
        every = Axes().union(*(arg.axes for arg in args)) - {LAYERS}
        carry = [value if value.axes else _Value(every) for value in carry]
        # And under `vmap` over the stages, any carry is split among them.
        carry = [value._replace(axes=value.axes | every & {"stage"}) for value in carry]
        sliced = jaxprs.scan_operands(eqn, jaxprs.opened(eqn.params["jaxpr"])[0].invars)[2]
        slices = [
            _Value(x.axes - layers, place=self._place(var, x.axes - layers))
            for var, x in zip(sliced, xs, strict=True)
        ]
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
        for buffer in (buffer for value in values for buffer in self._sources(value)):
            buffer.last_read = self._now

    def _sources(self, value: _Value) -> Iterable[_Buffer]:
        return [value.place] if value.place and value.place in self._buffers else value.buffers

    def _read_whole(self, values: Sequence[_Value]) -> None:
        """For what fuses none of its operands. Each that is not in memory is written first."""
        for value in values:
            if value.place and value.place not in self._buffers:
                self._read([value])
                value.place.written = self._now
                self._buffers.add(value.place)
        self._read(values)

    def _place(self, var: Atom, axes: Axes) -> _Buffer:
        return _Buffer(self._bytes(var, axes), self._now, self._now)

    def _write(self, var: Atom, axes: Axes, since: int | None = None) -> _Value:
        buffer = _Buffer(self._bytes(var, axes), self._now if since is None else since, self._now)
        if is_on_host(var.aval):
            return _Value(axes)
        self._buffers.add(buffer)
        return _Value(axes, frozenset([buffer]))

    def _bytes(self, var: Atom, axes: Axes) -> Bytes:
        return bytes_of(var.aval, axes, self._mesh)


def _size(var: Atom) -> int:
    return var.aval.size


def _ndim(var: Atom) -> int:
    return var.aval.ndim


def is_on_host(aval: Aval) -> bool:
    return aval.memory_space is jax.memory.Space.Host

"""The mesh of devices: its shape, from the config alone, and the devices that fill it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from paxlite.errors import Count, Fraction, InputError, suggestion
from paxlite.hardware import accelerators

AXES = ("stage", "replica", "data", "expert", "context", "model")
_LISTED_AXES = ("stage", "replica", "data", "model")  # Those of a shape that is given as a list.

AnyMesh = Any  # A `Mesh`, or for a plan an `AbstractMesh`, which does for all but running.
GivenShape = tuple[int, ...] | Mapping[str, int]
_SHAPES = ("ICI_MESH_SHAPE", "DCN_MESH_SHAPE")


class Shape(NamedTuple):
    stage: int = 1
    replica: int = 1
    data: int = 1
    expert: int = 1
    context: int = 1
    model: int = 1

    @property
    def size(self) -> int:
        return math.prod(self)

    @property
    def batch_ways(self) -> int:
        """Into how many parts a replica's rows are cut."""
        return self.data * self.expert

    @property
    def fsdp_ways(self) -> int:
        """And a weight, by FSDP."""
        return self.batch_ways * self.context

    @property
    def fits_a_list(self) -> bool:
        return self.expert == self.context == 1

    @property
    def as_given(self) -> list[int] | dict[str, int]:
        """As a gin file would have it."""
        if self.fits_a_list:
            return [getattr(self, axis) for axis in _LISTED_AXES]
        return {axis: size for axis, size in self._asdict().items() if size != 1}

    @property
    def legend(self) -> str:
        """What to say after a list, which does not name its axes."""
        return f", as [{', '.join(_LISTED_AXES)}]" if self.fits_a_list else ""

    def __str__(self) -> str:
        return str(self.as_given)


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """The axes' sizes within a TPU slice or GPU host (ICI), and across them (DCN)."""

    ici: Shape
    dcn: Shape

    @functools.cached_property
    def total(self) -> Shape:
        return Shape(*(i * d for i, d in zip(self.ici, self.dcn, strict=True)))


@dataclasses.dataclass(frozen=True)
class MeshSpec:
    """The mesh as the config gives it.

    Attributes:
        ici_shape: None places the stages, and gives `data` the rest.
        num_devices: how many devices the run is meant for. None: however many there are.
        device_kind: the accelerator that the run is meant for. None: whichever there is.
        share_devices: let stages take turns on the same devices when there are too few.
        sharding_tolerance: the share of a device's weights that a perfect split may save.
    """

    ici_shape: GivenShape | None = None
    dcn_shape: GivenShape | None = None
    num_devices: Count | None = None
    device_kind: str | None = None
    share_devices: bool = False
    sharding_tolerance: Fraction = 0.02

    def resolve(self, num_stages: int, device_count: int | None = None) -> MeshShape:
        """The shape on `device_count` devices. Without a count, here or in the spec, a -1 is 1."""
        dcn = _sizes(self.dcn_shape or {}, "DCN_MESH_SHAPE")
        if self.ici_shape is not None:
            ici = _sizes(self.ici_shape, "ICI_MESH_SHAPE")
        else:
            stages = max(1, num_stages // dcn.stage) if dcn.stage > 0 else 1
            ici = Shape(stage=stages, data=1 if -1 in dcn else -1)
        if (*ici, *dcn).count(-1) > 1:
            raise InputError(
                f"the mesh has more than one -1 (ICI {ici}, DCN {dcn}). Only one axis can take the "
                "devices left over: give the others their sizes.",
                *_SHAPES,
            )

        count, fixed = self.num_devices or device_count, abs(ici.size * dcn.size)
        if -1 in (ici.stage, dcn.stage):
            rest = num_stages // abs(ici.stage * dcn.stage)
        else:
            rest = (count or 0) // fixed
        shape = MeshShape(*(Shape(*(max(1, rest) if n < 0 else n for n in s)) for s in (ici, dcn)))
        self._check(shape, num_stages, count)
        return shape

    def _check(self, shape: MeshShape, num_stages: int, count: int | None) -> None:
        total = shape.total
        if total.stage != num_stages:
            raise InputError(
                f"NUM_STAGES is {num_stages}, but the mesh's stage axis is {total.stage} "
                f"(ICI {shape.ici} times DCN {shape.dcn}{total.legend}). "
                "Make them equal, or set ICI_MESH_SHAPE to None.",
                "NUM_STAGES",
                *_SHAPES,
            )
        if count is None or count == total.size:
            return
        could_share = count < total.size and count % (total.size // total.stage) == 0
        if not (could_share and self.share_devices):
            described = f"{total}{total.legend}," if total.legend else total
            raise InputError(
                f"the mesh {described} takes {total.size} devices, but "
                f"{'NUM_DEVICES is' if self.num_devices else 'there are'} {count}. "
                "Change the mesh; a -1 takes the devices left over."
                + (" Or set SHARE_DEVICES, so that stages share devices." if could_share else ""),
                "NUM_DEVICES",
                "NUM_STAGES",
                *_SHAPES,
            )

    def check_hardware(self, devices: Sequence[jax.Device]) -> None:
        """Refuses other hardware than the run is meant for."""
        kind = devices[0].device_kind
        if self.device_kind and not accelerators.same_kind(self.device_kind, kind):
            raise InputError(
                f"DEVICE_KIND is {self.device_kind!r}, but the devices here are {kind!r}. "
                "Run it there, or set DEVICE_KIND to None.",
                "DEVICE_KIND",
            )
        if self.num_devices not in (None, len(devices)):
            raise InputError(
                f"NUM_DEVICES is {self.num_devices}, but there are {len(devices)} here. "
                "Run it on that many, or set NUM_DEVICES to None.",
                "NUM_DEVICES",
            )


def _sizes(given: GivenShape, macro: str) -> Shape:
    if isinstance(given, Mapping):
        sizes = {"data" if name == "fsdp" else name: size for name, size in given.items()}
        if len(sizes) < len(given):
            raise InputError(
                f"{macro} has both data and fsdp, which are one axis. Keep one.", macro
            )
        for name in sizes.keys() - AXES:
            raise InputError(
                f"{macro} has no axis {name!r}.{suggestion(name, (*AXES, 'fsdp'))} "
                f"Its axes are {', '.join(AXES)}.",
                macro,
            )
        shape = Shape(**sizes)
    elif len(given) == len(_LISTED_AXES):
        shape = Shape(**dict(zip(_LISTED_AXES, given, strict=True)))
    else:
        raise InputError(
            f"{macro} is {list(given)}, but a mesh has {len(_LISTED_AXES)} axes. "
            f"Give [{', '.join(_LISTED_AXES)}], or a dict by those names, which can also have "
            "'expert' and 'context'.",
            macro,
        )
    if any(size < 1 and size != -1 for size in shape):
        raise InputError(f"{macro} is {shape}. Each size must be at least 1, or -1.", macro)
    return shape


def arrange(
    shape: MeshShape, devices: Sequence[jax.Device], host_of: Mapping[int, str] | None = None
) -> np.ndarray:
    """`devices` as a grid of `shape.total`, with near neighbours along the last axes.

    `host_of` gives each process's host, where a host may have several.
    """
    total = shape.total
    if len(devices) < total.size:  # Stages share: deal out the groups of devices in turn.
        groups = mesh_utils.create_device_mesh(
            (len(devices) * total.stage // total.size, *total[1:]), devices
        )
        return groups[np.arange(total.stage) % len(groups)]

    is_tpu, ways = devices[0].platform == "tpu", _ways_to_group(devices, host_of or {})
    needs_no_dcn = shape.dcn.size == 1 and (not is_tpu or len(ways[0]) == 1)
    if needs_no_dcn or (devices[0].platform == "cpu" and max(map(len, ways)) == 1):
        return mesh_utils.create_device_mesh(total, devices, allow_split_physical_axes=True)
    fitting = next((way for way in ways if len(way) == shape.dcn.size), None)
    if not fitting:
        raise InputError(
            f"DCN_MESH_SHAPE {shape.dcn} spans {shape.dcn.size} "
            f"{'slices' if is_tpu else 'hosts'}, but the devices lie in {len(ways[0])}. "
            f"Make its sizes multiply to {len(ways[0])}.",
            "DCN_MESH_SHAPE",
        )
    within = [
        mesh_utils.create_device_mesh(shape.ici, group, allow_split_physical_axes=True)
        for group in fitting
    ]
    # Each axis goes across the groups first, and then within one.
    interleaved = [axis + half for axis in range(len(AXES)) for half in (0, len(AXES))]
    return np.reshape(within, (*shape.dcn, *shape.ici)).transpose(interleaved).reshape(total)


def _ways_to_group(
    devices: Sequence[jax.Device], host_of: Mapping[int, str]
) -> list[list[list[jax.Device]]]:
    """What DCN_MESH_SHAPE may count: a TPU's slices; or else hosts, processes or NVLink domains."""

    def grouped(key: Callable[[jax.Device], object]) -> list[list[jax.Device]]:
        groups = collections.defaultdict(list)
        for device in devices:
            groups[key(device)].append(device)
        return list(groups.values())

    slices = grouped(lambda device: getattr(device, "slice_index", 0))
    if devices[0].platform == "tpu":
        return [sorted(slices, key=lambda group: getattr(group[0], "slice_index", 0))]
    hosts = grouped(lambda device: host_of.get(device.process_index, device.process_index))
    return [hosts, grouped(lambda device: device.process_index), slices]


def mesh_of(grid: np.ndarray) -> AnyMesh:
    """A mesh on `grid`, or on a stage's part of it, `grid[s : s + 1]`. It may be abstract."""
    device, types = grid.flat[0], (AxisType.Auto,) * len(AXES)
    if isinstance(device, AbstractDevice):
        return AbstractMesh(grid.shape, AXES, types, abstract_device=device)
    return Mesh(grid, AXES, axis_types=types)

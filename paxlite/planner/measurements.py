"""`machine.json`: the speeds that `paxlite doctor` has measured, for `paxlite plan --machine`."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any, get_args

from paxlite.errors import InputError, NonNegative, gist
from paxlite.storage import paths
from paxlite.storage.json_values import Json

FORMAT_VERSION = 1
_MAX_BYTES = 2**20

FieldType = Any  # The annotation of a field below.


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some work on one device, and how long it took."""

    seconds: float
    product_flops: NonNegative
    attention_flops: NonNegative
    values: float  # How many numbers its other arithmetic goes over.
    grouped_flops: NonNegative = 0  # The experts', which are not among `product_flops`.


@dataclasses.dataclass(frozen=True)
class Measurements:
    """Speeds are for one device, while all of its stage's are at work, and in units a second."""

    device_kind: str
    dtype: str
    attention_kernel: str | None  # These two are None if the model has no attention.
    attention_flops: float | None
    product_flops: float
    model_axis: float  # Its size. The layer's times include the sums over it.
    forward: Sample  # One layer, on one microbatch.
    backward: Sample
    embedding: Sample  # These two, in both passes.
    head: Sample
    update_bytes: float  # Of weights, gradients and optimizer state.
    devices_together: float  # How many were at work while these were measured.
    devices_at_once: float  # How many could all work at these speeds.
    stage_bytes: float | None  # To a neighbouring stage. None if there is none.
    axis_bytes: Mapping[str, float]  # What a device receives in a gather, by the mesh's axis.
    host_bytes: float
    expert_axis: float = 1  # Its size. The layer's times include the tokens' exchange over it.
    experts_kernel: str | None = None
    context_axis: float = 1  # And the heads' exchange over this.
    dcn_shape: Mapping[str, float] | None = None  # The mesh's. An older file does not say.

    def write(self, file: str) -> None:
        text = json.dumps({"version": FORMAT_VERSION} | dataclasses.asdict(self), indent=2)
        with paths.storage_errors(f"write {file}", "Give another --output."):
            paths.write_atomically(paths.resolve(file), f"{text}\n".encode())

    @classmethod
    def read(cls, file: str) -> "Measurements":
        advice = "Give the --output of `paxlite doctor`."
        with (
            paths.storage_errors(f"read --machine={file}", advice, InputError),
            paths.resolve(file).open("rb") as stream,
        ):
            content = stream.read(_MAX_BYTES)
        try:
            fields = json.loads(content)
            if (version := fields.pop("version")) > FORMAT_VERSION:
                raise InputError(
                    f"--machine={file} has format version {version}, but this paxlite reads up to "
                    f"version {FORMAT_VERSION}. Upgrade paxlite, or measure again with this one."
                )
            return _checked("content", cls, fields)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
            raise InputError(
                f"--machine={file} is cut short or damaged, or is another kind of file ({reason}). "
                f"Write it again with `paxlite doctor --output={file}`."
            ) from error


def _checked(name: str, kind: FieldType, value: Json) -> Json:
    """`value`, from JSON, as the annotation `kind` wants it. A `float` must be above 0."""
    if kind in (Measurements, Sample):
        fields = dataclasses.fields(kind)
        defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
        value = defaults | value  # For a file from before those fields.
        return kind(*(_checked(f.name, f.type, value[f.name]) for f in fields))
    if Mapping[str, float] in (kind, *get_args(kind)) and value is not None:
        return {key: _checked(f"{name}.{key}", float, each) for key, each in value.items()}
    if type(value) in (int, float):
        is_wanted = float in (kind, *get_args(kind)) and value <= sys.float_info.max
        if is_wanted and (value > 0 or (value == 0 and kind is NonNegative)):
            return value
    elif type(value) in (kind, *get_args(kind)):
        return value
    raise ValueError(f"its {name} is {value!r:.40}")

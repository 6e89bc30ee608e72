"""A checkpoint that is open for reading, together with the base that it leaves out, if any."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from etils import epath

from paxlite.checkpoints import adapters, arrays, evaluation_weights
from paxlite.checkpoints.checked import Checked
from paxlite.checkpoints.damage import DamagedError
from paxlite.checkpoints.manifest import Manifest
from paxlite.checkpoints.origin import BaseError, Origin
from paxlite.checkpoints.pieces import Fill, Piece, name_of
from paxlite.errors import InputError
from paxlite.storage import paths


@dataclasses.dataclass(frozen=True)
class Bases:
    """How a base is found."""

    published: Callable[[str], Fill]  # From a published model's name or folder.
    init_from: str | None = None  # That of the run whose checkpoint is opened.

    def open(self, origin: Origin) -> Fill:
        if origin.step is None:
            return self.published(origin.place)
        path = paths.resolve(origin.place)
        # A new `INIT_FROM` that has not led to this checkpoint may lead to its own base.
        unused = origin.unused(self.init_from)
        return Opened(path, Manifest.read(path), Bases(self.published, unused)).merged()


class Opened:
    def __init__(self, path: epath.Path, manifest: Manifest, bases: Bases | None) -> None:
        """Without `bases`, only the arrays that it holds itself can be read."""
        self._path, self._manifest, self.origin = path, manifest, manifest.base
        self._init_from = bases.init_from if bases else None
        reader = arrays.Reader(path)
        stored_dtype = lambda name: jnp.dtype(manifest.arrays[name]["dtype"])
        self._own = Checked(lambda wanted, holders: reader.fill(wanted), stored_dtype)
        self._base: Checked | None = None
        if bases and manifest.base and manifest.base.is_left_out:
            self.origin = manifest.base.now(bases.init_from)
            with self._blamed_on_the_base():
                self._base = as_base(bases.open(self.origin))

    def fill(self, wanted: list[Piece], holders: int) -> None:
        is_held = lambda piece: name_of(piece.path) in self._manifest.arrays
        if held := list(filter(is_held, wanted)):
            self._own.fill(held, holders)
        if left_out := [piece for piece in wanted if not is_held(piece)]:
            assert self._base
            with self._blamed_on_the_base():
                self._base.fill(left_out, holders)

    def for_evaluation(self) -> Fill:
        """The weights as the optimizer means them to be used."""
        return evaluation_weights.filled_by(self.fill, self._manifest.arrays)

    def merged(self) -> Fill:
        """The same, with any adapters added to their kernels."""
        shapes = {name: entry["shape"] for name, entry in self._manifest.arrays.items()}
        return adapters.merged(self.for_evaluation(), shapes, self._manifest.lora_scale or 1)

    def verify(self) -> None:
        """Checks all that has been read. Every process must call it."""
        if wrong := self._own.first_wrong(self._manifest.arrays):
            raise DamagedError(f"{wrong} does not match its checksum.")
        if self._base and self.origin and (wrong := self._base.first_wrong(self.origin.arrays)):
            with self._blamed_on_the_base():
                raise InputError(f"{self.origin.place} now has other values for {wrong}")

    @contextlib.contextmanager
    def _blamed_on_the_base(self) -> Iterator[None]:
        assert self._manifest.base and self.origin
        try:
            yield
        except BaseError:  # Of the base's own base.
            raise
        except InputError as error:
            unused = self.origin.unused(self._init_from)
            raise self._manifest.base.refusal(self._path, str(error), unused) from error


def as_base(fill: Fill) -> Checked:
    """A base is summed in float32, so its checksums hold for any `FPROP_DTYPE`."""
    return Checked(fill, lambda name: np.dtype(np.float32))

"""A folder of checkpoints: saving one in the background, listing them, and retention.

A checkpoint counts only once it is committed, which it is only after it has been opened. On a disk
it is written as `STEP.partial` and then renamed. A bucket cannot rename, so there it is written in
place, with Orbax's marker file last.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from etils import epath

from paxlite.checkpoints import arrays, checksum, index, pieces
from paxlite.checkpoints.damage import TRY_AGAIN, DamagedError
from paxlite.checkpoints.manifest import Manifest
from paxlite.checkpoints.pieces import Share
from paxlite.errors import StorageError
from paxlite.experiment import Checkpointing
from paxlite.hardware import cluster
from paxlite.layers import lora
from paxlite.stages.train_step import State
from paxlite.stages.units import Bank
from paxlite.storage import paths
from paxlite.trees import Path

logger = logging.getLogger(__name__)

_PARTIAL = ".partial"
_COMMITTED = "commit_success.txt"
_CHANNEL = "saving"
SAVE_ADVICE = "Earlier checkpoints are whole. Make room, then run the same command again."


def steps_in(folder: epath.Path) -> list[int]:
    """The committed checkpoints' steps, oldest first."""
    with paths.storage_errors(f"list {folder}", TRY_AGAIN):
        return _committed_steps(folder)


def newest_manifest(folder: epath.Path, up_to: int | None = None) -> Manifest | None:
    """That of the newest checkpoint that has a whole one. The arrays are not looked at."""
    for step in reversed(steps_in(folder)):
        if up_to is None or step <= up_to:
            with contextlib.suppress(DamagedError):
                return Manifest.read(folder / str(step))
    return None


def without_base(state: State) -> State:
    return {
        name: own._replace(weights=lora.adapters_of(own.weights)) for name, own in state.items()
    }


def _committed_steps(folder: epath.Path) -> list[int]:
    return sorted(int(path.name) for path in _entries(folder) if _is_committed(path))


def _entries(folder: epath.Path) -> list[epath.Path]:
    """Checkpoints, whole or not. Whatever else a user keeps in the folder is left alone."""
    numbers = ((path, path.name.removesuffix(_PARTIAL)) for path in paths.children(folder))
    return [path for path, n in numbers if n.isdecimal() and n == str(int(n))]


def _is_committed(path: epath.Path) -> bool:
    return (path / _COMMITTED).exists() if paths.is_remote(path) else path.suffix != _PARTIAL


def _staging(path: epath.Path) -> epath.Path:
    return path if paths.is_remote(path) else path.with_suffix(_PARTIAL)


class Store:
    """Every process makes the same calls. Process 0 does what only one must."""

    def __init__(
        self, folder: epath.Path, settings: Checkpointing, check_lock: Callable[[], None]
    ) -> None:
        if settings.every_n_steps:
            index.check_path(folder)
        self.folder, self.settings, self._check_lock = folder, settings, check_lock
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, banks: Sequence[Bank], state: State, manifest: Manifest) -> int:
        """Copies `state` off the devices, and writes it in the background. Returns its bytes here.

        It first waits for the save before it, so the host never holds two copies.
        """
        self.wait()
        if manifest.base and manifest.base.is_left_out:
            state = without_base(state)
        shares = pieces.copy_to_host(banks, state)
        size = sum(piece.data.nbytes for share in shares.values() for piece in share.pieces)
        self._saving = self._thread.submit(self._write, shares, manifest)
        return size

    def wait(self) -> None:
        """Waits for the save under way, and raises its error if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def raise_if_failed(self) -> None:
        """The processes learn of it at different times. `wait` still raises it, on all."""
        if self._saving and self._saving.done():
            self._saving.result()

    def _write(self, shares: dict[Path, Share], manifest: Manifest) -> None:
        final = self.folder / str(manifest.step)

        def guarded(function: Callable[..., None], *args: object) -> Callable[[], None]:
            return lambda: paths.storage_errors(f"save {final}", SAVE_ADVICE)(function)(*args)

        try:
            cluster.on_leader(guarded(self._begin, final), _CHANNEL)
            with ThreadPoolExecutor(1) as summer:  # It runs while the writes wait on storage.
                own_sums = summer.submit(_checksums, shares)
                cluster.together(guarded(arrays.write, _staging(final), shares), _CHANNEL)
            sums = cluster.gather_on_leader(own_sums.result(), _CHANNEL).values()
            manifest = dataclasses.replace(manifest, arrays=_entries_for(shares, list(sums)))
            shares.clear()
            cluster.on_leader(guarded(self._commit, final, manifest), _CHANNEL)
        except Exception:
            if cluster.is_leader():
                with contextlib.suppress(Exception):  # The disk may be full because of this save.
                    self._check_lock()
                    self._remove_uncommitted()
            raise

    def _begin(self, final: epath.Path) -> None:
        self._check_lock()
        self._remove_uncommitted()
        _staging(final).mkdir(parents=True, exist_ok=True)

    def _commit(self, final: epath.Path, manifest: Manifest) -> None:
        staging = _staging(final)
        index.join(staging)
        manifest.write(staging)
        try:
            arrays.Reader(staging).check_all_open(Manifest.read(staging))
        except DamagedError as error:
            raise StorageError(
                f"cannot save {final}: what was written does not open: {error} Earlier checkpoints "
                "are whole. Check the storage, then run the same command again."
            ) from error
        self._check_lock()
        if staging == final:
            (final / _COMMITTED).write_text("")
        else:
            paths.flush(staging / "_METADATA")  # TensorStore flushes its files; Orbax does not.
            staging.rename(final)
            paths.flush(self.folder)
        self._remove_old()

    def _remove_old(self) -> None:
        keep, keep_every = self.settings.keep, self.settings.keep_every_n_steps
        for step in _committed_steps(self.folder)[:-keep] if keep else []:
            if not keep_every or step % keep_every:
                # Uncommitted first, so that a crash halfway leaves no damaged checkpoint.
                path = self.folder / str(step)
                if paths.is_remote(path):
                    paths.remove(path / _COMMITTED)
                else:
                    path.rename(_staging(path))
        self._remove_uncommitted()

    def _remove_uncommitted(self) -> None:
        for path in _entries(self.folder):
            if not _is_committed(path):
                paths.remove(path)


def _checksums(shares: Mapping[Path, Share]) -> dict[str, checksum.Checksum]:
    return {
        pieces.name_of(path): checksum.total(map(checksum.of_piece, share.pieces))
        for path, share in shares.items()
        if share.pieces
    }


def _entries_for(
    shares: Mapping[Path, Share], sums: Sequence[Mapping[str, checksum.Checksum]]
) -> dict[str, dict[str, object]]:
    """The manifest's entry for each array, from every process's share of its checksum."""
    names = {pieces.name_of(path): share for path, share in shares.items()}
    return {
        name: {
            "shape": share.shape,
            "dtype": share.dtype.name,
            "checksum": checksum.total(own[name] for own in sums if name in own),
        }
        for name, share in names.items()
    }

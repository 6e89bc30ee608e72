"""Finds the checkpoint to start from, checks that it is whole and fits, and loads it."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath

from paxlite.checkpoints import arrays, checksum, evaluation_weights, identity, pieces, store
from paxlite.checkpoints.damage import TRY_AGAIN, DamagedError
from paxlite.checkpoints.manifest import FILE_NAME, Manifest
from paxlite.errors import InputError, StorageError
from paxlite.hardware import cluster
from paxlite.stages.train_step import State, TrainStep, UnitState
from paxlite.storage import paths

logger = logging.getLogger(__name__)

_ATTEMPTS = 5  # At reading the newest checkpoint of a run that keeps removing it.


class _RemovedError(Exception):
    """The run that owns a checkpoint has removed it. Those that only read take no lock."""


@dataclasses.dataclass(frozen=True)
class Restored:
    path: epath.Path
    manifest: Manifest
    state: State  # Its optimizer state is None if only the weights were asked for.
    damaged: tuple[int, ...] = ()  # The newer steps that were passed over.


@dataclasses.dataclass(frozen=True)
class Restorer:
    """Loads checkpoints onto the layout of `train_step`. It changes nothing in storage."""

    train_step: TrainStep
    config: str
    weights_only: bool = False
    # What becomes of the arrays, given the way to read them. By default they go to the devices.
    take: Callable[[pieces.Fill], Any] | None = None
    other_run: bool = False  # Then the weights' shapes must match, but the model's settings not.

    def newest(self, folder: epath.Path, step: int | None = None) -> Restored | None:
        """The newest whole checkpoint in `folder`, or that of `step`. None if there is none."""
        steps = _steps_in(folder)
        for _ in range(_ATTEMPTS):
            try:
                return self._newest_of(folder, steps, step)
            except _RemovedError as removed:
                logger.info("%s was removed while it was read.", removed)
            if not (steps := _steps_in(folder)):
                raise StorageError(f"{folder} was emptied while it was read. Check the storage.")
        raise StorageError(
            f"the checkpoints in {folder} are removed faster than they can be read. Raise that "
            "run's CHECKPOINTS_TO_KEEP, or wait until it has stopped."
        )

    def _newest_of(self, folder: epath.Path, steps: list[int], step: int | None) -> Restored | None:
        if step is not None and step not in steps:
            raise InputError(
                f"--checkpoint_step is {step}, but {folder} has "
                f"{f'only the steps {steps}. Give one of those' if steps else 'no checkpoint'}."
            )
        damaged: list[int] = []
        for candidate in reversed(steps) if step is None else [step]:
            path = folder / str(candidate)
            try:
                return dataclasses.replace(self.load(path), damaged=tuple(damaged))
            except DamagedError as error:
                if candidate not in _steps_in(folder):
                    raise _RemovedError(path) from error
                logger.warning("The checkpoint %s is damaged: %s", path, error)
                damaged.append(candidate)
        if damaged:
            raise InputError(
                f"no checkpoint that was tried in {folder} is whole: {damaged}. Nothing was "
                "changed. Restore one from a copy, choose another with --checkpoint_step, or to "
                "start again, give another --job_log_dir."
            )
        return None

    def of_other_run(self, given: str) -> Restored:
        """The weights that `INIT_FROM` names: a run folder, or one checkpoint's."""
        other = dataclasses.replace(self, weights_only=True, other_run=True)
        path = paths.resolve(given)
        if _is_checkpoint(path):
            try:
                return other.load(path)
            except DamagedError as error:
                fault = f"is damaged: {error}" if _is_checkpoint(path) else "has just been removed."
                raise InputError(f"{path} {fault}", "INIT_FROM") from error
        if restored := other.newest(path / "checkpoints"):
            return restored
        raise InputError(
            f"INIT_FROM is {given!r}, but {path} holds no checkpoint. Give a run folder, one of "
            "its checkpoints/STEP, or a Hugging Face model.",
            "INIT_FROM",
        )

    def load(self, path: epath.Path) -> Restored:
        manifest = cluster.together(lambda: Manifest.read(path))
        if path.name.isdecimal() and int(path.name) != manifest.step:
            raise DamagedError(f"it holds step {manifest.step}. Give it that name.")
        self._check_fit(path, manifest, self.shapes)

        reader = cluster.together(lambda: arrays.Reader(path))
        sums: dict[str, list[checksum.Checksum]] = collections.defaultdict(list)

        def fill(wanted: list[pieces.Piece], holders: int) -> None:
            reader.fill(wanted)
            for piece in wanted:
                share = [*checksum.of_piece(piece), piece.data.size]
                sums[pieces.name_of(piece.path)] += [share] * holders

        if self.weights_only:
            state = self.taken(evaluation_weights.filled_by(fill, manifest.arrays))
        else:
            state = self.taken(fill)
        by_process = cluster.gather_on_leader(sums)
        cluster.on_leader(lambda: _verify(manifest, list(by_process.values())))
        return Restored(path, manifest, state)

    @property
    def shapes(self) -> Mapping[str, UnitState]:
        shapes = self.train_step.shapes
        if self.weights_only:
            return {name: state._replace(optimizer=None) for name, state in shapes.items()}
        return shapes

    def taken(self, fill: pieces.Fill) -> State:
        to_devices = functools.partial(
            pieces.copy_to_devices, self.train_step.executor.banks, self.shapes
        )
        return jax.block_until_ready(cluster.together(lambda: (self.take or to_devices)(fill)))

    def _check_fit(
        self, path: epath.Path, manifest: Manifest, shapes: Mapping[str, UnitState]
    ) -> None:
        executor = self.train_step.executor
        stored = {name: f"{a['dtype']}{a['shape']}" for name, a in manifest.arrays.items()}
        wanted = {
            pieces.name_of(where): f"{share.dtype.name}{list(share.shape)}"
            for where, share in pieces.stored_arrays(executor.banks, shapes).items()
        }
        misfits = identity.changes(stored, wanted, absent="none")
        weights = [line for line in misfits if line.startswith("weights.")]
        settings = identity.model_changes(manifest.model, identity.describe(executor.model))
        if weights or (settings and not self.other_run):
            what, lines, advice = "model", settings + weights, "give another --job_log_dir"
        elif misfits and not self.weights_only:
            what, lines = "optimizer", misfits
            advice = f"keep the weights alone with another --job_log_dir and INIT_FROM={path}"
        else:
            if settings:
                logger.warning(
                    "The weights of %s come from another model:%s", path, _list(settings)
                )
            return
        config = identity.config_changes(manifest.config, self.config)
        raise InputError(
            f"{path} holds another {what}. From the checkpoint to this run:{_list(lines)}\n"
            f"The config differs in:{_list(config)}\nChange that back, or "
            f"{'give another INIT_FROM' if self.other_run else advice}."
        )


def _steps_in(folder: epath.Path) -> list[int]:
    return cluster.on_leader(lambda: store.steps_in(folder))


def _is_checkpoint(path: epath.Path) -> bool:
    return cluster.on_leader(
        paths.storage_errors(f"read {path}", TRY_AGAIN)((path / FILE_NAME).exists)
    )


def _verify(manifest: Manifest, by_process: list[dict[str, list[checksum.Checksum]]]) -> None:
    """Every device's copy counts, so an array that is replicated n times adds up to n checksums."""
    for name, entry in manifest.arrays.items():
        shares = [share for sums in by_process for share in sums.get(name, ())]
        copies = sum(share[2] for share in shares) // math.prod(entry["shape"])
        if checksum.total(s[:2] for s in shares) != checksum.total([entry["checksum"]] * copies):
            raise DamagedError(f"{name} does not match its checksum.")


def _list(lines: list[str], limit: int = 12) -> str:
    shown = [*lines[:limit], f"and {len(lines) - limit} more"] if len(lines) > limit else lines
    return "".join(f"\n  {line}" for line in shown or ["nothing"])

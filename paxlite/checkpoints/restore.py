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

from paxlite.checkpoints import (
    arrays,
    carry_over,
    checksum,
    configs,
    evaluation_weights,
    identity,
    pieces,
    store,
)
from paxlite.checkpoints.carry_over import Arrays, CarryOver
from paxlite.checkpoints.damage import TRY_AGAIN, DamagedError
from paxlite.checkpoints.manifest import FILE_NAME, Manifest
from paxlite.errors import InputError, StorageError
from paxlite.hardware import cluster
from paxlite.stages.train_step import BankState, State, TrainStep, weights_of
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
        self._check_model(path, manifest)
        carried = None if self.weights_only else self._carry_over(path, manifest)

        reader = cluster.together(lambda: arrays.Reader(path))
        sums: dict[str, list[checksum.Checksum]] = collections.defaultdict(list)

        def fill(wanted: list[pieces.Piece], holders: int) -> None:
            reader.fill(wanted)
            for piece in wanted:
                share = [*checksum.of_piece(piece), piece.data.size]
                sums[pieces.name_of(piece.path)] += [share] * holders

        if self.weights_only:
            state = self.taken(evaluation_weights.filled_by(fill, manifest.arrays))
        elif carried:
            state = self._taken_in_part(fill, carried, manifest)
        else:
            state = self.taken(fill)
        by_process = cluster.gather_on_leader(sums)
        cluster.on_leader(lambda: _verify(manifest, list(by_process.values())))
        if carried:
            _say_what_is_carried(path, carried)
        return Restored(path, manifest, state)

    @property
    def shapes(self) -> Mapping[str, BankState]:
        shapes = self.train_step.shapes
        if self.weights_only:
            return {name: state._replace(optimizer=None) for name, state in shapes.items()}
        return shapes

    def taken(self, fill: pieces.Fill) -> State:
        to_devices = functools.partial(
            pieces.copy_to_devices, self.train_step.executor.banks, self.shapes
        )
        return jax.block_until_ready(cluster.together(lambda: (self.take or to_devices)(fill)))

    def _taken_in_part(self, fill: pieces.Fill, carried: CarryOver, manifest: Manifest) -> State:
        """What is not carried over is as at the start of a run from these weights."""
        # A weight that leaves its optimizer behind becomes what that optimizer meant it to be.
        left = {name: a for name, a in manifest.arrays.items() if name not in carried.in_use}
        fill = evaluation_weights.filled_by(fill, left)
        banks, fresh = self.train_step.executor.banks, {}
        if missing := [
            where
            for where in pieces.stored_arrays(banks, self.shapes)
            if where[0] == "optimizer" and pieces.name_of(where) not in carried.sources
        ]:
            # It waits on the host, so that the devices never hold two states.
            weights = weights_of(dataclasses.replace(self, weights_only=True).taken(fill))
            fresh = pieces.copy_all_held(banks, self.train_step.init(weights), missing)
            del weights
        return self.taken(carried.filled_by(fill, fresh))

    @functools.cached_property
    def _wanted(self) -> Arrays:
        shares = pieces.stored_arrays(self.train_step.executor.banks, self.shapes)
        return {
            pieces.name_of(where): {"shape": list(share.shape), "dtype": share.dtype.name}
            for where, share in shares.items()
        }

    def _misfits(self, manifest: Manifest) -> list[str]:
        stored, wanted = (
            {name: f"{array['dtype']}{array['shape']}" for name, array in listed.items()}
            for listed in (manifest.arrays, self._wanted)
        )
        return configs.changes(stored, wanted, absent="none")

    def _check_model(self, path: epath.Path, manifest: Manifest) -> None:
        weights = [line for line in self._misfits(manifest) if line.startswith("weights.")]
        model = identity.describe(self.train_step.executor.model)
        settings = identity.model_changes(manifest.model, model)
        if weights or (settings and not self.other_run):
            raise self._refusal(
                manifest,
                f"{path} holds another model. From the checkpoint to this run:",
                settings + weights,
                f"give another {'INIT_FROM' if self.other_run else '--job_log_dir'}",
            )
        if settings:
            logger.warning("The weights of %s come from another model:%s", path, _list(settings))

    def _carry_over(self, path: epath.Path, manifest: Manifest) -> CarryOver | None:
        """How the stored optimizer's state serves this run. None if it does as it is."""
        start_anew = f"keep the weights alone with another --job_log_dir and INIT_FROM={path}"
        is_regrouped = manifest.expressions != self.train_step.optimizer.expressions
        if is_regrouped and (joined := carry_over.joined_weights(manifest.arrays)):
            fault = f"in {path} the optimizer's state cannot be told apart weight by weight:"
            raise self._refusal(manifest, fault, joined, start_anew)
        if not (misfits := self._misfits(manifest)):
            return None
        carried = carry_over.plan(manifest.arrays, self._wanted)
        if not carried.sources:
            fault = f"{path} holds another optimizer. From the checkpoint to this run:"
            raise self._refusal(manifest, fault, misfits, start_anew)
        if carried.out_of_step:
            raise self._refusal(
                manifest,
                "a layer's weights in one group share a count of steps, but in "
                f"{path} these have not taken as many with this optimizer as the others:",
                carried.out_of_step,
                "keep them apart: put the expression that did so before, in FROZEN or in a group, "
                f"in PARAMETER_GROUPS as ('EXPRESSION', {{}}). Or {start_anew}",
            )
        return carried

    def _refusal(self, manifest: Manifest, fault: str, lines: list[str], advice: str) -> InputError:
        config = configs.config_changes(manifest.config, self.config)
        return InputError(
            f"{fault}{_list(lines)}\nThe config differs in:{_list(config)}\n"
            f"Change that back, or {advice}."
        )


def _say_what_is_carried(path: epath.Path, carried: CarryOver) -> None:
    logger.info("The optimizer's state is carried over for %d weights.", len(carried.kept))
    if carried.fresh:
        logger.info("It starts afresh, from a count of 0, for:%s", _list(carried.fresh, 4))
    if carried.dropped:
        logger.info("It stays behind in %s for:%s", path, _list(carried.dropped, 4))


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

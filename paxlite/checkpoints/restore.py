"""Finds the checkpoint to start from, checks that it is whole and fits, and loads it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping

import jax
from etils import epath

from paxlite.checkpoints import (
    adapters,
    carry_over,
    configs,
    evaluation_weights,
    identity,
    pieces,
    store,
)
from paxlite.checkpoints.carry_over import CarryOver
from paxlite.checkpoints.checked import Arrays
from paxlite.checkpoints.damage import TRY_AGAIN, DamagedError
from paxlite.checkpoints.manifest import FILE_NAME, Manifest
from paxlite.checkpoints.opened import Bases, Opened, as_base
from paxlite.checkpoints.origin import Origin
from paxlite.errors import InputError, StorageError
from paxlite.hardware import cluster
from paxlite.layers import lora
from paxlite.stages.train_step import BankState, State, TrainStep, weights_of
from paxlite.storage import paths
from paxlite.storage.json_values import Json
from paxlite.trees import Tree

logger = logging.getLogger(__name__)

_ATTEMPTS = 5  # At reading the newest checkpoint of a run that keeps removing it.


class _RemovedError(Exception):
    """The run that owns a checkpoint has removed it. Those that only read take no lock."""


@dataclasses.dataclass(frozen=True)
class Restored:
    path: epath.Path
    manifest: Manifest
    state: State  # Its optimizer state is None if only the weights were asked for.
    base: Origin | None  # Of a model with adapters.
    damaged: tuple[int, ...] = ()  # The newer steps that were passed over.


@dataclasses.dataclass(frozen=True)
class Restorer:
    """Loads checkpoints onto the layout of `train_step`. It changes nothing in storage."""

    train_step: TrainStep
    config: str
    weights_only: bool = False
    # What becomes of the arrays, given the way to read them. By default they go to the devices.
    take: Callable[[pieces.Fill], Tree] | None = None
    bases: Bases | None = None  # For a checkpoint that leaves its base out.
    # The `INIT_FROM` that is read. Then the weights' shapes must match, but no setting.
    other_run: str | None = None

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
            has = f"only the steps {steps}. Give one of those" if steps else "no checkpoint"
            raise InputError(f"--checkpoint_step is {step}, but {folder} has {has}.")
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
        bases = self.bases and Bases(self.bases.published)
        other = dataclasses.replace(self, weights_only=True, bases=bases, other_run=given)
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

        opened = cluster.together(lambda: Opened(path, manifest, self.bases))
        base = opened.origin
        if self.other_run and not self._has_same_adapters(manifest):
            if manifest.lora_scale:
                logger.info("The adapters in %s are merged into its weights.", path)
            origin = Origin(self.other_run, str(path), step=manifest.step)
            state, base = self.started(opened.merged(), origin)
        elif self.weights_only:
            state = self.taken(opened.for_evaluation())
        elif carried:
            state = self._taken_in_part(opened.fill, carried, manifest)
        else:
            state = self.taken(opened.fill)
        opened.verify()
        if carried:
            _say_what_is_carried(path, carried)
        if base and self.other_run:
            base = dataclasses.replace(base, init_from=self.other_run)
        return Restored(path, manifest, state, base)

    def started(self, fill: pieces.Fill, origin: Origin) -> tuple[State, Origin | None]:
        """The weights that `fill` reads. If the model has adapters, they are a new one's base."""
        model = self.train_step.executor.model
        if not model.lora:
            return self.taken(fill), None
        base, key = as_base(fill), model.layers_key(jax.random.key(self.train_step.seed))
        state = self.taken(adapters.with_new(base.fill, key))
        arrays = {
            name: {"shape": self._wanted[name]["shape"], "dtype": "float32", "checksum": checksum}
            for name, checksum in base.checksums().items()
        }
        return state, dataclasses.replace(origin, arrays=arrays)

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

    def _misfits(self, manifest: Manifest, among: Callable[[str], bool] = bool) -> list[str]:
        """Of the arrays whose names are `among` those meant."""
        has_base = manifest.lora_scale or self.train_step.executor.model.lora

        def form(name: str, array: Mapping[str, Json]) -> str:
            is_cast = has_base and name.startswith("weights.")  # It follows `FPROP_DTYPE`.
            return f"{'' if is_cast else array['dtype']}{array['shape']}"

        stored, wanted = (
            {name: form(name, array) for name, array in listed.items() if among(name)}
            for listed in (manifest.with_base, self._wanted)
        )
        return configs.changes(stored, wanted, absent="none")

    def _weight_misfits(self, manifest: Manifest, of_adapters: bool) -> list[str]:
        def is_meant(name: str) -> bool:
            path = name.split(".")
            return path[0] == "weights" and lora.is_adapter(path) == of_adapters

        return self._misfits(manifest, is_meant)

    def _adapter_changes(self, manifest: Manifest) -> list[str]:
        own = self.train_step.executor.model.lora
        changes = self._weight_misfits(manifest, of_adapters=True)
        if own and manifest.lora_scale not in (None, own.scale):
            changes.insert(0, f"LORA_ALPHA over LORA_RANK: {manifest.lora_scale} -> {own.scale}")
        return changes

    def _has_same_adapters(self, manifest: Manifest) -> bool:
        return bool(manifest.lora_scale) and not self._adapter_changes(manifest)

    def _check_model(self, path: epath.Path, manifest: Manifest) -> None:
        weights = self._weight_misfits(manifest, of_adapters=False)
        model = identity.describe(self.train_step.executor.model)
        settings = identity.model_changes(manifest.model, model)
        if weights or (settings and not self.other_run):
            raise self._refusal(
                manifest,
                f"{path} holds another model. From the checkpoint to this run:",
                settings + weights,
                f"give another {'INIT_FROM' if self.other_run else '--job_log_dir'}",
            )
        if not self.other_run and (changes := self._adapter_changes(manifest)):
            raise self._refusal(
                manifest,
                f"{path} does not have this run's adapters. From the checkpoint to this run:",
                changes,
                f"start from its weights with another --job_log_dir and INIT_FROM={path}",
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
        carried = carry_over.plan(manifest.with_base, self._wanted)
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


def _list(lines: list[str], limit: int = 12) -> str:
    shown = [*lines[:limit], f"and {len(lines) - limit} more"] if len(lines) > limit else lines
    return "".join(f"\n  {line}" for line in shown or ["nothing"])

"""Where weights come from: the run's own checkpoint, another run's, or a published model."""

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

from paxlite.checkpoints import identity
from paxlite.checkpoints.opened import Bases
from paxlite.checkpoints.origin import BaseError, Origin
from paxlite.checkpoints.pieces import Fill, read_whole, stored_arrays
from paxlite.checkpoints.restore import Restored, Restorer
from paxlite.data.tokenizers import Bytes
from paxlite.errors import InputError
from paxlite.hardware import cluster
from paxlite.huggingface.from_model import architecture_of
from paxlite.huggingface.reading import Published, is_published
from paxlite.jobs.job import Job
from paxlite.run.run_folder import RunFolder
from paxlite.stages.executor import ByBank
from paxlite.stages.train_step import weights_of
from paxlite.storage import hub
from paxlite.trees import Tree

logger = logging.getLogger(__name__)

Take = Callable[[Fill, str], Tree]  # Is given the way to read the weights, and their own dtype.


class Loaded(NamedTuple):
    step: int
    weights: ByBank  # Empty if a `Take` has had them.
    base: Origin | None  # Of a model with adapters.


def newest(job: Job, take: Take | None = None, with_base: bool = True) -> Loaded:
    """Those of the run's newest checkpoint, or with none, of `INIT_FROM`. Nothing is written.

    Without `with_base`, `take` may read only adapters.
    """
    restorer = _restorer(job, take, "float32")
    if not with_base:
        restorer = dataclasses.replace(restorer, bases=None)
    own = job.folder and restorer.newest(RunFolder(job.folder).checkpoints, job.checkpoint_step)
    if own:
        logger.info("The weights come from %s.", own.path)
        _warn_of_rotary_changes(job, own)
        return Loaded(own.manifest.step, weights_of(own.state or {}), own.base)
    if not job.experiment.checkpointing.init_from:
        raise InputError(
            f"there is no checkpoint{f' in {job.folder}' if job.folder else ''}. "
            "Give the --job_log_dir of a run that has one, or set INIT_FROM."
        )
    return initial(job, take)


def initial(job: Job, take: Take | None = None) -> Loaded:
    """Those that `INIT_FROM` names."""
    assert job.experiment.checkpointing.init_from
    source: str = job.experiment.checkpointing.init_from
    cluster.on_leader(lambda: hub.check_exists(source, "INIT_FROM"))
    if cluster.on_leader(lambda: is_published(source)):
        published = cluster.together(lambda: _fitting(job, Published(source, "INIT_FROM")))
        dtype = cluster.together(lambda: published.dtype)
        origin = Origin(source, published.place, published.revision)
        state, base = _restorer(job, take, dtype).started(published.fill, origin)
    else:
        try:
            restored = _restorer(job, take, "float32").of_other_run(source)
        except BaseError as error:  # This run's own `INIT_FROM` cannot name the copy too.
            raise InputError(
                f"{error} With a copy, export {source} first, and start from that export."
            ) from error
        _warn_of_rotary_changes(job, restored)
        source, state, base = str(restored.path), restored.state, restored.base
    logger.info("The weights come from %s.", source)
    return Loaded(0, weights_of(state or {}), base)


def check(job: Job) -> None:
    """Holds the newest weights to their checksums, with one array in memory at a time."""

    def read_all(fill: Fill, dtype: str) -> None:
        for path, share in stored_arrays(job.executor.banks, job.train_step.shapes).items():
            if path[0] == "weights":
                read_whole(fill, path, share)

    newest(job, read_all)


def bases(job: Job) -> Bases:
    return Bases(lambda place: Published(place).fill, job.experiment.checkpointing.init_from)


def _restorer(job: Job, take: Take | None, dtype: str) -> Restorer:
    with_dtype = (lambda fill: take(fill, dtype)) if take else None
    return Restorer(
        job.train_step, job.config, weights_only=True, take=with_dtype, bases=bases(job)
    )


def _warn_of_rotary_changes(job: Job, restored: Restored) -> None:
    described = identity.describe(job.experiment.model)
    if changes := identity.rotary_changes(restored.manifest.model, described):
        logger.warning("Changed since %s was saved:\n  %s", restored.path, "\n  ".join(changes))


def _fitting(job: Job, published: Published) -> Published:
    own = architecture_of(job.experiment.model)
    if differences := own.differences(published.architecture.with_rotary_of(own)):
        raise InputError(
            f"this is not the model that {published.given} holds: its {'; '.join(differences)}. "
            "Use the settings that `paxlite import` prints.",
            "INIT_FROM",
        )
    pairs = dict.fromkeys(zip(published.architecture.rotaries, own.rotaries, strict=True))
    if changes := [f"{old} -> {new}" for old, new in pairs if old != new]:
        logger.warning("Changed from %s:\n  %s", published.given, "\n  ".join(changes))
    if not job.experiment.data.vocab_path and published.architecture.vocab > Bytes.vocab_size:
        logger.warning(
            "VOCAB_PATH is None, so text is read as bytes, not as %s reads it.", published.given
        )
    return published

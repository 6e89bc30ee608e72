"""From a command's flags to its config, and on to a job with devices."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence

from absl.flags import FlagValues

from paxlite import config
from paxlite.checkpoints import configs
from paxlite.cli import flags
from paxlite.errors import InputError
from paxlite.hardware import cluster
from paxlite.jobs import backend
from paxlite.jobs.job import Job
from paxlite.stages.runtime import device_errors
from paxlite.storage import paths

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 300  # For the other processes to start.


def run_files(given: FlagValues, defaults_will_do: bool = False) -> list[str]:
    """The gin files; with none given, the config that the run folder holds."""
    if given.gin_file:
        return given.gin_file
    if given.job_log_dir:
        stored = paths.resolve(given.job_log_dir) / "config.gin"
        with paths.storage_errors(f"read {stored}", "", InputError):
            if stored.exists():
                logger.info("No --gin_file: reading %s.", stored)
                return [str(stored)]
    if not (defaults_will_do or given.gin_bindings or given.tfds_data_dir):
        raise InputError("there is no config. Try --gin_file=tiny.gin, or see --help.")
    return []


def load(
    given: FlagValues, files: Sequence[str], first: Sequence[str] = (), with_loggers: bool = False
) -> config.Config:
    search_paths = [path for listed in given.gin_search_paths for path in listed.split(",")]
    if ignored := [f"--{name}" for name in ("exp", "pmap_use_tensorstore") if given[name].present]:
        verb = "means" if len(ignored) == 1 else "mean"
        logger.info("%s %s nothing here: the gin files say it all.", " and ".join(ignored), verb)
    bindings = [*first, *_from_pax_flags(given), *given.gin_bindings]
    return config.load(
        files, bindings, search_paths, given.gin_import, given.mesh_selector, with_loggers
    )


def _from_pax_flags(given: FlagValues) -> Iterator[str]:
    if given.vocab_path is not None:
        yield f"VOCAB_PATH = {given.vocab_path!r}"
    if given.tfds_data_dir is not None:
        folder = os.path.abspath(os.path.expanduser(given.tfds_data_dir))
        yield f"paxlite.folder_split.folder = {folder!r}"
        yield "paxlite.folder_split.data_format = %DATA_FORMAT"
        for macro, split in (("TRAIN_FILES", "train"), ("EVAL_FILES", "validation")):
            yield f"{macro} = @{split}/paxlite.folder_split()"
            yield f"{split}/paxlite.folder_split.split = {split!r}"


@contextlib.contextmanager
def job(
    given: FlagValues,
    files: Sequence[str],
    bindings: Sequence[str] = (),
    takes_steps: bool = True,
    called_at: float | None = None,
    with_loggers: bool = False,
) -> Iterator[Job]:
    """Reads the config, joins the other processes, and starts the devices."""
    loaded = load(given, files, bindings, with_loggers)
    with loaded.placing_errors(), device_errors():
        yield started(given, loaded, _PATIENCE_SECONDS, takes_steps, called_at)


def started(
    given: FlagValues,
    loaded: config.Config,
    patience_seconds: int,
    takes_steps: bool = True,
    called_at: float | None = None,
) -> Job:
    """Joins the other processes, if they all come in time, and starts the devices."""
    if flags.is_distributed(given):
        ids = given.local_device_ids and list(map(int, given.local_device_ids))
        by_hand = given.coordinator_address, given.num_processes, given.process_id
        timeout = loaded.experiment.training.peer_timeout_seconds
        cluster.join(*by_hand, ids, timeout, patience_seconds)
        if not cluster.is_leader():
            logging.getLogger("paxlite").setLevel(logging.ERROR)
        _check_all_agree(f"{loaded.text}--checkpoint_step = {given.checkpoint_step}")
    devices = backend.devices_for(loaded.experiment, may_restart=called_at is not None)
    if takes_steps:
        loaded.check(len(devices))
    folder, step = given.job_log_dir, given.checkpoint_step
    return Job(loaded.experiment, loaded.text, devices, folder, step, called_at, loaded.lasting)


@contextlib.contextmanager
def job_on_one_device(given: FlagValues) -> Iterator[Job]:
    """The run's model as one stage, whatever hardware it was trained on."""
    loaded = load(given, run_files(given))
    experiment = loaded.experiment.on_one_device()
    with loaded.placing_errors():
        devices = backend.devices_for(experiment)[:1]
        yield Job(experiment, loaded.text, devices, given.job_log_dir, given.checkpoint_step)


def _check_all_agree(settings: str) -> None:
    leaders = cluster.on_leader(lambda: settings)
    for rank, changes in cluster.gather(configs.config_changes(leaders, settings) or None).items():
        raise InputError(
            f"process {rank} has another config than process 0 ({'; '.join(changes)}). "
            "Give every process the same files and bindings."
        )

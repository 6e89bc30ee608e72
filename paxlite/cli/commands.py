"""What each command does with its flags."""

import json
import logging
import shlex
from collections.abc import Callable
from typing import NamedTuple

from absl.flags import FlagValues
from etils import epath

from paxlite.cli import flags, startup
from paxlite.data.dataset import Dataset, RandomTokens
from paxlite.errors import InputError, StuckError
from paxlite.hardware import cluster, compiler_options, host
from paxlite.jobs import backend
from paxlite.jobs.job import Job
from paxlite.run import wandb_logger
from paxlite.run.metrics import Row
from paxlite.storage import paths

logger = logging.getLogger(__name__)
_MESH_MARGIN = 0.1  # What --search_mesh leaves free, unless --margin says.

# The jobs are imported where they are used: Orbax takes seconds, and `config` has no need of it.


class Trained(NamedTuple):
    status: int
    folder: epath.Path
    metrics: Row


def train(given: FlagValues) -> int:
    return trained(given).status


def trained(given: FlagValues, called_at: float | None = None) -> Trained:
    """For the command, and with `called_at`, for `paxlite.train`."""
    from paxlite.jobs.trainer import Trainer

    files = startup.run_files(given)
    with startup.job(given, files, called_at=called_at, with_loggers=True) as job:
        _set_allocator(job)
        trainer = Trainer(job)
        logger.info("Run folder: %s", trainer.folder.path)
        if not given.job_log_dir:
            more = [f"--gin_import={module}" for module in given.gin_import]
            command = shlex.join(["paxlite", f"--job_log_dir={trainer.folder.path}", *more])
            logger.info("To resume it: %s", command)
        return Trained(trainer.run(), trainer.folder.path, trainer.metrics.latest)


def print_config(given: FlagValues) -> int:
    files = startup.run_files(given, defaults_will_do=True)
    loaded = startup.load(given, files, with_loggers=True)
    loaded.check()
    with loaded.placing_errors():
        loaded.experiment.training.check_can_finish()
        wandb_logger.check_installed(loaded.experiment.training.loggers)
    if options := loaded.experiment.compiler_options:
        backend.use_no_accelerator()
        with loaded.placing_errors():
            compiler_options.check_ahead(options)
    _print(loaded.text.removesuffix("\n"))
    return 0


def evaluate(given: FlagValues) -> int:
    from paxlite.jobs import evaluation

    with startup.job(given, startup.run_files(given)) as job:
        _print_once(json.dumps(evaluation.evaluate_checkpoint(job)))
    return 0


def plan(given: FlagValues) -> int:
    from paxlite.planner import plot, tables
    from paxlite.planner.request import Request

    backend.use_no_accelerator()
    on_device, on_host = flags.size(given, "device_memory"), flags.size(given, "host_memory")
    loaded = startup.load(given, startup.run_files(given))
    request = Request(loaded.experiment, given.topology, on_device, on_host, given.machine)
    with loaded.placing_errors():
        if given.search_mesh:
            request.check_compiler_options()
            loaded.check_can_be_set((*tables.WITH_THE_MESH, *tables.SEARCHED))
            margin = _MESH_MARGIN if given.margin is None else given.margin
            result, entries = request.searched_with_mesh(margin)
            logger.info("%s", tables.runners_up(entries))
            found = [tables.mesh_as_gin(result), tables.as_gin(result)]
        else:
            loaded.check(request.machine.mesh.total.size)
            request.check_compiler_options()
            if given.search:
                loaded.check_can_be_set(tables.SEARCHED)
            result = request.searched(given.margin or 0) if given.search else request.plan()
            found = [tables.as_gin(result)] if given.search else []
    text = tables.as_text(result, request.source)
    if found:
        logger.info("%s", text)
        text = "\n".join(found)
    _print(json.dumps(tables.as_json(result)) if given.json else text)
    if given.plot:
        plot.draw(result, given.plot)
    return 0


def doctor(given: FlagValues) -> int:
    from paxlite.doctor.examination import Examination

    def start() -> Job:
        job = startup.started(given, loaded, loaded.experiment.training.peer_timeout_seconds)
        _set_allocator(job)
        return job

    loaded = startup.load(given, startup.run_files(given, defaults_will_do=True))
    examination = Examination(loaded.experiment.training)
    report = lambda: json.dumps(examination.as_json()) if given.json else examination.as_text()
    try:
        with loaded.placing_errors():
            examination.run(start)
    except StuckError:
        _print(report())  # By every process, since they may not have seen the same.
        raise
    _print_once(report())
    if given.output and examination.measurements and cluster.is_leader():
        examination.measurements.write(given.output)
        logger.info("To plan by these speeds: paxlite plan --machine=%s ...", given.output)
    return 0 if examination.ok else 1


def import_model(given: FlagValues, model: str) -> int:
    from paxlite.huggingface.reading import Published

    published = Published(model)
    logger.info("%s is a %s, in %s.", model, published.family.class_name, published.dtype)
    _print(published.as_gin())
    return 0


def export_model(given: FlagValues) -> int:
    from paxlite.jobs import export

    backend.use_no_accelerator()
    with startup.job_on_one_device(given) as job:
        _print(export.run(job, given.output_dir, given.dtype, given.adapter))
    return 0


def sample(given: FlagValues) -> int:
    from paxlite.jobs import sampling

    options = sampling.Options(
        given.prompt, given.max_tokens, given.temperature, given.top_k, given.chat
    )
    with startup.job_on_one_device(given) as job:
        _print(sampling.run(job, options))
    return 0


def report_runs(given: FlagValues, *folders: str) -> int:
    from paxlite.jobs import report

    runs = [report.Run.read(folder) for folder in folders]
    picture = given.output or "report.png"
    report.draw(runs, picture)
    _print("\n".join(run.summary() for run in runs))
    logger.info("The picture is %s.", picture)
    return 0


def tokenize(given: FlagValues) -> int:
    loaded = startup.load(given, startup.run_files(given))
    data, model = loaded.experiment.data, loaded.experiment.model
    with loaded.placing_errors():
        if isinstance(data.train_files, RandomTokens) and not data.eval_files:
            raise InputError("TRAIN_FILES is random tokens. Give it files.", "TRAIN_FILES")
        dataset = Dataset(data, model.max_seq_len, model.vocab_size)
        dataset.training(seed=0)
        if data.eval_files:
            for name in data.eval_sets:
                dataset.evaluation(name)
    _print(dataset.cache.folder)
    return 0


def preview(given: FlagValues) -> int:
    from paxlite.jobs import preview

    backend.use_no_accelerator()
    with startup.job_on_one_device(given) as job:
        _print(preview.run(job, given.rows))
    return 0


def bench_checkpoints(given: FlagValues) -> int:
    from paxlite.jobs import checkpoint_bench

    attributes = flags.node_attributes(given.node_attribute, checkpoint_bench.COLUMNS)
    options = checkpoint_bench.Options(
        given.rounds, given.min_step_seconds, given.metrics_path, attributes
    )
    sizes = []
    if given.parameters is not None:
        sizes = checkpoint_bench.sized_model(flags.parameter_count(given.parameters))
    with startup.job(given, given.gin_file, sizes, takes_steps=False) as job:
        if sizes and any(block.stacked for block in job.experiment.model.distinct_blocks):
            raise InputError(
                "--parameters sizes a dense model, but this one has experts. Leave the flag out, "
                "and size the model with NUM_LAYERS or NUM_EXPERTS."
            )
        _print_once(checkpoint_bench.run(job, options))
    return 0


BY_NAME: dict[str, Callable[..., int]] = {
    "train": train,
    "config": print_config,
    "eval": evaluate,
    "plan": plan,
    "doctor": doctor,
    "import": import_model,
    "export": export_model,
    "sample": sample,
    "report": report_runs,
    "tokenize": tokenize,
    "preview": preview,
    "checkpoint_bench": bench_checkpoints,
}


def _set_allocator(job: Job) -> None:
    if job.devices[0].platform == "cpu" and job.experiment.training.keep_freed_memory:
        host.keep_freed_memory()


def _print_once(text: str) -> None:
    if cluster.is_leader():
        _print(text)


def _print(result: object) -> None:
    with paths.storage_errors("write the result to standard output", ""):
        print(result, flush=True)

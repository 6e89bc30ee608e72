"""`NUM_EPOCHS`, as the step at which a run ends."""

import dataclasses
import logging
import math

from paxlite.data.dataset import RandomTokens
from paxlite.data.mixture import Mixture
from paxlite.errors import INT32_MAX, InputError
from paxlite.jobs.job import Job

logger = logging.getLogger(__name__)


def as_steps(job: Job, rows: Mixture, step: int, examples: int) -> Job:
    """The job with the steps that its epochs come to, if it has any. The schedule follows.

    It goes by the rows that the sources have given after `step` steps on `examples` rows, so the
    epochs still hold if the batch size or the rows' length has changed on the way.
    """
    epochs = job.experiment.training.num_epochs
    if epochs is None:
        return job
    if isinstance(job.experiment.data.train_files, RandomTokens):
        raise InputError("random tokens have no epochs. Give MAX_STEPS.", "NUM_EPOCHS")
    in_one = sum(source.epoch_rows for source in rows.sources)
    given = sum(position.rows for position in rows.positions(examples)[: len(rows.sources)])
    left = round(epochs * in_one, 6) - given  # 1.1 times 100 is a little over 110.
    steps = max(1, step, step + math.ceil(left / job.batch_size))
    fact = (
        f"NUM_EPOCHS is {epochs:g}. With {in_one:,} rows in an epoch and {job.batch_size} in a "
        f"batch, the run ends at step {steps:,}."
    )
    if steps > INT32_MAX:
        raise InputError(f"{fact} Steps are counted in 32 bits: give fewer.", "NUM_EPOCHS")
    assert job.lasting
    try:
        experiment = job.lasting(steps)
    except InputError as error:
        raise InputError(f"{fact} But then {error}", "NUM_EPOCHS", *error.macros) from error
    logger.info("%s", fact)
    return dataclasses.replace(job, experiment=experiment)

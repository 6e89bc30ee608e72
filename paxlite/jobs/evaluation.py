"""The loss on held-out data: during a run, and as `paxlite eval`."""

import itertools
import logging
import math
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from paxlite.data.rows import Rows
from paxlite.hardware import cluster
from paxlite.jobs import preflight, weights
from paxlite.jobs.job import Job
from paxlite.layers.loss import LOSS, TOKENS
from paxlite.run import metrics
from paxlite.stages.executor import ByBank, ByUnit
from paxlite.storage.json_values import JsonObject

logger = logging.getLogger(__name__)


class Score(NamedTuple):
    loss_sum: float
    tokens: int

    @property
    def loss(self) -> float:
        return self.loss_sum / self.tokens if self.tokens else math.nan


class Scores(NamedTuple):
    total: Score  # Over the tokens of all the sets.
    named: dict[str, Score]

    def as_metrics(self) -> dict[str, float]:
        apart = {f"eval_loss/{name}": score.loss for name, score in self.named.items()}
        return {"eval_loss": self.total.loss} | apart

    def __str__(self) -> str:
        apart = "".join(f"  {name} {score.loss:.3f}" for name, score in self.named.items())
        return f"held-out loss {self.total.loss:.3f}{apart}"


def score(
    job: Job,
    stored: ByBank,
    sets: Mapping[str | None, Rows],
    interrupted: Callable[[], bool] = lambda: False,
) -> Scores | None:
    """The loss over `EVAL_STEPS` batches of each set, or all. None if it is `interrupted`."""
    working = job.executor.prepare(stored)
    total, named = Score(0.0, 0), {}
    for name, rows in sets.items():
        found = _score_rows(job, working, rows, interrupted)
        if found is None:
            return None
        total = Score(total.loss_sum + found.loss_sum, total.tokens + found.tokens)
        if name is not None:
            named[name] = found
    return Scores(total, named)


def _score_rows(
    job: Job, working: ByUnit, rows: Rows, interrupted: Callable[[], bool]
) -> Score | None:
    executor, own = job.executor, np.zeros(2)
    batches = rows.batches(job.batch_size, wanted=executor.local_rows(job.batch_size))
    batches = itertools.islice(batches, job.experiment.training.eval_steps)
    while batch := cluster.together(lambda: next(batches, None)):
        if interrupted():
            return None
        sums = executor.evaluate(working, executor.place(batch))
        own += [_held_here(sums[LOSS]), _held_here(sums[TOKENS])]
    loss_sum, tokens = np.sum(list(cluster.gather(own.tolist()).values()), axis=0)
    return Score(float(loss_sum), int(tokens))


def _held_here(by_replica: jax.Array) -> float:
    """This process's part of a sum. Of a shard that is replicated, one process has it."""
    shards = (shard for shard in by_replica.addressable_shards if shard.replica_id == 0)
    return sum(float(np.sum(np.asarray(shard.data))) for shard in shards)


def evaluate_checkpoint(job: Job) -> JsonObject:
    """Scores the run's newest checkpoint, or with none, `INIT_FROM`. It writes nothing."""
    sets = job.held_out_sets()
    _say_what_is_left_out(job, sets)
    step, loaded, _ = weights.newest(job)
    preflight.run(job)
    scores = score(job, loaded, sets)
    assert scores
    loss = scores.total.loss
    perplexity = math.exp(loss) if loss < math.log(sys.float_info.max) else None
    result = {"step": step, "loss": loss, "perplexity": perplexity, "tokens": scores.total.tokens}
    return metrics.as_json(result | scores.as_metrics() if scores.named else result)


def _say_what_is_left_out(job: Job, sets: Mapping[str | None, Rows]) -> None:
    """A run's config often keeps its evaluations short, and that holds here too."""
    steps = job.experiment.training.eval_steps
    for name, rows in sets.items():
        if steps and rows.count and steps * job.batch_size < rows.count:
            logger.info(
                "EVAL_STEPS is %d, so only %d of the %d rows of %s are scored. For all, give "
                "--gin.EVAL_STEPS=None.",
                steps,
                steps * job.batch_size,
                rows.count,
                "EVAL_FILES" if name is None else f"EVAL_FILES[{name!r}]",
            )

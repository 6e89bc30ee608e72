"""The loss on held-out data: during a run, and as `paxlite eval`."""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paxlite.data.rows import Rows
from paxlite.hardware import cluster
from paxlite.jobs import preflight, weights
from paxlite.jobs.job import Job
from paxlite.stages.executor import ByUnit


class Score(NamedTuple):
    loss: float
    tokens: int


def score(
    job: Job, stored: ByUnit, rows: Rows, interrupted: Callable[[], bool] = lambda: False
) -> Score | None:
    """The mean loss over `EVAL_STEPS` batches of `rows`, or all. None if it is `interrupted`."""
    executor = job.executor
    working, own = executor.prepare(stored), np.zeros(2)
    batches = rows.batches(job.batch_size, wanted=executor.local_rows(job.batch_size))
    batches = itertools.islice(batches, job.experiment.training.eval_steps)
    while batch := cluster.together(lambda: next(batches, None)):
        if interrupted():
            return None
        tally = executor.evaluate(working, executor.place(batch))
        for shard in tally.addressable_shards:
            own += np.asarray(shard.data).sum(axis=0) if shard.replica_id == 0 else 0
    loss_sum, tokens = np.sum(list(cluster.gather(own.tolist()).values()), axis=0)
    return Score(float(loss_sum / tokens), int(tokens))


def evaluate_checkpoint(job: Job) -> dict[str, Any]:
    """Scores the run's newest checkpoint, or with none, `INIT_FROM`. It writes nothing."""
    rows = job.held_out_rows()
    step, loaded = weights.newest(job)
    preflight.run(job)
    result = score(job, loaded, rows)
    assert result
    perplexity = math.exp(result.loss) if result.loss < math.log(sys.float_info.max) else None
    loss = result.loss if math.isfinite(result.loss) else None
    return {"step": step, "loss": loss, "perplexity": perplexity, "tokens": result.tokens}

"""What is tried on the devices before any of a run's own programs is compiled."""

import logging

from paxlite.hardware import cluster
from paxlite.jobs import attention_check
from paxlite.jobs.job import Job
from paxlite.stages import links

logger = logging.getLogger(__name__)


def run(job: Job) -> None:
    if cluster.size() > 1:
        links.check(job.executor.runtime, job.experiment.training.peer_timeout_seconds)
    outcomes = attention_check.settle(job)
    for outcome in outcomes:
        for fault in outcome.faults:
            logger.warning("On a few rows, %s.", fault)
        if not outcome.is_sound:
            logger.warning(
                "It runs all the same, since the config names it. Unless it is meant to differ, "
                "set ATTENTION_KERNEL = @PlatformAttention()."
            )
    for words, choice in {str(outcome.choice): outcome.choice for outcome in outcomes}.items():
        logger.info("Attention kernel: %s.", words)
        choice.warn_if_slow()

"""What is tried on the devices before any of a run's own programs is compiled."""

import logging

from paxlite.hardware import cluster
from paxlite.jobs import attention_check, experts_check
from paxlite.jobs.job import Job
from paxlite.jobs.kernel_check import Check
from paxlite.stages import links

logger = logging.getLogger(__name__)


def run(job: Job) -> None:
    if cluster.size() > 1:
        links.check(job.executor.runtime, job.experiment.training.peer_timeout_seconds)
    for check in (attention_check.CHECK, experts_check.CHECK):
        _settle(check, job)


def _settle(check: Check, job: Job) -> None:
    outcomes = check.settle(job)
    for outcome in outcomes:
        for fault in outcome.faults:
            logger.warning("On a few rows, %s.", fault)
        if not outcome.is_sound:
            logger.warning(
                "It runs all the same, since the config names it. Unless it is meant to differ, "
                "set %s = %s.",
                check.setting,
                check.default,
            )
    for words, choice in {str(outcome.choice): outcome.choice for outcome in outcomes}.items():
        logger.info("%s: %s.", check.subject.capitalize(), words)
        choice.warn_if_slow()

"""What `launcher`'s server does once, for all the processes that it forks. It starts no backend."""

import grain  # noqa: F401
import tensorboard.summary.writer.record_writer  # noqa: F401

import paxlite.cli.commands
import paxlite.doctor.examination
import paxlite.jobs.trainer  # noqa: F401
from tests import plain, runs, sharing

sharing.share_models()
sharing.measure_briefly()
plain.experiment(**runs.MACROS)
sharing.collect_garbage_rarely()

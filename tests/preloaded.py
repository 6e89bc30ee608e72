"""What `launcher`'s server does once, for all the processes that it forks. It starts no backend."""

import grain  # noqa: F401
import tensorboard.summary.writer.record_writer  # noqa: F401
from jax._src import compiler

import paxlite.cli.commands
import paxlite.doctor.examination
import paxlite.jobs.trainer  # noqa: F401
from tests import plain, runs, sharing

sharing.share_models()
sharing.measure_briefly()
plain.experiment(**runs.MACROS)
sharing.collect_garbage_rarely()


def _write_from_any_process(key, seconds, name, backend, executable, *more):
    """JAX lets only process 0 write the cache, so every test would compile the other stages."""
    compiler.compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))


compiler._cache_write = _write_from_any_process

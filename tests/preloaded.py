"""What `launcher`'s server does once, for all the processes that it forks. It starts no backend."""

import sys

sys.modules["torch"] = None  # tensorboardX would import it, which takes seconds.

import grain  # noqa: E402, F401
import tensorboardX  # noqa: E402, F401
from jax._src import compiler  # noqa: E402

import paxlite.cli.commands  # noqa: E402
import paxlite.doctor.examination  # noqa: E402
import paxlite.jobs.trainer  # noqa: E402, F401
from tests import plain, runs, sharing  # noqa: E402

sharing.share_models()
sharing.measure_briefly()
plain.experiment(**runs.MACROS)
sharing.collect_garbage_rarely()


def _write_from_any_process(key, seconds, name, backend, executable, *more):
    """JAX lets only process 0 write the cache, so every test would compile the other stages."""
    compiler.compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))


compiler._cache_write = _write_from_any_process

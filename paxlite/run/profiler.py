"""Traces a range of steps with the JAX profiler."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

import jax
from etils import epath

from paxlite.hardware import cluster
from paxlite.storage import paths

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(
        self,
        steps: Sequence[int] | None,
        run_folder: epath.Path,
        on_failure: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`steps` are the first and the last. The trace is written under `on_failure`."""
        self._on_failure = on_failure
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        # JAX names a trace after the host, which several processes may share.
        self._folder, self._is_on = run_folder / f"tensorboard/trace_{cluster.rank()}", False

    @contextlib.contextmanager
    def step(self, number: int, wait_for_devices: Callable[[], None]) -> Iterator[None]:
        if number in self._steps and not self._is_on:
            wait_for_devices()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It slows the host, and its calls bury the actions.
            jax.profiler.start_trace(str(self._folder), profiler_options=options)
            self._is_on = True
        with jax.profiler.StepTraceAnnotation("step", step_num=number):
            yield
        if self._is_on and number + 1 not in self._steps:
            wait_for_devices()
            self.stop()

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            with self._on_failure(), paths.storage_errors(f"write to {self._folder}", "Make room."):
                jax.profiler.stop_trace()
                logger.info("The trace is in %s.", self._folder)

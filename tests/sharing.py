"""Lets runs that are alike share what was traced and compiled, which is most of a test's time."""

import collections
import functools
import gc

from paxlite.config.builder import Builder
from paxlite.doctor import probes
from paxlite.jobs.job import Job
from paxlite.layers import DecoderBlock
from paxlite.layers.language_model import LanguageModel

_models = {}
_steps = collections.OrderedDict()
_KEPT_STEPS = 6


def collect_garbage_rarely():
    """Tracing makes objects by the million, and Python would spend a fifth of it on them."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


def measure_briefly():
    """No test depends on a speed, so `doctor` need not try until its figures are steady."""
    probes._MAX_TRIES = 3


def share_models():
    """Equal models are one object, which keeps its traces. A user's block may read gin's state."""
    build = Builder.call

    def call(self, *arguments):
        made = build(self, *arguments)
        if isinstance(made, LanguageModel) and {*map(type, made.pattern)} == {DecoderBlock}:
            return _models.setdefault(repr(made), made)
        return made

    Builder.call = call


def share_programs(monkeypatch):
    """A job takes over the compiled step of an earlier one with the same model and layout."""
    make_executor, make_step = Job.executor.func, Job.train_step.func

    def train_step(job):
        e = job.experiment
        parts = e.model, e.pipelining, e.optimizer, e.training.seed, e.compiler_options, job.grid
        key = repr((parts, job.batch_size))
        if key not in _steps:
            job.__dict__["executor"] = make_executor(job)
            _steps[key] = step = make_step(job)
            step.compile = functools.partial(_compile_once, step.compile, [])
        _steps.move_to_end(key)
        while len(_steps) > _KEPT_STEPS:
            _steps.popitem(last=False)
        return _steps[key]

    shared = functools.cached_property(train_step)
    shared.__set_name__(Job, "train_step")
    monkeypatch.setattr(Job, "train_step", shared)
    executor = lambda job: job.__dict__.get("executor") or job.train_step.executor
    monkeypatch.setattr(Job, "executor", property(executor))


def _compile_once(compile, done, *arguments, **options):
    if not done:
        compile(*arguments, **options)
        done.append(True)

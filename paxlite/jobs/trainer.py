"""The training loop, and where it starts from."""

import contextlib
import dataclasses
import logging
import time

from paxlite.checkpoints import configs, version_1
from paxlite.checkpoints.manifest import Manifest
from paxlite.checkpoints.origin import Origin
from paxlite.checkpoints.restore import Restored, Restorer
from paxlite.checkpoints.store import Store, steps_in
from paxlite.data.batch import Batch
from paxlite.errors import InputError
from paxlite.hardware import accelerators, cluster
from paxlite.jobs import epochs, evaluation, host_room, preflight, weights
from paxlite.jobs.job import Job
from paxlite.optimizer.schedules import WarmupStableDecay
from paxlite.run import display, wandb_logger
from paxlite.run.clock import Clock
from paxlite.run.loggers import Loggers
from paxlite.run.metrics import Metrics, NoMetrics, Row
from paxlite.run.monitor import Monitor
from paxlite.run.profiler import Profiler
from paxlite.run.run_folder import RunFolder
from paxlite.run.stopping import StopRequests, Watchdog
from paxlite.stages.train_step import State
from paxlite.storage import paths

logger = logging.getLogger(__name__)


class Trainer:
    """One attempt at a run. Every process has one, and all go through it in step."""

    def __init__(self, job: Job) -> None:
        self.job, self.training = job, job.experiment.training
        self.training.check_can_finish()
        cluster.together(lambda: host_room.check(job))
        wandb_logger.check_installed(self.training.loggers)
        self.rows = job.training_rows()
        evaluates = job.experiment.data.eval_files and self.training.eval_interval_steps
        self.held_out = job.held_out_sets() if evaluates else None
        self.step = self.examples = 0  # How many steps have been taken, on how many rows.
        self.saved_step = 0
        self.state: State = {}
        self.base: Origin | None = None  # What its adapters are for.

        self.clock = Clock(job.called_at)
        self.monitor = Monitor(self.training, _ideal_seconds(job), self._report)
        self.stop = StopRequests(self.training.max_run_seconds, job.called_at)
        self.watchdog = Watchdog(self.training.step_timeout_seconds)
        self.metrics: Metrics | NoMetrics = NoMetrics()
        self.folder = RunFolder(job.folder)
        self.loggers = Loggers(self.training, self.folder.path, job.config)
        self.profiler = Profiler(
            self.training.profile_steps, self.folder.path, self.stop.on_failure
        )
        self.store = Store(
            self.folder.checkpoints, job.experiment.checkpointing, self.folder.check_lock
        )

    def run(self) -> int:
        """Trains until the last step or a request to stop. Returns the exit status."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.loggers.close)  # Last of all, when everything else is safe.
            cleanup.callback(self._free_devices)
            cleanup.enter_context(self.folder.locked())
            resumed = self._resume()
            cleanup.enter_context(self.stop)
            cleanup.enter_context(self.watchdog)
            cleanup.callback(self.profiler.stop)
            self.clock.first_step = self.clock.last_step = self.step
            cluster.on_leader(self._open_metrics)
            cleanup.callback(self.metrics.close)
            cleanup.callback(self.store.wait)  # After a crash too: that checkpoint is a good one.
            if resumed:
                self.monitor.total_tokens = self._tokens_up_to(resumed)

            preflight.run(self.job)
            if self.step > cluster.on_leader(lambda: self.metrics.last_evaluated):
                self._evaluate_if_due()  # The last attempt stopped in the middle of it.
            if self.stop.reason or self.stop.failure:
                return self.stop.exit_status()
            if self.step >= self.training.max_steps:
                end = "NUM_EPOCHS" if self.training.num_epochs else "MAX_STEPS"
                logger.info(
                    "This run has finished, at step %d. To go on, raise %s.", self.step, end
                )
                self.stop.poll()
                return self.stop.exit_status()
            cluster.on_leader(lambda: self.folder.write_config(self.job.config))
            self.loggers.start()  # They connect while the step compiles.
            logger.info("%s", display.stages(self.job.executor, self.job.grid))
            with display.Steps(self.training.max_steps, self.step) as self.progress:
                self._compile()
                self._train()
                self._finish()
        if self.stop.reason or self.stop.failure:
            cause = "a failure" if self.stop.failure else self.stop.reason
            saved = "The same command resumes." if self.saved_step else "Checkpoints are off."
            logger.info("Stopped by %s after step %d. %s", cause, self.step, saved)
        return self.stop.exit_status()

    def _free_devices(self) -> None:
        """A notebook keeps the traceback of an error, and with it this object."""
        self.state = {}

    def _open_metrics(self) -> None:
        self.metrics = Metrics(self.folder, self.step, self.clock)

    def _compile(self) -> None:
        job, started = self.job, time.monotonic()
        self.watchdog.begin("compiling")
        self.clock.turn_to("compiling")
        cluster.together(lambda: job.train_step.compile(job.batch_size, with_init=not self.state))
        logger.info("Compiled in %.1f s.", time.monotonic() - started)
        self.state = self.state or job.train_step.init()
        self.clock.turn_to("steps")

    def _train(self) -> None:
        job, wanted = self.job, self.job.executor.local_rows(self.job.batch_size)
        batches = self.rows.batches(job.batch_size, self.examples, wanted)
        started = time.monotonic()
        batch = cluster.together(lambda: next(batches))
        while True:
            self._take_step(batch, started)
            if self._is_due(job.experiment.checkpointing.every_n_steps):
                self._save()
            self._evaluate_if_due()
            if self.step == self.training.max_steps:
                return
            started = time.monotonic()
            with self.stop.on_failure():  # Before the poll, so that no process steps without it.
                self.store.raise_if_failed()
                batch = next(batches)
            if self.stop.poll():
                return

    def _take_step(self, batch: Batch, started: float) -> None:
        self.watchdog.begin(f"step {self.step + 1}")
        with self.profiler.step(self.step + 1, self.monitor.catch_up):
            self.state, summary = self.job.train_step(self.state, batch, self.step)
            self.monitor.add(self.step + 1, started, summary)
        if self.step == self.clock.first_step:
            self.monitor.catch_up()  # Its user is waiting for it. The later ones come a step late.
        self.step, self.examples = self.step + 1, self.examples + self.job.batch_size

    def _finish(self) -> None:
        self.monitor.catch_up()
        if self.job.experiment.checkpointing.every_n_steps and self.saved_step != self.step:
            self._save()
        with self.clock.spent_on("saving"):
            self.store.wait()
        self.profiler.stop()
        with self.stop.on_failure():
            self.metrics.flush()
        self.stop.poll()

    def _is_due(self, interval: int, step: int | None = None) -> bool:
        step = step or self.step
        return interval > 0 and (step % interval == 0 or step == self.training.max_steps)

    def _report(self, row: Row) -> None:
        self.progress.add(row)
        self.clock.last_step = row["step"]
        is_due = self._is_due(self.training.summary_interval_steps, row["step"])
        if is_due or row["step"] == 1 or "skipped" in row:
            with self.stop.on_failure():
                self._record(row)

    def _record(self, row: Row) -> None:
        self.loggers.log(row)
        self.metrics.write(row)

    def _evaluate_if_due(self) -> None:
        def interrupted() -> bool:
            self.watchdog.begin(f"a batch of the evaluation at step {self.step}")
            return self.stop.poll()

        if self.held_out and self._is_due(self.training.eval_interval_steps):
            self.monitor.catch_up()
            with self.stop.on_failure(), self.clock.spent_on("evaluation"):
                evaluated = self.job.train_step.evaluation_weights(self.state)
                scores = evaluation.score(self.job, evaluated, self.held_out, interrupted)
                if scores:
                    logger.info("step %d  %s", self.step, scores)
                    self._record({"step": self.step} | scores.as_metrics())

    def _save(self) -> None:
        self.monitor.catch_up()
        with self.stop.on_failure():
            self.metrics.flush()
        self.watchdog.begin(f"saving at step {self.step}")
        manifest = dataclasses.replace(
            Manifest.of(self.step, self.job.config, self.job.experiment),
            examples=self.examples,
            sources=self.rows.positions(self.examples),
            data_fingerprint=self.rows.fingerprint,
            tokenizer_as_it_is=self.job.takes_tokenizer_as_it_is,
            chat_template=self.job.chat.file_text,
            total_tokens=self.monitor.total_tokens,
            base=self.base,
        )
        with self.clock.spent_on("saving"):
            self.store.save(self.job.executor.banks, self.state, manifest)
        self.saved_step = self.step

    def _resume(self) -> Manifest | None:
        """Takes the state from the run's own checkpoint, or else the weights from `INIT_FROM`."""
        job = self.job
        restorer = Restorer(job.train_step, job.config, bases=weights.bases(job))
        if restored := restorer.newest(self.folder.checkpoints, job.checkpoint_step):
            self.state, self.examples = restored.state, restored.manifest.examples
            self.step = self.saved_step = restored.manifest.step
            self._say_what_changed(restored.manifest)
            self._resume_reading(restored.manifest)
            self._count_steps()
            self._depend_on(restored.base)
            cluster.on_leader(lambda: self._set_aside_after(restored))
            self._warn_of_a_late_decay(restored.manifest)
            return restored.manifest
        self._count_steps()
        if job.experiment.checkpointing.init_from:
            initial = weights.initial(self.job)
            self.state = self.job.train_step.init(initial.weights)
            self._depend_on(initial.base)
        elif job.experiment.model.lora:
            logger.warning("INIT_FROM is None, so the adapters' frozen base is random weights.")
        return None

    def _count_steps(self) -> None:
        self.job = epochs.as_steps(self.job, self.rows, self.step, self.examples)
        self.training = self.job.experiment.training

    def _depend_on(self, base: Origin | None) -> None:
        if base and self.job.experiment.checkpointing.with_base:
            if base.is_left_out and self.step >= self.training.max_steps:
                raise InputError(
                    f"this run has finished, so CHECKPOINT_BASE saves nothing, and it still needs "
                    f"{base.place}. Let it take another step, or keep a merged `paxlite export`.",
                    "CHECKPOINT_BASE",
                )
            base = dataclasses.replace(base, arrays={})
        elif base and base.is_left_out:
            logger.info(
                "Checkpoints hold only the adapters, so this run needs %s to stay as it is. With "
                "CHECKPOINT_BASE = True it would not.",
                base.place,
            )
        elif base:
            logger.info("Checkpoints go on holding the base, as the one that was read does.")
        self.base = base

    def _tokens_up_to(self, manifest: Manifest) -> int:
        """A checkpoint that has no count goes by the run's metrics, or else by full rows."""
        if manifest.total_tokens is not None:
            return manifest.total_tokens
        if mean := cluster.on_leader(self.metrics.mean_step_tokens):
            return round(mean * manifest.step)
        return sum(position.tokens for position in self.rows.positions(manifest.examples))

    def _set_aside_after(self, restored: Restored) -> None:
        for step in steps_in(self.folder.checkpoints):
            if step > self.step:
                why = "damaged" if step in restored.damaged else "rolled-back"
                source = self.folder.checkpoints / str(step)
                with paths.storage_errors(f"set {source} aside", "Move it by hand."):
                    paths.move(source, target := self.folder.set_aside(f"{why}-{step}"))
                logger.warning("Checkpoint %d is set aside as %s.", step, target)

    def _say_what_changed(self, manifest: Manifest) -> None:
        changes = configs.config_changes(manifest.config, self.job.config)
        listed = "".join(f"\n  {change}" for change in changes)
        logger.info("Restored step %d.%s", self.step, listed and f" Changed since then:{listed}")

    def _warn_of_a_late_decay(self, manifest: Manifest) -> None:
        schedule = self.job.experiment.optimizer.schedule
        start = schedule.decay_start if isinstance(schedule, WarmupStableDecay) else None
        earlier = configs.setting(manifest.config, "paxlite.WarmupStableDecay.decay_start")
        if start is not None and start != earlier and start < self.step:
            logger.warning(
                "DECAY_START is now %d, before this checkpoint, so the rate drops at once. For a "
                "whole decay give %d or more, or go back with --checkpoint_step.",
                start,
                self.step,
            )

    def _resume_reading(self, manifest: Manifest) -> None:
        stored = manifest.sources
        if stored is None:
            stored = version_1.positions(manifest, self.rows)
        self.rows.resume(stored, self.examples)


def _ideal_seconds(job: Job) -> float | None:
    """How long a step's useful FLOPs would take at the devices' peak, if that is known."""
    model, accelerator = job.experiment.model, accelerators.find(job.devices[0].device_kind)
    peak = job.experiment.training.peak_flops or (accelerator and accelerator.peak_flops)
    flops = job.experiment.trainee.flops_per_token * model.max_seq_len * job.batch_size
    return flops / (peak * len(job.devices)) if peak else None

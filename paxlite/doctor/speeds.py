"""Measures what a plan's time is made of, with the run's own widths, microbatch and programs."""

import collections
import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from paxlite.data.batch import Batch
from paxlite.doctor import probes
from paxlite.hardware import accelerators, cluster
from paxlite.jobs.job import Job
from paxlite.layers import kernels
from paxlite.layers.experts import kernels as grouped_kernels
from paxlite.planner.footprints import PASSES, Key
from paxlite.planner.measurements import Measurements, Sample
from paxlite.policy import CheckpointPolicy
from paxlite.stages.costs import Flops
from paxlite.stages.executor import Step
from paxlite.stages.pipelining import Pipelining, ScheduleName, has_w
from paxlite.stages.programs import LayerPrograms
from paxlite.stages.runtime import Program, Role, Runtime
from paxlite.stages.train_step import State, weights_of
from paxlite.stages.trainee import EMBEDDING, HEAD
from paxlite.trees import Tree

_BACKWARD = Role.BACKWARD, Role.WEIGHTS


class Speeds:
    """Every process makes the same calls. Each figure is the slowest process's."""

    def __init__(self, real: Job) -> None:
        self._real, self._model = real, real.experiment.model
        self.measurements: Measurements | None = None

    def measure(self) -> str:
        job, probe = self._job, probes.Probes(self._job)
        seconds, state = self._time_each_program()
        crowding = self._crowding(state, seconds)
        state.clear()

        forward, backward = self._layer(seconds)
        embedding, head = self._ends(seconds)
        updating = sum(s for (_, role), s in seconds.items() if role not in PASSES)
        kernel_name, attention_flops = self._attention(probe)
        axis_bytes = probe.axis_bytes()
        self.measurements = Measurements(
            device_kind=job.local_device.device_kind,
            dtype=self._model.dtype.name,
            attention_kernel=kernel_name,
            attention_flops=attention_flops,
            product_flops=probe.product_flops(),
            model_axis=job.grid.shape[-1],
            forward=forward,
            backward=backward,
            embedding=embedding,
            head=head,
            update_bytes=self._state_bytes() / updating,
            devices_together=job.executor.meshes[0].size,
            devices_at_once=job.grid.size / crowding,
            stage_bytes=axis_bytes.get("stage") or probe.stage_bytes(),
            axis_bytes=axis_bytes,
            host_bytes=probe.host_bytes(),
            expert_axis=job.executor.meshes[0].shape["expert"],
            context_axis=job.executor.meshes[0].shape["context"],
            dcn_shape=job.experiment.mesh_shape(len(job.devices)).dcn._asdict(),
            experts_kernel=self._experts_kernel(),
        )
        return _in_words(self.measurements, len(job.executor.meshes), crowding)

    @functools.cached_property
    def _job(self) -> Job:
        """The run's job with one microbatch, and two layers on each stage, so that a scan loops."""
        settings, stages = self._real.experiment.pipelining, len(self._real.grid)
        layers = max(1, min(2, self._model.num_layers // stages))
        pipelining = dataclasses.replace(
            settings,
            num_microbatches=1,
            schedule=_plainest_like(settings),
            chunks_per_stage=None,
            layer_split=(layers,) * stages,
        )
        rows = self._real.batch_size // settings.num_microbatches
        return self._real.resized(self._model.of_one_block(layers * stages), pipelining, rows)

    @functools.cached_property
    def _batch(self) -> Batch:
        model = self._model
        return Batch.random(self._job.batch_size, model.max_seq_len, model.vocab_size, documents=1)

    @property
    def _tokens(self) -> float:
        """A device's share of a microbatch, in a layer."""
        return self._batch.tokens.size / self._job.grid[0].size

    def _time_each_program(self) -> tuple[dict[Key, float], State]:
        """In real steps, with nothing running beside the program that is timed."""
        step, executor = self._job.train_step, self._job.executor
        cluster.together(lambda: step.compile(self._job.batch_size, with_init=True))
        state, runtime, stopwatch = step.init(), executor.runtime, _Stopwatch(executor.meshes)

        def take_a_step() -> None:
            state.update(step(state, self._batch, 0)[0])
            stopwatch.steps += 1

        executor.use(stopwatch)
        probes.seconds(take_a_step, patience=8)
        executor.use(runtime)
        own = [
            (program.owner, program.role.name, program.name, stopwatch.in_a_step(program))
            for program in stopwatch.seconds
        ]
        of_each: dict[tuple[str, ...], float] = collections.defaultdict(float)
        for *program, seconds in itertools.chain(*cluster.gather(own).values()):
            of_each[tuple(program)] = max(of_each[tuple(program)], seconds)
        slowest: dict[Key, float] = collections.defaultdict(float)
        for (owner, role, _), seconds in of_each.items():
            slowest[owner, Role[role]] += seconds
        return slowest, state

    def _layer(self, seconds: dict[Key, float]) -> tuple[Sample, Sample]:
        """Forward and backward, for the stages' mean layer.

        'spmd' runs all its stages at each of as many ticks, so its time is as many layers' too.
        """
        executor, layers = self._job.executor, self._job.executor.trainee.layers
        owners = [unit.name for unit in executor.units if unit.layers]
        each = [(layers[i].costs, c.policy) for c in executor.layout.chunks for i in c.layers]
        forward, backward, weights = np.mean([costs.by_speed(p) for costs, p in each], axis=0)

        def sample(roles: Sequence[Role], for_a_token: np.ndarray) -> Sample:
            flops = Flops(*(float(count) * self._tokens for count in for_a_token))
            return Sample(
                _spent(seconds, owners, roles) / len(layers),
                product_flops=flops.products,
                attention_flops=flops.attention,
                values=statistics.fmean(kind.costs.values for kind in layers) * self._tokens,
                grouped_flops=flops.grouped,
            )

        return sample([Role.FORWARD], forward), sample(_BACKWARD, backward + weights)

    def _ends(self, seconds: dict[Key, float]) -> tuple[Sample, Sample]:
        """The embedding and the head. Under 'spmd', all the stages share them out."""
        model, devices = self._model, self._job.executor.meshes[0].size
        tokens = self._batch.tokens.size / devices
        rows = tokens + model.vocab_size / devices
        embedding, head = (_spent(seconds, [end], PASSES) for end in (EMBEDDING, HEAD))
        head_flops = self._job.executor.trainee.head_flops
        return (
            Sample(embedding, 0, 0, values=rows * model.model_dims),
            Sample(head, head_flops * tokens, 0, values=model.vocab_size * tokens),
        )

    def _attention(self, probe: probes.Probes) -> tuple[str | None, float | None]:
        """The first kernel's name and speed, with the FLOPs counted as they are for a layer."""
        for kind in (kind for kind in self._job.executor.trainee.layers if kind.block.attention):
            kernel, problem = kind.block.attention[0]
            problem = problem.on(self._job.shape)
            choice = kernels.choose(kernel, problem, self._real.abstract_device)
            passes = kind.costs.by_speed(CheckpointPolicy.SAVE_EVERYTHING)
            flops = sum(each.attention for each in passes)
            flops *= self._tokens / len(kind.block.attention)
            return choice.name, flops / probe.attention_seconds(choice.kernel, problem) or None
        return None, None

    def _experts_kernel(self) -> str | None:
        """The first one's name."""
        model_ways = self._job.executor.meshes[0].shape["model"]
        for kernel, problem in self._job.experiment.model.grouped_products(model_ways):
            return grouped_kernels.choose(kernel, problem, self._real.abstract_device).name
        return None

    def _state_bytes(self) -> int:
        """Weights, gradients and optimizer state, on one device of each stage."""
        shapes = self._job.train_step.shapes
        leaves = jax.tree.leaves([shapes, [unit.gradients for unit in self._job.executor.units]])
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    def _crowding(self, state: State, seconds: dict[Key, float]) -> float:
        """How many times longer a forward takes while every stage runs one: 1 if they overlap."""
        executor, runtime = self._job.executor, self._job.executor.runtime
        if len(executor.meshes) == 1:
            return 1
        running = Step(executor, weights_of(state), executor.place(self._batch))
        shape = (*running.inputs[0].batch.tokens.shape[1:], self._model.model_dims)
        x = np.broadcast_to(np.ones((), self._model.dtype), shape)
        every = [p for chunk in executor.chunks for p in chunk if p.unit.layers]
        chunks = [next(p for p in every if p.unit.stage == s) for s in range(len(executor.meshes))]
        slowest = max(chunks, key=lambda programs: seconds[programs.unit.name, Role.FORWARD])
        turns = max(1, min(8, round(0.2 / seconds[slowest.unit.name, Role.FORWARD])))
        xs = [runtime.from_host(x, p.unit.stage, p.activations.spec) for p in chunks]

        def forwards(of: list[LayerPrograms]) -> dict[int, jax.Array]:
            results = {}
            for programs in [p for p in of if runtime.is_local(p.unit.stage)] * turns:
                stage, name = programs.unit.stage, programs.unit.name
                given = running.working[name], xs[stage], running.inputs[stage], programs.place(0)
                results[stage], *_ = runtime.call(programs.forward, *given, running.sums[name])
                runtime.pace(results[stage], stage)
            return results

        # In turn, so that whatever else slows the machine slows both.
        both = functools.partial(forwards, [slowest]), functools.partial(forwards, chunks)
        ratios = [together / alone for alone, together in probes.tries(both, patience=5)]
        return min(len(chunks), max(1, statistics.median(ratios)))


class _Stopwatch(Runtime):
    """Runs one program at a time, and notes how long each call takes."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        super().__init__(meshes)
        self.seconds: dict[Program, list[float]] = collections.defaultdict(list)
        self.steps = 0

    def in_a_step(self, program: Program) -> float:
        """For all its calls, since units can share it."""
        times = self.seconds[program]
        return statistics.median(times[1:]) * len(times) / self.steps

    def call(self, program: Program, *args: Tree) -> Tree:
        if not self.is_local(program.stage):
            return super().call(program, *args)
        jax.block_until_ready(args)
        started = time.perf_counter()
        results = jax.block_until_ready(super().call(program, *args))
        self.seconds[program].append(time.perf_counter() - started)
        return results


def _plainest_like(settings: Pipelining) -> ScheduleName:
    """The plainest schedule that has the same programs."""
    if settings.schedule == "spmd":
        return "spmd"
    return "zero_bubble" if has_w(settings.schedule) else "1f1b"


def _spent(seconds: dict[Key, float], owners: Sequence[str], roles: Sequence[Role]) -> float:
    return sum(seconds.get((owner, role), 0) for owner in owners for role in roles)


def _in_words(found: Measurements, stages: int, crowding: float) -> str:
    product = f"A product in {found.dtype}: {_rate(found.product_flops)} a device"
    if accelerator := accelerators.find(found.device_kind):
        product += f", {found.product_flops / accelerator.peak_flops:.0%} of its peak"
    lines = [f"{product}."]
    if found.attention_flops:
        lines.append(f"Attention by {found.attention_kernel}: {_rate(found.attention_flops)}.")
    lines.append(
        f"A layer on a microbatch: {1000 * found.forward.seconds:,.1f} ms forward, "
        f"{1000 * found.backward.seconds:,.1f} ms backward."
    )
    if stages > 1:
        lines.append(f"With all {stages} stages at work, it takes {crowding:.2f} times as long.")
        if crowding > 1.3 and found.device_kind != "cpu":
            lines.append("So they take turns. Give each stage, or each GPU, a process of its own.")
    links = {"between stages": found.stage_bytes}
    links |= {f"over {axis}": speed for axis, speed in found.axis_bytes.items() if axis != "stage"}
    links["to the host"] = found.host_bytes
    speeds = (f"{speed / 1e9:.3g} {where}" for where, speed in links.items() if speed)
    return "\n".join([*lines, f"GB/s for a device: {', '.join(speeds)}."])


def _rate(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP/s" if flops > 1e12 else f"{flops / 1e9:.3g} GFLOP/s"

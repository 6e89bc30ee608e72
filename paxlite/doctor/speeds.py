"""Measures what a plan's time is made of, with the run's own widths, microbatch and programs."""

import collections
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite.batch import Batch
from paxlite.hardware import accelerators, cluster, sharding
from paxlite.hardware.mesh import AXES
from paxlite.jobs.job import Job
from paxlite.layers import kernels
from paxlite.planner.measurements import Measurements, Sample
from paxlite.policy import CheckpointPolicy
from paxlite.stages.executor import Step
from paxlite.stages.programs import ACTIVATIONS, LayerPrograms
from paxlite.stages.runtime import Program, Runtime
from paxlite.stages.units import EMBEDDING, HEAD
from paxlite.train_step import State, weights_of

Key = tuple[str, str]  # A program's owner and kind.

_FORWARD = ("forward",)
_BACKWARD = ("backward", "backward_input", "backward_weights")
_EACH_DEVICE = PartitionSpec(AXES)  # Of the leading axis.
_MAX_REPEATS = 25


class Speeds:
    """Every process makes the same calls. Each figure is the slowest process's."""

    def __init__(self, real: Job) -> None:
        self._real = real
        self._is_cpu = real.local_device.platform == "cpu"
        self.measurements: Measurements | None = None

    def measure(self) -> str:
        job, model = self._job, self._real.experiment.model
        seconds, state = self._time_each_program()
        layers = [unit.name for unit in job.executor.units if unit.layers]
        crowding = self._crowding(state, max(seconds[name, "forward"] for name in layers))
        state.clear()

        def spent(owners: Sequence[str], kinds: Sequence[str]) -> float:
            return sum(seconds.get((owner, kind), 0) for owner in owners for kind in kinds)

        stages, devices = len(job.grid), job.executor.meshes[0].size
        tokens = job.batch_size * model.max_seq_len / devices  # A device's share.
        in_a_layer = tokens * devices / job.grid[0].size
        # In one program, each layer is run at each of the pipeline's ticks.
        calls = job.experiment.model.num_layers
        of_layers = [spent(layers, kinds) / calls for kinds in (_FORWARD, _BACKWARD)]
        forward, backward = self._layer_samples(of_layers, in_a_layer)
        ends = spent([EMBEDDING], _FORWARD + _BACKWARD), spent([HEAD], ["forward_and_backward"])
        axis_bytes = self._axis_speeds()
        self.measurements = found = Measurements(
            device_kind=job.local_device.device_kind,
            dtype=model.dtype.name,
            attention_kernel=self._choice and self._choice.name,
            attention_flops=self._attention_speed(in_a_layer),
            product_flops=self._product_speed(),
            model_axis=job.grid.shape[-1],
            forward=forward,
            backward=backward,
            embedding=Sample(
                ends[0], 0, 0, (tokens + model.vocab_size / devices) * model.model_dims
            ),
            head=Sample(ends[1], 3 * model.head_flops * tokens, 0, model.vocab_size * tokens),
            update_bytes=self._state_bytes()
            / (sum(seconds.values()) - sum(of_layers) * calls - sum(ends)),
            devices_together=devices,
            devices_at_once=job.grid.size / crowding,
            stage_bytes=axis_bytes.get("stage") or self._stage_speed(),
            axis_bytes=axis_bytes,
            host_bytes=self._host_speed(),
        )
        return _in_words(found, stages if len(job.executor.meshes) > 1 else 1, crowding)

    @functools.cached_property
    def _job(self) -> Job:
        """The run's job with one microbatch, and two layers on each stage, so that a scan loops."""
        real, stages = self._real.experiment, len(self._real.grid)
        layers = max(1, min(2, real.model.num_layers // stages))
        settings, schedule = real.pipelining, "1f1b"
        if settings.schedule in ("zero_bubble", "zbv", "spmd"):
            schedule = "spmd" if settings.one_program else "zero_bubble"
        pipelining = dataclasses.replace(
            settings,
            num_microbatches=1,
            schedule=schedule,  # type: ignore[arg-type]
            chunks_per_stage=None,
            layer_split=(layers,) * stages,
        )
        rows = self._real.batch_size // settings.num_microbatches
        return self._real.resized(real.model.with_layers(layers * stages), pipelining, rows)

    @functools.cached_property
    def _batch(self) -> Batch:
        model = self._job.experiment.model
        return Batch.random(self._job.batch_size, model.max_seq_len, model.vocab_size, documents=1)

    @functools.cached_property
    def _choice(self) -> kernels.Choice | None:
        for kernel, problem in self._real.experiment.model.attention:
            return kernels.choose(kernel, problem, self._real.abstract_device)
        return None

    def _time_each_program(self) -> tuple[dict[Key, float], State]:
        """In real steps, with nothing running beside the program that is timed."""
        step, executor = self._job.train_step, self._job.executor
        cluster.together(lambda: step.compile(self._job.batch_size, with_init=True))
        state, runtime, stopwatch = step.init(), executor.runtime, _Stopwatch(executor.meshes)

        def take_a_step() -> None:
            state.update(step(state, self._batch, 0)[0])

        executor.use(stopwatch)
        _seconds(take_a_step, patience=5)
        executor.use(runtime)
        own = [(*key, statistics.median(times[1:])) for key, times in stopwatch.seconds.items()]
        slowest: dict[Key, float] = collections.defaultdict(float)
        for found in cluster.gather(own).values():
            for owner, kind, seconds in found:
                slowest[owner, kind] = max(slowest[owner, kind], seconds)
        return slowest, state

    def _layer_samples(self, seconds: list[float], tokens: float) -> list[Sample]:
        """Forward and backward, for the stages' mean layer."""
        model, layout = self._real.experiment.model, self._job.executor.layout
        forward, backward, weights = np.mean([model.pass_flops(c.policy) for c in layout.chunks], 0)
        attention = np.mean([model.attention_flops(c.policy) for c in layout.chunks], axis=0)
        passes = zip(seconds, (forward, backward + weights), attention, strict=True)
        return [
            Sample(
                time, float(flops - own) * tokens, float(own) * tokens, model.layer_values * tokens
            )
            for time, flops, own in passes
        ]

    def _state_bytes(self) -> int:
        """Weights, gradients and optimizer state, on one device of each stage."""
        shapes = self._job.train_step.shapes
        leaves = jax.tree.leaves([shapes, [unit.gradients for unit in self._job.executor.units]])
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    def _crowding(self, state: State, alone: float) -> float:
        """How many times longer a forward takes while every stage runs one: 1 if they overlap."""
        executor, runtime = self._job.executor, self._job.executor.runtime
        if len(executor.meshes) == 1:
            return 1
        running = Step(executor, weights_of(state), executor.place(self._batch))
        shape = (*running.inputs[0].batch.tokens.shape[1:], executor.model.model_dims)
        x = np.broadcast_to(np.ones((), executor.model.dtype), shape)
        calls = []
        for programs in executor.programs.values():
            if isinstance(programs, LayerPrograms) and programs.unit.layers:
                stage, weights = programs.unit.stage, running.working[programs.unit.name]
                given = weights, runtime.from_host(x, stage, ACTIVATIONS), running.inputs[stage]
                calls.append((programs.forward, *given, np.int32(0)))
        turns = max(1, min(8, round(0.2 / alone)))

        def all_at_once() -> list[jax.Array]:
            for _ in range(turns):
                results = [runtime.call(*call)[0] for call in calls]
                for stage, y in enumerate(results):
                    runtime.pace(y, stage)
            return results

        return min(len(calls), max(1, _seconds(all_at_once, patience=3) / turns / alone))

    def _product_speed(self) -> float:
        size = 768 if self._is_cpu else 8192
        x = self._on_each_device((size, size), self._real.experiment.model.dtype)
        return 2 * size**3 / self._program_seconds(lambda x: x @ x, x)

    def _attention_speed(self, tokens: float) -> float | None:
        """In both passes, with the FLOPs counted as they are for a layer."""
        if not self._choice:
            return None
        model, kernel, mesh = self._real.experiment.model, self._choice.kernel, self._mesh
        length, heads, kv_heads, width, dtype, window = model.attention[0][1]
        rows = self._job.batch_size // mesh.shape["replica"]

        def noise(count: int) -> jax.Array:
            shape = (rows, length, count, width)
            spec = sharding.partition_spec(shape, ("batch", None, "heads", None), mesh.shape)
            return self._noise(shape, dtype, spec)

        def both_passes(*qkv: jax.Array) -> Any:
            segment_ids = jnp.ones((rows, length), jnp.int32)
            context, pullback = jax.vjp(lambda q, k, v: kernel(q, k, v, segment_ids, window), *qkv)
            return pullback(context)

        flops = sum(model.attention_flops(CheckpointPolicy.SAVE_EVERYTHING)) / len(model.attention)
        seconds = self._program_seconds(both_passes, *map(noise, (heads, kv_heads, kv_heads)))
        return flops * tokens / seconds or None

    def _axis_speeds(self) -> dict[str, float]:
        speeds = {}
        for axis, ways in self._mesh.shape.items():
            if ways > 1:
                x = self._on_each_device((self._message_bytes // 4 // ways,), jnp.float32)
                gather = jax.shard_map(
                    functools.partial(jax.lax.all_gather, axis_name=axis, tiled=True),
                    in_specs=_EACH_DEVICE,
                    out_specs=_EACH_DEVICE,
                    check_vma=False,
                )
                received = self._message_bytes * (1 - 1 / ways)
                speeds[axis] = received / self._program_seconds(gather, x)
        return speeds

    def _stage_speed(self) -> float | None:
        """Over the slowest link from a stage to the next."""
        runtime, seconds = self._job.executor.runtime, []
        for stage in range(len(runtime.meshes) - 1):
            x = self._on_each_device((self._message_bytes // 4,), jnp.float32, stage)
            seconds.append(_seconds(functools.partial(runtime.send, x, stage + 1), patience=0.2))
        return self._message_bytes / max(seconds) if seconds else None

    def _host_speed(self) -> float:
        place = functools.partial(jax.sharding.make_single_device_sharding, self._real.local_device)
        x = jax.device_put(np.ones(self._message_bytes // 4, np.float32), place())

        def there_and_back() -> jax.Array:
            on_host = jax.device_put(x, place(memory_kind="pinned_host"), may_alias=False)
            return jax.device_put(on_host, place(), may_alias=False)

        return 2 * self._message_bytes / _seconds(there_and_back, patience=0.2)

    @property
    def _mesh(self) -> Mesh:
        return self._job.executor.meshes[0]

    @property
    def _message_bytes(self) -> int:
        return 2**22 if self._is_cpu else 2**27

    def _on_each_device(self, shape: tuple[int, ...], dtype: Any, stage: int = 0) -> jax.Array:
        return self._noise((self._mesh.size, *shape), dtype, _EACH_DEVICE, stage)

    def _noise(
        self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec, stage: int = 0
    ) -> jax.Array:
        """Zeros would flatter a GPU, whose clock falls with the power that it draws."""
        where = NamedSharding(self._job.executor.meshes[stage], spec)
        part = np.random.default_rng(0).standard_normal(where.shard_shape(shape), np.float32)
        return jax.make_array_from_callback(shape, where, lambda _: part.astype(dtype), dtype)

    def _program_seconds(self, function: Callable[..., Any], *args: jax.Array) -> float:
        """Of `function` on the first stage's devices."""

        def probe(*args: jax.Array) -> Any:
            return function(*args)

        executor = self._job.executor
        program = Program(probe, "doctor", 0, self._mesh, executor.compiler_options, None)
        is_local = executor.runtime.is_local(0)
        return _seconds(lambda: is_local and executor.runtime.call(program, *args), patience=0.5)


class _Stopwatch(Runtime):
    """Runs one program at a time, and notes how long each call takes."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        super().__init__(meshes)
        self.seconds: dict[Key, list[float]] = collections.defaultdict(list)

    def call(self, program: Program, *args: Any) -> Any:
        if not self.is_local(program.stage):
            return super().call(program, *args)
        jax.block_until_ready(args)
        started = time.perf_counter()
        results = jax.block_until_ready(super().call(program, *args))
        self.seconds[program.owner, program.kind].append(time.perf_counter() - started)
        return results


def _seconds(work: Callable[[], Any], patience: float) -> float:
    """The median of at least 3 tries, after one to warm up, and of more for `patience` seconds."""
    times: list[float] = []
    while len(times) < 4 or (sum(times[1:]) < patience and len(times) <= _MAX_REPEATS):
        cluster.gather(None)  # All start together.
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(max(cluster.gather(time.perf_counter() - started).values()))
    return statistics.median(times[1:])


def _in_words(found: Measurements, stages: int, crowding: float) -> str:
    rate = lambda flops: (
        f"{flops / 1e12:.3g} TFLOP/s" if flops > 1e12 else f"{flops / 1e9:.3g} GFLOP/s"
    )
    product = f"A product in {found.dtype}: {rate(found.product_flops)} a device"
    if accelerator := accelerators.find(found.device_kind):
        product += f", {found.product_flops / accelerator.peak_flops:.0%} of its peak"
    lines = [f"{product}."]
    if found.attention_flops:
        lines.append(f"Attention by {found.attention_kernel}: {rate(found.attention_flops)}.")
    lines.append(
        f"A layer on a microbatch: {1000 * found.forward.seconds:.3g} ms forward, "
        f"{1000 * found.backward.seconds:.3g} ms backward."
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

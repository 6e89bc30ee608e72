"""Runs the units' programs in the schedule's order.

Nothing here reads an array on the host. Calls and transfers are only dispatched, and the devices
wait on one another, so every process of a run can go through the same loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite.data.batch import Batch
from paxlite.hardware.compiler_options import Options
from paxlite.hardware.mesh import mesh_of
from paxlite.layers.embedding import TABLE
from paxlite.layers.language_model import LanguageModel
from paxlite.layers.stack import Weights
from paxlite.stages import references, simulator, units
from paxlite.stages.actions import Action, Kind
from paxlite.stages.pipelining import Pipelining, work_of
from paxlite.stages.programs import (
    ACTIVATIONS,
    MICROBATCHES,
    HeadPrograms,
    Inputs,
    LayerPrograms,
    Programs,
    Residuals,
)
from paxlite.stages.runtime import Program, Runtime
from paxlite.stages.units import EMBEDDING, HEAD

ByUnit = dict[str, Weights]


class Executor:
    """A model placed on a grid of devices, `[stage, replica, data, model]`."""

    def __init__(
        self,
        model: LanguageModel,
        settings: Pipelining,
        grid: np.ndarray,
        compiler_options: Options | None = None,
    ) -> None:
        self.model = model
        self.compiler_options = options = compiler_options or {}
        self.layout = layout = settings.layout(model)
        if settings.one_program:
            # To the executor it is one stage with one chunk, and the batch is one microbatch.
            self.meshes, self.microbatches, self.stage_of = [mesh_of(grid)], 1, [0]
            self.order = [Action(Kind.FORWARD, 0, 0), Action(Kind.BACKWARD, 0, 0)]
            bodies = [[units.whole_pipeline(model, layout, settings, self.meshes[0])]]
        else:
            self.meshes = [mesh_of(grid[stage : stage + 1]) for stage in range(len(grid))]
            self.microbatches, self.stage_of = settings.num_microbatches, settings.route
            work = work_of(layout, model)
            timeline = simulator.simulate(settings.actions(layout, work), work)
            self.order = [slot.action for slot in timeline.slots]
            bodies = [
                [units.layers(model, settings, c, self.meshes[c.stage])] if c.layers else []
                for c in layout.chunks
            ]
        self.split = {action.chunk for action in self.order if action.kind is Kind.WEIGHTS}

        first, last = self.stage_of[0], self.stage_of[-1]
        embedding = units.embedding(model, settings, first, self.meshes[first])
        bodies[0].insert(0, embedding)
        self.chunks = [[LayerPrograms(model, unit, options) for unit in body] for body in bodies]
        self.head = HeadPrograms(
            model, units.head(model, settings, last, self.meshes[last]), options
        )
        everything: list[Programs] = [*(p for chunk in self.chunks for p in chunk), self.head]
        self.programs = {programs.unit.name: programs for programs in everything}
        self.units = [programs.unit for programs in everything]

        table = EMBEDDING, first, embedding.mesh, options, embedding.stored[TABLE].sharding
        self.lend_table = Program(self._lend_table, *table)
        self.add_borrowed = Program(jnp.add, *table, donate=0)
        if isinstance(self.meshes[0], Mesh):  # On abstract devices, it can only be rehearsed.
            self.use(Runtime(self.meshes))

    def use(self, runtime: Runtime) -> None:
        """Keeps the actions that run on `runtime`'s stages, or that send to another stage.

        JAX numbers the transfers between hosts, so every process must be told of each.
        """
        self.runtime, stage_of = runtime, self.stage_of
        sends = lambda a: (to := self.receiver(a)) and stage_of[to.chunk] != stage_of[a.chunk]
        self.own_order = [a for a in self.order if runtime.is_local(stage_of[a.chunk]) or sends(a)]

    def receiver(self, action: Action) -> Action | None:
        """The action that starts from the x, or the gradient of x, that `action` makes."""
        kind, chunk, microbatch = action
        if kind is Kind.FORWARD:
            is_last = chunk == len(self.chunks) - 1
            return Action(Kind.BACKWARD if is_last else kind, chunk + (not is_last), microbatch)
        return Action(kind, chunk - 1, microbatch) if kind is Kind.BACKWARD and chunk else None

    def place(self, batch: Batch, seed: int = 0, step: int = 0) -> list[Inputs]:
        """Cuts `batch` into microbatches and gives it to every stage."""
        replicas, length = self.meshes[0].shape["replica"], batch.tokens.shape[-1]
        cut = jax.tree.map(lambda a: a.reshape(self.microbatches, replicas, -1, length), batch)
        numbers = np.array([seed, step], np.uint32)
        return [
            Inputs(
                Batch(*(self.runtime.from_host(field, stage, MICROBATCHES) for field in cut)),
                self.runtime.from_host(numbers, stage, PartitionSpec()),
            )
            for stage in range(len(self.meshes))
        ]

    def local_rows(self, batch_size: int) -> list[int]:
        """The rows of a batch that this process's devices work on. It need read no others."""
        rows = np.arange(batch_size).reshape(self.microbatches, self.meshes[0].shape["replica"], -1)
        shardings = (NamedSharding(mesh, MICROBATCHES) for mesh in self.meshes)
        shards = (s.addressable_devices_indices_map(rows.shape).values() for s in shardings)
        return sorted({int(row) for indices in shards for i in indices for row in rows[i].flat})

    def prepare(self, weights: ByUnit) -> ByUnit:
        """Every unit's working weights. A tied head borrows the embedding's table."""
        if self.model.tie_embeddings:
            table = self.runtime.call(self.lend_table, weights[EMBEDDING][TABLE])
            table = self.runtime.send(table, self.head.unit.stage)
            weights = weights | {HEAD: weights[HEAD] | {TABLE: table}}
        stale = (p for name, p in self.programs.items() if not p.is_working(weights[name]))
        return weights | {
            p.unit.name: self.runtime.call(p.to_working, weights[p.unit.name]) for p in stale
        }

    def gradients(self, weights: ByUnit, inputs: list[Inputs]) -> tuple[ByUnit, jax.Array]:
        """The gradients of the batch's summed loss, and the head's tally of loss and tokens."""
        step = Step(self, weights, inputs)
        for action in self.own_order:
            step.run(action)
        return step.finish(), step.tally

    def evaluate(self, working: ByUnit, inputs: list[Inputs]) -> jax.Array:
        """The head's tally for a batch, without dropout, from weights that are prepared."""
        call, head = self.runtime.call, self.head
        tally = call(head.empty_tally)
        for microbatch in np.arange(self.microbatches, dtype=np.int32):
            x = self.last_layer(working, inputs, microbatch)
            tally = call(
                head.evaluate, working[HEAD], x, inputs[head.unit.stage], microbatch, tally
            )
        return tally

    def last_layer(self, working: ByUnit, inputs: list[Inputs], microbatch: np.int32) -> Any:
        """What the head is given for one microbatch, without dropout."""
        x = None
        for stage, chunk in zip(self.stage_of, self.chunks, strict=True):
            x = self.runtime.send(x, stage)
            for p in chunk:
                x = self.runtime.call(
                    p.evaluate, working[p.unit.name], x, inputs[stage], microbatch
                )
            self.runtime.pace(x, stage)
        return x

    def _lend_table(self, table: jax.Array) -> jax.Array:
        # A copy, since the update may be given the table before another process has fetched it.
        return jnp.array(table, self.model.dtype, copy=True)


class Step:
    """One training step under way."""

    def __init__(self, executor: Executor, weights: ByUnit, inputs: list[Inputs]) -> None:
        self.executor, self.runtime, self.inputs = executor, executor.runtime, inputs
        self.working = executor.prepare(weights)
        self.sums = {name: self.runtime.call(p.zeros) for name, p in executor.programs.items()}
        self.tally = self.runtime.call(executor.head.empty_tally)
        self.inbox: dict[Action, Any] = {}  # The x, or its gradient, that an action starts from.
        # What F leaves for B, and what B leaves for W, by unit and microbatch.
        self.residuals: dict[tuple[str, int], Residuals] = {}
        self.put_off: dict[tuple[str, int], Any] = {}

    def run(self, action: Action) -> None:
        kind, chunk, microbatch = action
        stage = self.executor.stage_of[chunk]
        with jax.profiler.TraceAnnotation(str(action)):
            x = self.inbox.pop(action, None)
            if not self.runtime.is_local(stage):
                x = self._made_elsewhere(stage)
            elif kind is Kind.FORWARD:
                x = self._forward(chunk, microbatch, x)
                x = self._head(microbatch, x) if chunk == len(self.executor.chunks) - 1 else x
            elif kind is Kind.BACKWARD:
                x = self._backward(chunk, microbatch, x)
            else:
                x = self._backward_weights(chunk, microbatch)
            if receiver := self.executor.receiver(action):
                self.inbox[receiver] = self.runtime.send(x, self.executor.stage_of[receiver.chunk])
        self.runtime.pace(x, stage)

    def finish(self) -> ByUnit:
        """Every unit's gradients. That of a borrowed table goes back to its owner."""
        programs, call = self.executor.programs, self.runtime.call
        self.working.clear()
        gradients = {name: call(p.reduce, self.sums.pop(name)) for name, p in programs.items()}
        if self.executor.model.tie_embeddings:
            borrowed = self.runtime.send(gradients[HEAD].pop(TABLE), self.executor.stage_of[0])
            own = gradients[EMBEDDING]
            own[TABLE] = call(self.executor.add_borrowed, own[TABLE], borrowed)
        return gradients

    def _made_elsewhere(self, stage: int) -> jax.Array:
        model, where = self.executor.model, NamedSharding(self.executor.meshes[stage], ACTIVATIONS)
        shape = (*self.inputs[stage].batch.tokens.shape[1:], model.model_dims)
        return self.runtime.elsewhere(jax.ShapeDtypeStruct(shape, model.dtype, sharding=where))

    def _forward(self, chunk: int, microbatch: int, x: Any) -> jax.Array:
        for programs in self.executor.chunks[chunk]:
            name, inputs = programs.unit.name, self.inputs[programs.unit.stage]
            x, self.residuals[name, microbatch] = self.runtime.call(
                programs.forward, self.working[name], x, inputs, np.int32(microbatch)
            )
        return x

    def _head(self, microbatch: int, x: jax.Array) -> jax.Array:
        head = self.executor.head
        given = self.working[HEAD], x, self.inputs[head.unit.stage], np.int32(microbatch)
        dx, self.sums[HEAD], self.tally = self.runtime.call(
            head.forward_and_backward, *given, self.sums[HEAD], self.tally
        )
        return dx

    def _backward(self, chunk: int, microbatch: int, dx: Any) -> Any:
        for programs in reversed(self.executor.chunks[chunk]):
            name = programs.unit.name
            saved = self.residuals.pop((name, microbatch)), dx
            given = self.working[name], *saved, self.sums[name]
            if chunk in self.executor.split and programs.unit.layers:
                dx, self.sums[name], rest = self.runtime.call(programs.backward_input, *given)
                self.put_off[name, microbatch] = references.resolve(rest, saved)
            else:
                dx, self.sums[name] = self.runtime.call(programs.backward, *given)
        return dx

    def _backward_weights(self, chunk: int, microbatch: int) -> Any:
        done = None
        for programs in (p for p in self.executor.chunks[chunk] if p.unit.layers):
            name = programs.unit.name
            done, self.sums[name] = self.runtime.call(
                programs.backward_weights, self.put_off.pop((name, microbatch)), self.sums[name]
            )
        return done

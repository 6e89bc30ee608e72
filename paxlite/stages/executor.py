"""Runs the units' programs in the schedule's order.

Nothing here reads an array on the host. Calls and transfers are only dispatched, and the devices
wait on one another, so every process of a run can go through the same loop.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxlite.data.batch import Batch
from paxlite.hardware.compiler_options import Options
from paxlite.layers.contract import Sums
from paxlite.layers.embedding import TABLE
from paxlite.stages import engines, loads, references, units
from paxlite.stages.actions import Action, Kind
from paxlite.stages.copies import Copy, Direction
from paxlite.stages.pipelining import Pipelining
from paxlite.stages.programs import (
    MICROBATCHES,
    SUMS,
    Carried,
    HeadPrograms,
    Inputs,
    Kept,
    LayerPrograms,
    Programs,
    activations,
    sown_weight,
)
from paxlite.stages.runtime import Program, Runtime, Site
from paxlite.stages.trainee import EMBEDDING, HEAD, Trainee
from paxlite.stages.units import Unit
from paxlite.trees import Weights

ByBank = dict[str, Weights]  # Stored weights, or their gradients.
ByUnit = dict[str, Weights]


class Executor:
    """A model placed on a grid of devices, with the axes of `mesh.AXES`."""

    def __init__(
        self,
        trainee: Trainee,
        settings: Pipelining,
        grid: np.ndarray,
        compiler_options: Options | None = None,
    ) -> None:
        self.trainee, self.model = trainee, trainee.model
        self.compiler_options = compiler_options or {}
        self.layout = settings.layout(trainee)
        engine = engines.engine(self.layout, trainee, settings, grid)
        self.meshes, self.microbatches, self.stage_of, bodies, order = engine

        first, last = self.stage_of[0], self.stage_of[-1]
        embedding = units.embedding(trainee, settings, first, self.meshes[first])
        bodies[0].insert(0, embedding)
        head = units.head(trainee, settings, last, self.meshes[last])
        self._by_form: dict[Hashable, LayerPrograms] = {}
        self.chunks = [[self._programs_of(unit) for unit in body] for body in bodies]
        self.head = HeadPrograms(self.model, head, self.site(HEAD, last))
        everything: list[Programs] = [*(p for chunk in self.chunks for p in chunk), self.head]
        self.programs = {programs.unit.name: programs for programs in everything}
        self.units = [programs.unit for programs in everything]
        self.banks = [bank for unit in self.units for bank in unit.banks]

        # The backward pass ends at the first chunk that has something to train.
        reached = (i for i, body in enumerate(bodies) if any(unit.has_backward for unit in body))
        self.last_backward = next(reached, len(bodies))
        self.order = [a for a in order if a.kind is Kind.FORWARD or a.chunk >= self.last_backward]
        self.split = {action.chunk for action in self.order if action.kind is Kind.WEIGHTS}

        where = embedding.banks[0].stored[TABLE].sharding
        self.lend_table = Program(self._lend_table, self.site(EMBEDDING, first), where)
        self.add_borrowed = Program(jnp.add, self.site(EMBEDDING, first), where, donate=0)
        sowing = {p.unit.stage for chunk in self.chunks for p in chunk if p.losses}
        self.sown_weights = {stage: self._sown_weight(stage) for stage in sowing}
        if isinstance(self.meshes[0], Mesh):  # On abstract devices, it can only be rehearsed.
            self.use(Runtime(self.meshes))

    def _programs_of(self, unit: Unit) -> LayerPrograms:
        form = unit.form or unit
        if form not in self._by_form:
            self._by_form[form] = LayerPrograms(self.model, unit, self.site(unit.name, unit.stage))
        return self._by_form[form].shared_with(unit)

    def _sown_weight(self, stage: int) -> Program:
        everywhere = NamedSharding(self.meshes[stage], PartitionSpec())
        return Program(sown_weight, self.site(f"stage {stage}", stage), everywhere)

    def site(self, owner: str, stage: int) -> Site:
        return Site(owner, stage, self.meshes[stage], self.compiler_options)

    def use(self, runtime: Runtime) -> None:
        """Keeps the actions that run on `runtime`'s stages, or that send to another stage.

        JAX numbers the transfers between hosts, so every process must be told of each.
        """

        def takes_part_in(action: Action | Copy) -> bool:
            stage, receiver = self.stage_of[action.chunk], self.receiver(action)
            sends = receiver is not None and self.stage_of[receiver.chunk] != stage
            return sends or runtime.is_local(stage)

        self.runtime = runtime
        self.own_order = list(filter(takes_part_in, self.order))

    def receiver(self, action: Action | Copy) -> Action | None:
        """The action that starts from the x, or the gradient of x, that `action` makes."""
        if isinstance(action, Copy):
            return None
        kind, chunk, microbatch = action
        if kind is Kind.FORWARD and chunk < len(self.chunks) - 1:
            return Action(kind, chunk + 1, microbatch)
        back_to = chunk if kind is Kind.FORWARD else chunk - 1
        goes_back = kind is not Kind.WEIGHTS and back_to >= self.last_backward
        return Action(Kind.BACKWARD, back_to, microbatch) if goes_back else None

    def place(self, batch: Batch, seed: int = 0, step: int = 0) -> list[Inputs]:
        """Cuts `batch` into microbatches and gives it to every stage."""
        replicas, length = self.meshes[0].shape["replica"], batch.tokens.shape[-1]
        cut = jax.tree.map(lambda a: a.reshape(self.microbatches, replicas, -1, length), batch)
        numbers, inputs = np.array([seed, step], np.uint32), []
        for stage in range(len(self.meshes)):
            own = Batch(*(self.runtime.from_host(field, stage, MICROBATCHES) for field in cut))
            program = self.sown_weights.get(stage)
            weight = self.runtime.call(program, own) if program else None
            seed_and_step = self.runtime.from_host(numbers, stage, PartitionSpec())
            inputs.append(Inputs(own, seed_and_step, weight))
        return inputs

    def local_rows(self, batch_size: int) -> list[int]:
        """The rows of a batch that this process's devices work on. It need read no others."""
        rows = np.arange(batch_size).reshape(self.microbatches, self.meshes[0].shape["replica"], -1)
        shardings = (NamedSharding(mesh, MICROBATCHES) for mesh in self.meshes)
        shards = (s.addressable_devices_indices_map(rows.shape).values() for s in shardings)
        return sorted({int(row) for indices in shards for i in indices for row in rows[i].flat})

    def prepare(self, weights: ByBank) -> ByUnit:
        """Every unit's working weights. A tied head borrows the embedding's table."""
        if self.model.tie_embeddings:
            table = self.runtime.call(self.lend_table, weights[EMBEDDING][TABLE])
            table = self.runtime.send(table, self.head.unit.stage)
            weights = weights | {HEAD: weights[HEAD] | {TABLE: table}}
        working = {}
        for name, p in self.programs.items():
            own = p.unit.own(weights)
            working[name] = own if p.is_working(own) else self.runtime.call(p.to_working, own)
        return working

    def no_sums(self, unit: Unit) -> Sums:
        shapes = dict.fromkeys(unit.sums, ()) | loads.shapes(unit.banks)
        zeros = lambda shape: np.zeros((unit.mesh.shape["replica"], *shape), np.float32)
        return {n: self.runtime.from_host(zeros(s), unit.stage, SUMS) for n, s in shapes.items()}

    def gradients(self, weights: ByBank, inputs: list[Inputs]) -> tuple[ByBank, dict[str, Sums]]:
        """The gradients of what is minimised, times the counted tokens; and each unit's sums.

        A frozen weight has none.
        """
        step = Step(self, weights, inputs)
        for action in self.own_order:
            step.run(action)
        return step.finish(), step.sums

    def evaluate(self, working: ByUnit, inputs: list[Inputs]) -> Sums:
        """The head's sums for a batch, without dropout, from weights that are prepared."""
        head, sums = self.head, self.no_sums(self.head.unit)
        for microbatch in np.arange(self.microbatches, dtype=np.int32):
            x = self.last_layer(working, inputs, microbatch)
            given = working[HEAD], x, inputs[head.unit.stage], microbatch
            sums = self.runtime.call(head.evaluate, *given, sums)
        return sums

    def last_layer(self, working: ByUnit, inputs: list[Inputs], microbatch: np.int32) -> Carried:
        """What the head is given for one microbatch, without dropout."""
        x = None
        for stage, chunk in zip(self.stage_of, self.chunks, strict=True):
            x = self.runtime.send(x, stage)
            for p in chunk:
                given = working[p.unit.name], x, inputs[stage], p.place(int(microbatch))
                x = self.runtime.call(p.evaluate, *given)
            self.runtime.pace(x, stage)
        return x

    def _lend_table(self, table: jax.Array) -> jax.Array:
        # A copy, since the update may be given the table before another process has fetched it.
        return jnp.array(table, self.model.dtype, copy=True)


class Step:
    """One training step under way."""

    def __init__(self, executor: Executor, weights: ByBank, inputs: list[Inputs]) -> None:
        self.executor, self.runtime, self.inputs = executor, executor.runtime, inputs
        self.working = executor.prepare(weights)
        self.accumulators = {
            name: self.runtime.call(p.zeros) if p.is_trained else p.unit.gradients
            for name, p in executor.programs.items()
        }
        self.sums = {unit.name: executor.no_sums(unit) for unit in executor.units}
        self.inbox: dict[
            Action, Carried
        ] = {}  # The x, or its gradient, that an action starts from.
        # What F leaves for B, and what B leaves for W, by unit and microbatch.
        self.residuals: dict[tuple[str, int], Kept] = {}
        self.put_off: dict[tuple[str, int], Kept] = {}

    def run(self, step: Action | Copy) -> None:
        if isinstance(step, Copy):
            self._copy(step)
        else:
            self._act(step)

    def _copy(self, copy: Copy) -> None:
        runtime, stage = self.runtime, self.executor.stage_of[copy.chunk]
        move = runtime.offload if copy.kind is Direction.OUT else runtime.fetch
        waiting = self.residuals if copy.needed_by is Kind.BACKWARD else self.put_off
        keys = ((p.unit.name, copy.microbatch) for p in self.executor.chunks[copy.chunk])
        with jax.profiler.TraceAnnotation(str(copy)):
            moved = move({key: waiting[key].leaving for key in keys if key in waiting}, stage)
        for key, leaving in moved.items():
            waiting[key] = waiting[key]._replace(leaving=leaving)

    def _act(self, action: Action) -> None:
        kind, chunk, microbatch = action
        stage = self.executor.stage_of[chunk]
        with jax.profiler.TraceAnnotation(str(action)):
            x = self.inbox.pop(action, None)
            if not self.runtime.is_local(stage):
                x = self._made_elsewhere(stage)
            elif kind is Kind.FORWARD:
                x = self._forward(chunk, microbatch, x)
                if chunk == len(self.executor.chunks) - 1:
                    x = self._head(microbatch, x)
            elif kind is Kind.BACKWARD:
                x = self._backward(chunk, microbatch, x)
            else:
                x = self._backward_weights(chunk, microbatch)
            if receiver := self.executor.receiver(action):
                self.inbox[receiver] = self.runtime.send(x, self.executor.stage_of[receiver.chunk])
        self.runtime.pace(x, stage)

    def finish(self) -> ByBank:
        """Every bank's gradients. That of a borrowed table goes back to its owner."""
        call, gradients = self.runtime.call, ByBank()
        self.working.clear()
        for name, programs in self.executor.programs.items():
            names, accumulator = [b.name for b in programs.unit.banks], self.accumulators.pop(name)
            own = call(programs.reduce, accumulator) if programs.is_trained else [{} for _ in names]
            gradients |= dict(zip(names, own, strict=True))
        if self.executor.model.tie_embeddings and TABLE in gradients[HEAD]:
            borrowed = self.runtime.send(gradients[HEAD].pop(TABLE), self.executor.stage_of[0])
            lent = gradients[EMBEDDING]
            lent[TABLE] = call(self.executor.add_borrowed, lent[TABLE], borrowed)
        return gradients

    def _made_elsewhere(self, stage: int) -> jax.Array:
        model = self.executor.model
        where = activations(self.executor.meshes[stage], model.max_seq_len)
        shape = (*self.inputs[stage].batch.tokens.shape[1:], model.model_dims)
        return self.runtime.elsewhere(jax.ShapeDtypeStruct(shape, model.dtype, sharding=where))

    def _forward(self, chunk: int, microbatch: int, x: Carried) -> jax.Array:
        for programs in self.executor.chunks[chunk]:
            name, inputs = programs.unit.name, self.inputs[programs.unit.stage]
            given = self.working[name], x, inputs, programs.place(microbatch), self.sums[name]
            x, self.sums[name], residuals = self.runtime.call(programs.forward, *given)
            if programs.unit.has_backward:
                self.residuals[name, microbatch] = residuals
        return x

    def _head(self, microbatch: int, x: jax.Array) -> jax.Array:
        head = self.executor.head
        given = self.working[HEAD], x, self.inputs[head.unit.stage], np.int32(microbatch)
        dx, self.accumulators[HEAD], self.sums[HEAD] = self.runtime.call(
            head.forward_and_backward, *given, self.accumulators[HEAD], self.sums[HEAD]
        )
        return dx

    def _backward(self, chunk: int, microbatch: int, dx: Carried) -> Carried:
        for programs in (p for p in reversed(self.executor.chunks[chunk]) if p.unit.has_backward):
            name = programs.unit.name
            saved = self.residuals.pop((name, microbatch)), dx
            given = self.working[name], *saved, self.accumulators[name]
            if chunk in self.executor.split and programs.has_w:
                dx, total, rest = self.runtime.call(programs.backward_input, *given)
                rest = references.resolve(rest, saved, "given")
                # Gradients cannot be recomputed. So a policy that offloads takes all of it.
                leaving = jax.tree.leaves(rest) if programs.unit.offloaded else []
                self.put_off[name, microbatch] = Kept.of(rest, leaving)
            else:
                dx, total = self.runtime.call(programs.backward, *given)
            self.accumulators[name] = total
        return dx

    def _backward_weights(self, chunk: int, microbatch: int) -> Carried:
        done = None
        for programs in (p for p in self.executor.chunks[chunk] if p.has_w):
            name = programs.unit.name
            given = self.put_off.pop((name, microbatch)), self.accumulators[name]
            done, self.accumulators[name] = self.runtime.call(programs.backward_weights, *given)
        return done

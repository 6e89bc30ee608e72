"""One training step: gradients from the executor, one sum across the stages, and the update."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from paxlite import trees
from paxlite.data.batch import Batch
from paxlite.layers.stack import Weights
from paxlite.optimizer import shadows
from paxlite.optimizer.groups import Assignment
from paxlite.optimizer.rule import Optimizer
from paxlite.stages.actions import Kind
from paxlite.stages.executor import ByUnit, Executor
from paxlite.stages.programs import Inputs
from paxlite.stages.rehearsal import Compilation, Rehearsal
from paxlite.stages.runtime import Program
from paxlite.stages.units import HEAD, Shapes, Unit, shardings


class UnitState(NamedTuple):
    """For layers, every leaf of both has the layer axis first."""

    weights: Weights
    optimizer: optax.OptState


State = dict[str, UnitState]  # By the unit's name.


class Summary(NamedTuple):
    """A step's figures, from before its update. Every stage has the same ones."""

    loss: Any
    tokens: Any  # Those that the loss counts.
    prompt_tokens: Any
    grad_norm: Any
    learning_rate: Any
    skipped: Any


class TrainStep:
    def __init__(self, executor: Executor, optimizer: Optimizer, seed: int) -> None:
        self.executor, self.optimizer, self.seed = executor, optimizer, seed
        self.shapes = {unit.name: self._state_shapes(unit) for unit in executor.units}
        self._stages = [_Stage(self, stage) for stage in range(len(executor.meshes))]
        everywhere = NamedSharding(executor.meshes[0], PartitionSpec())
        options = executor.compiler_options
        self._total = Program(_total, "stages", 0, executor.meshes[0], options, everywhere)

    def init(self, weights: ByUnit | None = None) -> State:
        """A new state, from `weights` if given. Each stage makes its part on its own devices."""
        seed, call = np.uint32(self.seed), self.executor.runtime.call
        parts = (call(s.init, seed, weights and s.own(weights)) for s in self._stages)
        return {name: state for part in parts for name, state in part.items()}

    def __call__(self, state: State, batch: Batch, steps_taken: int) -> tuple[State, Summary]:
        """Dispatches a step, and waits for none of it. `state` is used up."""
        inputs = self.executor.place(batch, self.seed, steps_taken)
        gradients, tally = self.executor.gradients(weights_of(state), inputs)
        return self.update(state, gradients, tally, inputs)

    def update(
        self, state: State, gradients: ByUnit, tally: jax.Array, inputs: list[Inputs]
    ) -> tuple[State, Summary]:
        """Applies the gradients of a summed loss."""
        runtime = self.executor.runtime
        shares = []
        for stage, given in zip(self._stages, inputs, strict=True):
            at_head = (tally, given.batch) if HEAD in stage.units else None
            shares.append(runtime.call(stage.share, stage.own(gradients), at_head))
        # Summed in one place, so that every stage has the same figures to the bit.
        total = runtime.call(self._total, [runtime.send(share, 0) for share in shares])
        totals = [runtime.send(total, number) for number in range(len(self._stages))]
        new_state: State = {}
        summaries = []
        for stage, total, given in zip(self._stages, totals, inputs, strict=True):
            own = stage.own(state), stage.own(gradients)
            part, summary = runtime.call(stage.update, *own, total, given.seed_and_step)
            new_state |= part
            summaries += [summary] * runtime.is_local(stage.update.stage)
        return new_state, summaries[0]

    def evaluation_weights(self, state: State) -> ByUnit:
        """The weights that the optimizer means to be used. For most, those of `state` itself."""
        weights = weights_of(state)
        for stage in self._stages:
            if stage.has_shadows:
                weights |= self.executor.runtime.call(stage.evaluation_weights, stage.own(state))
        return weights

    def rehearse(self, rehearsal: Rehearsal, batch_size: int, with_init: bool = False) -> None:
        """Takes a step of one microbatch on shapes: every F, then every B, then every W."""
        step = copy.copy(self)
        step.executor = executor = copy.copy(self.executor)
        first = (action for action in executor.order if action.microbatch == 0)
        executor.order = sorted(first, key=lambda action: list(Kind).index(action.kind))
        executor.use(rehearsal)
        if with_init:
            step.init()
        step(self.shapes, Batch.blank(batch_size, executor.model.max_seq_len), 0)

    def compile(self, batch_size: int, with_init: bool = False) -> None:
        """Compiles the programs side by side. Without this, each is compiled at its first call."""
        compilation = Compilation(self.executor.meshes)
        self.rehearse(compilation, batch_size, with_init)
        for program, executable in compilation.executables().items():
            program.run = executable

    def init_optimizer(self, unit: Unit, weights: Weights) -> optax.OptState:
        init = functools.partial(self.optimizer.init, self.assignment(unit))
        return _layer_by_layer(unit, init)(weights)

    def assignment(self, unit: Unit) -> Assignment:
        owners = [f"layers/{layer}" for layer in unit.layers] or [unit.name]
        (assignment,) = {self.optimizer.assignment(owner, unit.stored) for owner in owners}
        return assignment

    def _state_shapes(self, unit: Unit) -> UnitState:
        """A moment is sharded like the weight whose path and shape it has; the rest is small."""
        weights = dict(jax.tree.leaves_with_path(unit.stored))
        small = NamedSharding(unit.mesh, PartitionSpec("stage") if unit.layers else PartitionSpec())

        def place(path: tuple[Any, ...], leaf: Any) -> Shapes:
            owners = (weights.get(path[i:]) for i in range(len(path)))
            like = (w.sharding for w in owners if w is not None and w.shape == leaf.shape)
            where = next(like, small)
            if where is not small and self.optimizer.is_offloaded(unit.stage):
                where = where.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

        moments = jax.eval_shape(functools.partial(self.init_optimizer, unit), unit.stored)
        return UnitState(unit.stored, jax.tree.map_with_path(place, moments))


class _Stage:
    """The programs that work on all of one stage's units."""

    def __init__(self, step: TrainStep, stage: int) -> None:
        self.step, mesh = step, step.executor.meshes[stage]
        self.units = {unit.name: unit for unit in step.executor.units if unit.stage == stage}
        state, everywhere = shardings(self.own(step.shapes)), NamedSharding(mesh, PartitionSpec())
        here = f"stage {stage}", stage, mesh, step.executor.compiler_options
        self.init = Program(self._init, *here, state, donate=1)
        self.share = Program(self._share, *here, everywhere)
        self.update = Program(self._update, *here, (state, everywhere), donate=0)
        self.evaluation_weights = Program(self._evaluation_weights, *here, weights_of(state))
        self.has_shadows = any(shadows.find(trees.by_name(s.optimizer)) for s in state.values())

    def own(self, by_unit: dict[str, Any]) -> dict[str, Any]:
        return {name: by_unit[name] for name in self.units}

    def _init(self, seed: jax.Array, given: ByUnit | None) -> State:
        key = jax.random.key(seed)
        weights = given or {name: nn.meta.unbox(u.init(key)) for name, u in self.units.items()}
        return {
            name: UnitState(weights[name], self.step.init_optimizer(unit, weights[name]))
            for name, unit in self.units.items()
        }

    @staticmethod
    def _share(gradients: ByUnit, at_head: tuple[jax.Array, Batch] | None) -> jax.Array:
        """This stage's share of the summed loss, both counts of tokens and the squared norm."""
        sums = jnp.zeros(3)
        if at_head:
            tally, batch = at_head
            sums = jnp.append(tally.sum(axis=0), batch.prompt_tokens)
        return jnp.append(sums, optax.tree.norm(gradients, squared=True))

    def _update(
        self, state: State, gradients: ByUnit, totals: jax.Array, seed_and_step: jax.Array
    ) -> tuple[State, Summary]:
        optimizer = self.step.optimizer
        loss_sum, tokens, prompt_tokens, squared_norm = totals
        per_token = 1 / jnp.maximum(tokens, 1)
        loss, norm = loss_sum * per_token, jnp.sqrt(squared_norm) * per_token
        scale = per_token
        if optimizer.clip_norm is not None:
            scale *= optimizer.clip_norm / jnp.maximum(norm, optimizer.clip_norm)
        learning_rate = jnp.float32(optimizer.schedule(seed_and_step[1].astype(jnp.int32)))
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)

        def update(assignment: Assignment, old: UnitState, gradient_sums: Weights) -> UnitState:
            clipped = jax.tree.map(lambda g, w: (g * scale).astype(w.dtype), gradient_sums, old[0])
            clipped, own = (trees.selected(t, assignment.trained) for t in (clipped, old.weights))
            changes, moments = optimizer.update(
                assignment, clipped, old.optimizer, own, learning_rate
            )
            moved = trees.by_name(optax.apply_updates(own, changes))
            new = UnitState(trees.replaced(old.weights, moved), moments)
            return jax.tree.map(lambda a, b: jnp.where(finite, a, b).astype(b.dtype), new, old)

        state = self._on_devices(state)
        new_state = {
            name: _layer_by_layer(unit, functools.partial(update, self.step.assignment(unit)))(
                state[name], gradients[name]
            )
            for name, unit in self.units.items()
        }
        return new_state, Summary(loss, tokens, prompt_tokens, norm, learning_rate, ~finite)

    def _evaluation_weights(self, state: State) -> ByUnit:
        state = self._on_devices(state)
        return {
            name: _layer_by_layer(unit, shadows.evaluation_weights)(*state[name])
            for name, unit in self.units.items()
        }

    def _on_devices(self, state: State) -> State:
        if self.step.optimizer.is_offloaded(self.update.stage):
            return jax.device_put(state, jax.memory.Space.Device)
        return state


def _total(shares: list[jax.Array]) -> jax.Array:
    return sum(shares[1:], start=shares[0])


def _layer_by_layer(unit: Unit, function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the stacking from the optimizer, which would change what LAMB or Adafactor computes."""
    return jax.vmap(function, axis_size=len(unit.layers)) if unit.layers else function


def weights_of(state: State) -> ByUnit:
    return {name: unit.weights for name, unit in state.items()}

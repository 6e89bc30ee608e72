"""One training step: gradients from the executor, one sum across the stages, and the update."""

import copy
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from paxlite import trees
from paxlite.data.batch import Batch
from paxlite.layers.contract import Sums
from paxlite.layers.loss import TOKENS
from paxlite.optimizer import shadows
from paxlite.optimizer.rule import Optimizer
from paxlite.stages import loads
from paxlite.stages.actions import Action, Kind
from paxlite.stages.executor import ByBank, Executor
from paxlite.stages.programs import Inputs
from paxlite.stages.rehearsal import Compilation, Rehearsal
from paxlite.stages.runtime import Program
from paxlite.stages.summary import GRAD_NORM, Ledger, Summary, is_finite
from paxlite.stages.units import Bank, shardings
from paxlite.trees import Shapes, Tree, TreeFunction, Weights


class BankState(NamedTuple):
    """For layers, every leaf of both has the layer axis first."""

    weights: Weights
    optimizer: optax.OptState | None  # For the weights that are trained.


State = dict[str, BankState]  # By the bank's name.


class TrainStep:
    def __init__(self, executor: Executor, optimizer: Optimizer, seed: int) -> None:
        self.executor, self.optimizer, self.seed = executor, optimizer, seed
        self.shapes = {bank.name: self._state_shapes(bank) for bank in executor.banks}
        self.ledger = Ledger(executor.trainee, len(executor.meshes))
        self._stages = [_Stage(self, stage) for stage in range(len(executor.meshes))]
        everywhere = NamedSharding(executor.meshes[0], PartitionSpec())
        self._total = Program(_total, executor.site("stages", 0), everywhere)

    def init(self, weights: ByBank | None = None) -> State:
        """A new state, from `weights` if given. Each stage makes its part on its own devices."""
        seed, call = np.uint32(self.seed), self.executor.runtime.call
        parts = (call(s.init, seed, weights and s.own(weights)) for s in self._stages)
        return {name: state for part in parts for name, state in part.items()}

    def __call__(self, state: State, batch: Batch, steps_taken: int) -> tuple[State, Summary]:
        """Dispatches a step, and waits for none of it. `state` is used up."""
        inputs = self.executor.place(batch, self.seed, steps_taken)
        gradients, sums = self.executor.gradients(weights_of(state), inputs)
        return self.update(state, gradients, sums, inputs)

    def update(
        self, state: State, gradients: ByBank, sums: dict[str, Sums], inputs: list[Inputs]
    ) -> tuple[State, Summary]:
        """Applies what `Executor.gradients` gives."""
        runtime = self.executor.runtime
        shares = []
        for stage, given in zip(self._stages, inputs, strict=True):
            batch = given.batch if self.executor.head.unit in stage.units else None
            shares.append(runtime.call(stage.share, stage.own(gradients), stage.sums(sums), batch))
        # Summed in one place, so that every stage has the same figures to the bit.
        total = runtime.call(self._total, [runtime.send(share, 0) for share in shares])
        totals = [runtime.send(total, number) for number in range(len(self._stages))]
        new_state: State = {}
        summaries = []
        for stage, total, given in zip(self._stages, totals, inputs, strict=True):
            own = stage.own(state), stage.own(gradients), stage.sums(sums)
            part, summary = runtime.call(stage.update, *own, total, given.seed_and_step)
            new_state |= part
            if runtime.is_local(stage.number):
                summaries.append(summary)
        return new_state, summaries[0]

    def evaluation_weights(self, state: State) -> ByBank:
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
        first = [a for a in executor.order if isinstance(a, Action) and a.microbatch == 0]
        executor.order = [action for kind in Kind for action in first if action.kind is kind]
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

    def init_optimizer(self, bank: Bank, weights: Weights) -> optax.OptState | None:
        init = functools.partial(self.optimizer.init, bank.assignment)
        return _layer_by_layer(bank, init)(bank.trained(weights))

    def _state_shapes(self, bank: Bank) -> BankState:
        """A moment is sharded like the weight whose path and shape it has; the rest is small."""
        weights = dict(jax.tree.leaves_with_path(bank.stored))
        small = NamedSharding(bank.mesh, PartitionSpec("stage") if bank.layers else PartitionSpec())

        def place(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> Shapes:
            owners = (weights.get(path[i:]) for i in range(len(path)))
            like = (w.sharding for w in owners if w is not None and w.shape == leaf.shape)
            where = next(like, small)
            if where is not small and self.optimizer.is_offloaded(bank.stage):
                where = where.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

        moments = jax.eval_shape(functools.partial(self.init_optimizer, bank), bank.stored)
        return BankState(bank.stored, jax.tree.map_with_path(place, moments))


class _Stage:
    """The programs that work on all of one stage's banks."""

    def __init__(self, step: TrainStep, stage: int) -> None:
        self.step, self.number, mesh = step, stage, step.executor.meshes[stage]
        self.units = [unit for unit in step.executor.units if unit.stage == stage]
        self.banks = {bank.name: bank for bank in step.executor.banks if bank.stage == stage}
        state, everywhere = shardings(self.own(step.shapes)), NamedSharding(mesh, PartitionSpec())

        site = step.executor.site(f"stage {stage}", stage)
        self.init = Program(self._init, site, state, donate=1)
        self.share = Program(self._share, site, everywhere)
        self.update = Program(self._update, site, (state, everywhere), donate=0)
        self.evaluation_weights = Program(self._evaluation_weights, site, weights_of(state))
        self.has_shadows = any(shadows.find(trees.by_name(s.optimizer)) for s in state.values())

    def own(self, by_bank: dict[str, Tree]) -> dict[str, Tree]:
        return {name: by_bank[name] for name in self.banks}

    def sums(self, by_unit: dict[str, Sums]) -> list[Sums]:
        return [by_unit[unit.name] for unit in self.units]

    def _share(self, gradients: ByBank, sums: list[Sums], batch: Batch | None) -> jax.Array:
        fullest = loads.fullest(loads.of_the_batch(self.units, sums))
        return self.step.ledger.share(self.number, gradients, sums, fullest, batch)

    def _init(self, seed: jax.Array, given: ByBank | None) -> State:
        key = jax.random.key(seed)
        weights = given or {name: nn.meta.unbox(b.init(key)) for name, b in self.banks.items()}
        stored = {name: bank.stored for name, bank in self.banks.items()}
        weights = jax.tree.map(lambda weight, shape: weight.astype(shape.dtype), weights, stored)
        return {
            name: BankState(weights[name], self.step.init_optimizer(bank, weights[name]))
            for name, bank in self.banks.items()
        }

    def _update(
        self,
        state: State,
        gradients: ByBank,
        sums: list[Sums],
        total: jax.Array,
        seed_and_step: jax.Array,
    ) -> tuple[State, Summary]:
        optimizer, summary = self.step.optimizer, self.step.ledger.summary(total)
        scale, finite = 1 / jnp.maximum(summary[TOKENS], 1), is_finite(summary)
        if optimizer.clip_norm is not None:
            scale *= optimizer.clip_norm / jnp.maximum(summary[GRAD_NORM], optimizer.clip_norm)
        learning_rate = jnp.float32(optimizer.schedule(seed_and_step[1].astype(jnp.int32)))

        def update(bank: Bank, whole: BankState, gradient_sums: Weights) -> BankState:
            old = BankState(bank.trained(whole.weights), whole.optimizer)
            clipped = jax.tree.map(
                lambda g, w: (g * scale).astype(w.dtype), gradient_sums, old.weights
            )
            changes, moments = optimizer.update(
                bank.assignment, clipped, old.optimizer, old.weights, learning_rate
            )
            new = BankState(optax.apply_updates(old.weights, changes), moments)
            new = jax.tree.map(lambda a, b: jnp.where(finite, a, b).astype(b.dtype), new, old)
            return new._replace(weights=trees.replaced(whole.weights, trees.by_name(new.weights)))

        state, new_state = self._on_devices(state), {}
        counts = loads.of_the_batch(self.units, sums)
        for name, bank in self.banks.items():
            of_each_layer = _layer_by_layer(bank, functools.partial(update, bank))
            weights, moments = of_each_layer(state[name], gradients[name])
            weights = loads.with_biases_moved(bank, weights, counts[bank], is_taken=finite)
            new_state[name] = BankState(weights, moments)
        return new_state, summary | {"learning_rate": learning_rate, "skipped": ~finite}

    def _evaluation_weights(self, state: State) -> ByBank:
        state = self._on_devices(state)
        return {
            name: _layer_by_layer(bank, shadows.evaluation_weights)(*state[name])
            for name, bank in self.banks.items()
        }

    def _on_devices(self, state: State) -> State:
        if self.step.optimizer.is_offloaded(self.number):
            return jax.device_put(state, jax.memory.Space.Device)
        return state


def _total(shares: list[jax.Array]) -> jax.Array:
    return sum(shares[1:], start=shares[0])


def _layer_by_layer(bank: Bank, function: TreeFunction) -> TreeFunction:
    """Hides the stacking from the optimizer, which would change what LAMB or Adafactor computes."""
    return jax.vmap(function, axis_size=len(bank.layers)) if bank.layers else function


def weights_of(state: State) -> ByBank:
    return {name: own.weights for name, own in state.items()}

"""`Pipeline`: a body on each of several stages, each with its own checkpoint policy."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from paxlite import trees
from paxlite.errors import InputError, SmallCount
from paxlite.layers import sown
from paxlite.layers.sown import Sown
from paxlite.layers.stack import Call, Result, Stack, depth, run, take
from paxlite.policy import Policy, one_for_each_stage
from paxlite.trees import Tree, TreeFunction, Weights


class Pipeline(Stack):
    """Runs `num_stages` copies of `body` in sequence, on microbatches, as one program.

        Pipeline(body=Repeat(body=block, num_repeats=3), num_stages=4, num_microbatches=8)

    The result is that of a plain loop over the layers. It nests in and round `Repeat` in any order:
    `Stack` gives each layer its weights by its global index, before any of the code below runs.

    Attributes:
        body: maps `x` to an array of the same shape. Each weight gains a leading stage axis, which
            is named `stage` if the weight is annotated.
        num_stages: how many copies of `body` there are.
        num_microbatches: how many equal parts the batch is cut into.
        checkpoint_policy: one policy, or one for each stage. None leaves the choice to another
            wrapper of the same stack; if none chooses, everything is saved.
    """

    num_stages: SmallCount
    num_microbatches: SmallCount = 1
    checkpoint_policy: Policy | Sequence[Policy] | None = None

    axis_name = "stage"
    not_the_model = ("num_microbatches", "checkpoint_policy")

    @property
    def size(self) -> int:
        return self.num_stages

    @property
    def turns(self) -> int:
        return self.num_microbatches + (0 if self._stages_differ else self.num_stages - 1)

    @property
    def policies(self) -> tuple[Policy, ...]:
        if self.checkpoint_policy is None:
            return ()
        return one_for_each_stage(self.checkpoint_policy, self.num_stages)

    @property
    def _stages_differ(self) -> bool:
        return len(set(self.policies)) > 1

    @nn.nowrap
    def run_bodies(self, weights: Weights, x: jax.Array, call: Call) -> Result:
        if self.num_microbatches < 1 or len(x) % self.num_microbatches:
            raise InputError(
                f"Pipeline cannot cut a batch of {len(x)} into {self.num_microbatches} equal "
                "microbatches. Give a num_microbatches that divides the batch."
            )
        x_M = x.reshape(self.num_microbatches, -1, *x.shape[1:])
        if self._stages_differ:
            y_M, sown_MS = self._stage_by_stage(weights, x_M, call)
        else:
            y_M, sown_MS = self._all_stages_at_once(weights, x_M, call)
        return y_M.reshape(x.shape), self._joined(sown_MS, weights, x, call)

    @nn.nowrap
    def _joined(self, sown_MS: Sown, weights: Weights, x: jax.Array, call: Call) -> Sown:
        """Only a trace on the whole batch tells an axis of rows from another of the same length."""
        if self.num_microbatches == 1 or not jax.tree.leaves(sown_MS):
            return jax.tree.map(lambda array_MS: array_MS[0], sown_MS)
        one_stage = lambda weights, x: run(self.body, take(weights, 0), x, call)[1]
        return sown.joined(sown_MS, jax.eval_shape(one_stage, weights, x))

    @nn.nowrap
    def _stage_call(self, call: Call, stage: int | jax.Array, microbatch: jax.Array) -> Call:
        """What `stage` is given when it works on `microbatch`."""
        scans = self.may_scan(call)
        in_scan, fills_scan = call.in_scan or scans, scans and not self._stages_differ
        call = call.microbatch(microbatch, self.num_microbatches).skip(stage * depth(self.body))
        return dataclasses.replace(call, in_scan=in_scan, fills_scan=fills_scan, in_pipeline=True)

    @nn.nowrap
    def _stage_by_stage(self, weights: Weights, x_M: jax.Array, call: Call) -> Result:
        """Stages with different policies are different functions, which `vmap` cannot batch."""

        def through_all_stages(_: None, microbatch: jax.Array) -> tuple[None, Result]:
            x, each = x_M[microbatch], []
            for stage, policy in enumerate(self.policies):
                stage_call = self._stage_call(call, stage, microbatch).under(policy)
                x, values = run(self.body, weights_of[stage], x, stage_call)
                each.append(values)
            return None, (x, trees.stacked(each))

        weights_of = [take(weights, stage) for stage in range(self.num_stages)]
        return self._loop(through_all_stages, None, call)

    @nn.nowrap
    def _all_stages_at_once(self, weights: Weights, x_M: jax.Array, call: Call) -> Result:
        """At each tick, every stage works on a microbatch and hands it to the next stage.

        While the pipeline fills and drains, an idle stage repeats the first or the last microbatch.
        Its result is dropped, with what it sows. Zeros in its place could make a NaN, which would
        reach the gradient.
        """
        stages = jnp.arange(self.num_stages)

        def run_stage(weights: Weights, x: jax.Array, stage: jax.Array, m: jax.Array) -> Result:
            return run(self.body, weights, x, self._stage_call(call, stage, m))

        run_stages = jax.vmap(run_stage, spmd_axis_name=self._mesh_axis(call))

        def tick(y_S: jax.Array, time: jax.Array) -> tuple[jax.Array, Result]:
            microbatch_S = jnp.clip(time - stages, 0, self.num_microbatches - 1)
            is_first_S = (stages == 0).reshape(-1, *[1] * (y_S.ndim - 1))
            x_S = jnp.where(is_first_S, x_M[microbatch_S[0]], jnp.roll(y_S, 1, axis=0))
            y_S, sown_S = run_stages(weights, x_S, stages, microbatch_S)
            return y_S, (y_S[-1], sown_S)

        def while_at_work(by_time: jax.Array, stage: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(by_time, stage, self.num_microbatches)

        start_S = jnp.broadcast_to(x_M[0], (self.num_stages, *x_M.shape[1:]))
        y_by_time, sown_by_time = self._loop(tick, start_S, call)
        of_each_stage = lambda array: jax.vmap(while_at_work, (1, 0), 1)(array, stages)
        return y_by_time[self.num_stages - 1 :], jax.tree.map(of_each_stage, sown_by_time)

    @nn.nowrap
    def _loop(self, step: TreeFunction, carry: Tree, call: Call) -> Result:
        """The arrays that `step(carry, turn)` gives beside its carry, stacked: a scan if it may."""
        if self.may_scan(call):
            return jax.lax.scan(step, carry, jnp.arange(self.turns))[1]
        outputs = []
        for turn in range(self.turns):
            carry, output = step(carry, turn)
            outputs.append(output)
        return trees.stacked(outputs)

    @nn.nowrap
    def _mesh_axis(self, call: Call) -> str | None:
        """The mesh axis that the stages lie along. Of nested pipelines, the outermost has it."""
        ways = jax.sharding.get_abstract_mesh().shape.get("stage", 1)
        fits = ways > 1 and self.num_stages % ways == 0
        return "stage" if fits and not call.in_pipeline else None

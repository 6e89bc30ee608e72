"""What a body sows comes out of `Repeat` and `Pipeline` as it would out of a loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from paxlite import CheckpointPolicy
from paxlite.layers import Pipeline, Repeat
from tests.layers.test_pipeline import KEY, NESTINGS, X, layers_of
from tests.plain import assert_close, slow_but_the_last

COLLECTIONS = ["losses", "metrics", "intermediates"]


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = jnp.tanh(nn.Dense(x.shape[-1])(x))
        self.sow("losses", "by_position", jnp.square(hidden).mean(axis=-1))
        self.sow("metrics", "mean", hidden.mean())
        self.sow("intermediates", "hidden", hidden)
        return x + hidden


def in_a_loop(layers):
    x, each = X, []
    for weights in layers:
        x, sown = Sowing().apply({"params": weights}, x, mutable=COLLECTIONS)
        each.append(sown)
    sown = jax.tree.map(lambda *values: jnp.stack(values), *each)
    return sown["losses"]["by_position"][0].mean(), sown


def assert_sown_as_in_a_loop(stack):
    def in_the_stack(variables):
        _, sown = stack.apply(variables, X, mutable=COLLECTIONS)
        sown = {collection: sown[collection]["layers"] for collection in sown}
        return sown["losses"]["by_position"][0].mean(), sown

    variables = {"params": jax.jit(stack.init)(KEY, X)["params"]}
    gradients, sown = jax.jit(jax.grad(in_the_stack, has_aux=True))(variables)
    expected = jax.jit(jax.grad(in_a_loop, has_aux=True))(layers_of(variables, Sowing()))
    wrappers = variables["params"]["layers"]["Dense_0"]["bias"].shape[:-1]
    assert sown["metrics"]["mean"][0].shape == wrappers
    by_layer = jax.tree.map(lambda value: value.reshape(8, *value.shape[len(wrappers) :]), sown)
    assert_close((layers_of(gradients, Sowing()), by_layer), expected, 1e-4)


@pytest.mark.parametrize("nesting", slow_but_the_last(list(NESTINGS)))
def test_each_layers_values_come_out_once_for_the_whole_batch(nesting):
    assert_sown_as_in_a_loop(NESTINGS[nesting](Sowing(), CheckpointPolicy.SAVE_NOTHING))


def test_stages_with_different_policies_sow_the_same():
    policies = [CheckpointPolicy.SAVE_ITERATION_INPUT, CheckpointPolicy.OFFLOAD_LAYER_INPUT]
    assert_sown_as_in_a_loop(NESTINGS["repeat(pipeline(repeat))"](Sowing(), policies))


def test_only_mutable_collections_are_kept_and_a_second_call_adds_to_the_first():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            stack = Repeat(Sowing(parent=None), 3, name="stack")
            return stack(stack(x))

    variables = {"params": jax.eval_shape(Twice().init, KEY, X)["params"]}
    assert jax.eval_shape(Twice().apply, variables, X).shape == X.shape
    _, sown = jax.eval_shape(lambda v: Twice().apply(v, X, mutable="metrics"), variables)
    assert jax.tree.map(jnp.shape, sown) == {
        "metrics": {"stack": {"layers": {"mean": ((3,), (3,))}}}
    }


@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_an_axis_as_long_as_a_microbatch_is_not_taken_for_its_rows(microbatches):
    class Load(nn.Module):
        def __call__(self, x):
            self.sow("metrics", "load", x[:, :4].mean(axis=0), lambda old, new: new)
            self.sow("metrics", "by_row", x.T)
            self.sow("intermediates", "note", "no array")
            return x

    stack, x = Pipeline(Load(), 2, microbatches), jax.random.normal(KEY, (8, 5))
    metrics = stack.apply(stack.init(KEY, x), x, mutable=True)[1]["metrics"]["layers"]
    assert_close(metrics["load"], jnp.stack([x[:, :4].mean(axis=0)] * 2))
    assert_close(metrics["by_row"][-1], jnp.stack([x.T] * 2))

"""`Pipeline` and `Repeat`, in every nesting, against a plain loop."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, PartitionSpec

from paxlite import CheckpointPolicy, PolicySpec
from paxlite.layers import Attention, DecoderBlock, FeedForward, Pipeline, Repeat
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.stack import block_of
from tests.plain import (
    ONE_OF_EACH_KIND,
    assert_close,
    product_flops,
    slow_but_the_last,
    some_policies_quickly,
)

KEY = jax.random.key(0)
X = jax.random.normal(jax.random.key(1), (4, 6, 8))
DECODER = DecoderBlock(
    nn.LayerNorm(),
    Attention(num_heads=2, init_std=0.3, kernel=BlockwiseAttention(3)),
    FeedForward(16, init_std=0.3),
)
DECODER_LAYER = jax.jit(lambda weights, x: DECODER.apply({"params": weights}, x))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, shift=0.0, scale=1.0, act="tanh"):
        return x + getattr(jnp, act)(nn.Dense(x.shape[-1])(x + shift)) * scale


# Each has 8 layers.
NESTINGS = {
    "repeat": lambda b, p=None: Repeat(b, 8, p),
    "unrolled": lambda b, p=None: Repeat(b, 8, p, scan=False),
    "pipeline": lambda b, p=None: Pipeline(b, 8, 2, p),
    "pipeline(repeat)": lambda b, p=None: Pipeline(Repeat(b, 4), 2, 4, p),
    "repeat(pipeline)": lambda b, p=None: Repeat(Pipeline(b, 2, 4, p), 4),
    "repeat(pipeline(repeat))": lambda b, p=None: Repeat(Pipeline(Repeat(b, 2), 2, 4, p), 2),
    "pipeline(pipeline)": lambda b, p=None: Pipeline(Pipeline(b, 4, 2), 2, 2, p),
}
THE_THREE = ["pipeline(repeat)", "repeat(pipeline)", "repeat(pipeline(repeat))"]


def layers_of(variables, block):
    """A stack's weights as a list of layers."""
    one = nn.meta.unbox(jax.eval_shape(block.init, KEY, X)["params"])
    stacked = nn.meta.unbox(variables["params"]["layers"])
    flat = jax.tree.map(lambda w, like: w.reshape(-1, *like.shape), stacked, one)
    return [jax.tree.map(lambda w, i=i: w[i], flat) for i in range(len(jax.tree.leaves(flat)[0]))]


def assert_matches_a_loop(stack, block, *args, **kwargs):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: stack.init(KEY, X, *args, **kwargs))
    variables = jax.tree.map(lambda w: 0.3 * random.standard_normal(w.shape, np.float32), shapes)

    @jax.jit
    def stacked(variables, x):
        y, pullback = jax.vjp(lambda v, x: stack.apply(v, x, *args, **kwargs), variables, x)
        return y, pullback(jnp.cos(y))

    def loop(layers, x):
        for weights in layers:
            x = one_layer(weights, x)
        return x

    one_layer = jax.jit(lambda w, x: block.apply({"params": w}, x, *args, **kwargs))
    if block is DECODER:
        one_layer = DECODER_LAYER
    y, pullback = jax.vjp(loop, layers_of(variables, block), X)
    found, (d_variables, dx) = jax.device_get(stacked(variables, X))
    assert_close((found, (layers_of(d_variables, block), dx)), (y, pullback(jnp.cos(y))), 1e-4)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_matches_a_loop_with_arguments_cut_to_the_microbatch(nesting):
    shift = np.arange(4, dtype=np.float32).reshape(4, 1, 1) / 4
    stack = NESTINGS[nesting](Block(), CheckpointPolicy.SAVE_NOTHING)
    assert_matches_a_loop(stack, Block(), shift, scale=jnp.float32(0.5), act="sin")


@pytest.mark.parametrize("nesting", slow_but_the_last(THE_THREE))
def test_a_different_policy_on_each_stage_matches_a_loop(nesting):
    policies = [CheckpointPolicy.OFFLOAD_DOTS, CheckpointPolicy.SAVE_ITERATION_INPUT]
    assert_matches_a_loop(NESTINGS[nesting](DECODER, policies), DECODER)


OFFLOAD = CheckpointPolicy.OFFLOAD_LAYER_INPUT
MIXED = [OFFLOAD, CheckpointPolicy.SAVE_NOTHING]
# Each with the length of the scan that it keeps.
OFFLOADING = {
    "ticks": (Pipeline(Repeat(Block(), 2), 2, 4, OFFLOAD), 5),
    "fewer ticks than layers": (Pipeline(Repeat(Block(), 4), 2, 2, OFFLOAD), 3),
    "fewer ticks than passes": (Repeat(Pipeline(Repeat(Block(), 2), 2, 1, OFFLOAD), 3), 2),
    "microbatches": (Repeat(Pipeline(Repeat(Block(), 2), 2, 4, MIXED), 2), 4),
    "one microbatch": (Pipeline(Repeat(Block(), 3), 2, 1, MIXED), 3),
    "inner policy": (Repeat(Repeat(Block(), 3, OFFLOAD), 2), 3),
    "inner pipeline": (Pipeline(Pipeline(Block(), 3, 2), 2, 2, OFFLOAD), 4),
    "inside a block": (Pipeline(nn.Sequential([Repeat(Block(), 2, OFFLOAD, scan=False)]), 2, 2), 3),
}


def scans_round_transfers(jaxpr, lengths=()):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "device_put":
            yield lengths
        own = (eqn.params["length"],) if eqn.primitive.name == "scan" else ()
        for inner in jaxprs_in_params(eqn.params):
            yield from scans_round_transfers(inner, lengths + own)


@pytest.mark.parametrize("kept", OFFLOADING)
def test_a_nest_that_offloads_keeps_one_scan_as_accelerators_need(kept):
    stack, length = OFFLOADING[kept]
    variables = jax.eval_shape(stack.init, KEY, X)
    gradient = jax.make_jaxpr(jax.grad(lambda v: stack.apply(v, X).sum()))(variables)
    assert set(scans_round_transfers(gradient.jaxpr)) == {(length,)}
    assert_matches_a_loop(stack, block_of(stack), np.arange(4, dtype=np.float32).reshape(4, 1, 1))


@pytest.mark.parametrize(("passes", "layers"), [(1, 2), (1, 6), (6, 2)])
def test_a_nest_that_offloads_keeps_one_copy_of_its_weights(passes, layers):
    stack = Repeat(Pipeline(Repeat(nn.Dense(256), layers), 2, 4, OFFLOAD), passes)
    x = np.ones((4, 256), np.float32)
    variables = jax.eval_shape(stack.init, KEY, x)
    kept = jax.eval_shape(lambda v: jax.vjp(stack.apply, v, x)[1], variables)
    size = lambda tree: sum(leaf.size for leaf in jax.tree.leaves(tree))
    assert size(kept) < 1.1 * size(variables)


@pytest.mark.parametrize("policy", some_policies_quickly(), ids=str)
def test_every_policy_matches_a_loop(policy):
    assert_matches_a_loop(Pipeline(Repeat(DECODER, 1), 2, 2, policy), DECODER)


def test_every_layer_has_its_own_weights_whatever_the_nesting():
    weights = [
        layers_of(jax.device_get(jax.jit(n(Block()).init)(KEY, X)), Block())
        for n in NESTINGS.values()
    ]
    for other in weights[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, weights[0])
    assert len({layer["Dense_0"]["kernel"].tobytes() for layer in weights[0]}) == 8


@pytest.mark.parametrize(
    ("nesting", "axes"),
    [
        ("pipeline(repeat)", ("stage", None)),
        ("repeat(pipeline)", (None, "stage")),
        ("repeat(pipeline(repeat))", (None, "stage", None)),
        ("pipeline(pipeline)", ("stage", None)),
    ],
)
def test_initialises_by_shape_and_sharded(nesting, axes):
    class Annotated(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.normal(0.3), (None, "model"))
            return nn.Dense(x.shape[-1], use_bias=False, kernel_init=init)(x)

    stack = NESTINGS[nesting](Annotated())
    expected = jax.jit(stack.init)(KEY, X)
    mesh = jax.make_mesh((2, 4), ("stage", "model"), (AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        specs = nn.get_partition_spec(jax.eval_shape(stack.init, KEY, np.asarray(X)))
        assert specs["params"]["layers"]["Dense_0"]["kernel"] == PartitionSpec(*axes, None, "model")
        variables = jax.jit(stack.init, out_shardings=specs)(jax.random.key(0), np.asarray(X))
        y = jax.jit(stack.apply)(variables, np.asarray(X))
    (kernel,) = jax.tree.leaves(variables)
    assert kernel.addressable_shards[0].data.size == kernel.size // 8
    np.testing.assert_array_equal(kernel, jax.tree.leaves(expected)[0])
    assert_close(y, stack.apply(expected, X))


def test_works_inside_a_module_of_the_users():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = Repeat(Pipeline(Block(), 2, 2), 2, name="first")(x)
            return Repeat(Pipeline(Block(), 2, 2), 2, name="second")(x)

    y, variables = Model().init_with_output(KEY, X)
    first, second = (
        variables["params"][n]["layers"]["Dense_0"]["kernel"] for n in ("first", "second")
    )
    assert first.shape == (2, 2, 8, 8)
    assert not np.allclose(first, second)
    assert_close(Model().apply(variables, X), y)


def gradient_flops(stack, x=X):
    variables = jax.eval_shape(stack.init, KEY, x)
    return product_flops(jax.grad(lambda v, x: stack.apply(v, x).sum(), (0, 1)), variables, x)


@pytest.mark.parametrize("policy", some_policies_quickly(), ids=str)
def test_nesting_adds_no_recomputation(policy):
    # With 4 microbatches on 2 stages there are 5 ticks, so the idle slots add a quarter.
    flat = gradient_flops(Repeat(DECODER, 8, policy))
    # The rest differ from OFFLOAD_DOTS or SAVE_NOTHING only by their names, so one nesting will do.
    in_turn = [THE_THREE[list(CheckpointPolicy).index(policy) % 3]]
    for nesting in THE_THREE if policy.name in ONE_OF_EACH_KIND else in_turn:
        assert gradient_flops(NESTINGS[nesting](DECODER, policy)) <= flat * 5 / 4
    forward = 8 * product_flops(DECODER_LAYER, jax.eval_shape(DECODER.init, KEY, X)["params"], X)
    assert flat <= gradient_flops(Repeat(DECODER, 8)) + forward


def test_each_stage_recomputes_by_its_own_policy():
    keep, drop = CheckpointPolicy.SAVE_EVERYTHING, CheckpointPolicy.SAVE_NOTHING
    low, high = (gradient_flops(Repeat(DECODER, 8, policy)) for policy in (keep, drop))
    assert low < high
    for dropping in (1, 3):
        policies = [drop] * dropping + [keep] * (4 - dropping)
        mixed = gradient_flops(Pipeline(Repeat(DECODER, 2), 4, 2, policies))
        assert mixed == low + (high - low) * dropping / 4


def test_policies_that_keep_every_product_recompute_none():
    everything = gradient_flops(Repeat(DECODER, 2))
    for name in ("SAVE_DOT_ONLY", "SAVE_DOT_EXCEPT_LOGITS", "OFFLOAD_DOTS"):
        assert gradient_flops(Repeat(DECODER, 2, CheckpointPolicy[name])) == everything


def test_idle_slots_put_no_nan_in_the_gradient():
    class Normalise(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(x.shape[-1], use_bias=False)(x)
            return x / jnp.linalg.norm(x, axis=-1, keepdims=True)  # NaN on zeros.

    assert_matches_a_loop(Pipeline(Normalise(), 4, 2), Normalise())


def test_stock_dropout_differs_between_microbatches_and_layers():
    class Drop(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=False)(x)

    y = Pipeline(Drop(), 2, 2).apply(
        {"params": {"layers": {}}}, jnp.ones((2, 4000)), rngs={"dropout": KEY}
    )
    assert not np.array_equal(y[0], y[1])
    assert np.mean(y > 0) == pytest.approx(0.25, abs=0.03)


def test_integers_are_not_silently_truncated():
    with pytest.raises(ValueError, match="maps int32 to float32"):
        Repeat(nn.Dense(4), 2).init(KEY, jnp.arange(8).reshape(2, 4))


class SowsElsewhere(nn.Module):
    def __call__(self, x):
        if not self.is_initializing():
            self.sow("sizes", "size", x.sum())
        return x


class Narrows(nn.Module):
    def __call__(self, x):
        return x[..., :1]


@pytest.mark.parametrize(
    ("stack", "args", "message"),
    [
        (Pipeline(Block(), 2, 3), (), "batch of 4 into 3"),
        (Pipeline(Block(), 2, 2), (jnp.ones(8),), "shape (8,) does not lead with the batch"),
        (Pipeline(Block(), 3, 2, [CheckpointPolicy.SAVE_NOTHING] * 2), (), "lists 2 policies"),
        (Pipeline(Block(), 2, 2, "save_nothing"), (), "is not a checkpoint policy"),
        (Repeat(Block(), 0), (), "at least 1"),
        (Repeat(SowsElsewhere(), 2), (), "['sizes']"),
        (Repeat(Narrows(), 2), (), "its input's shape"),
        (Repeat(nn.BatchNorm(use_running_average=False), 2), (), "['batch_stats']"),
        (Repeat(Block(), 2, CheckpointPolicy.OFFLOAD_DOTS), (), "a policy that needs no names"),
        (
            Repeat(DECODER, 2, PolicySpec(("context",), ("fnn1",))),
            (),
            "Did you mean ffn1? Its names are context, ffn1, ffn2, key_proj, layer_input, out_proj",
        ),
        (
            Pipeline(Repeat(Block(), 2, CheckpointPolicy.SAVE_NOTHING), 2, 2, PolicySpec()),
            (),
            "set it on one wrapper",
        ),
    ],
)
def test_refuses(stack, args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(lambda: stack.init(KEY, X, *args))

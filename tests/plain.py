"""The plain computations that the clever ones are tested against, and a small model to run."""

import collections
import functools
import json
import types

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from paxlite import CheckpointPolicy, config, jaxprs, trees
from paxlite.data.batch import Batch
from paxlite.hardware import mesh
from paxlite.layers.contract import ModelCall
from paxlite.stages import units
from paxlite.stages.executor import Executor
from paxlite.stages.train_step import TrainStep

SMALL = {
    "NUM_LAYERS": 4,
    "MODEL_DIMS": 16,
    "HIDDEN_DIMS": 32,
    "NUM_HEADS": 2,
    "MAX_SEQ_LEN": 8,
    "BlockwiseAttention.block_size": 4,
    "BATCH_SIZE": 8,
    "INIT_STD": 0.2,
    "LEARNING_RATE": 1e-2,
    "WARMUP_STEPS": 2,
    "SHARDING_TOLERANCE": 0.1,  # Layers this narrow have large norms and biases.
}
# Where the block is not the point. It traces, compiles and saves several times as fast.
LIGHT = {"BLOCK": "@RowMixer()", "CHECKPOINT_POLICY": "save_dot_only"}
ONE_OF_EACH_KIND = ("SAVE_EVERYTHING", "SAVE_NOTHING", "SAVE_ITERATION_INPUT", "OFFLOAD_DOTS")


def slow_but_the_last(cases):
    return [*(pytest.param(case, marks=pytest.mark.slow) for case in cases[:-1]), cases[-1]]


def some_policies_quickly():
    """Every policy. All but one of each kind are left to `make test-all`."""
    slow = lambda policy: [pytest.mark.slow] * (policy.name not in ONE_OF_EACH_KIND)
    return [pytest.param(policy, marks=slow(policy)) for policy in CheckpointPolicy]


def bindings(**macros):
    return [f"{name} = {value}" for name, value in (SMALL | macros).items()]


def flags(**macros):
    return [f"--gin_bindings={binding}" for binding in bindings(**macros)]


def experiment(*files, **macros):
    loaded = config.load(files, bindings(**macros), imports=["tests.user_code"])
    loaded.check()
    return loaded.experiment


def train_step(experiment):
    shape = experiment.mesh_shape()
    grid = mesh.arrange(shape, jax.devices()[: shape.total.size])
    executor = Executor(experiment.trainee, experiment.pipelining, grid)
    return TrainStep(executor, experiment.optimizer, experiment.training.seed)


def metrics(folder, having="loss"):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if having in row]


def random_batch(seed, rows=8, length=8):
    """Two documents in each row, and a different number of counted targets in each."""
    random = np.random.default_rng(seed)
    tokens = random.integers(256, size=(rows, length + 1), dtype=np.int32)
    offsets, cut = np.arange(length), random.integers(1, length, size=(rows, 1))
    return Batch(
        tokens=tokens[:, :-1],
        targets=tokens[:, 1:],
        counted=random.random((rows, length)) < random.uniform(0.3, 1, size=(rows, 1)),
        segment_ids=1 + (offsets >= cut).astype(np.int32),
        positions=np.where(offsets >= cut, offsets - cut, offsets).astype(np.int32),
    )


def padded_batch(seed):
    """Its first row is all padding, and its last ones end in more and more of it."""
    batch = random_batch(seed)
    is_real = np.arange(8) < np.array([0, 8, 8, 8, 8, 7, 5, 2])[:, None]
    return batch._replace(counted=batch.counted & is_real, segment_ids=batch.segment_ids * is_real)


@functools.cache
def _parts(model):
    """The model's parts, each compiled once. The loops over the layers below stay in Python."""

    def init_ends(key):
        return nn.meta.unbox({"embedding": model.init_embedding(key), "head": model.init_head(key)})

    def init_layer(block, key, index):
        return nn.meta.unbox(block.init(model.layers_key(key), index))

    def layer(block, weights, x, batch, key, index):
        """With what it sows."""
        call = ModelCall.of(batch, key=key).skip(index)
        rngs = {name: jax.random.fold_in(key, index) for name, key in call.rngs.items()}
        given = call.keywords(block.module) | {"mutable": ["losses", "metrics", "loads"]}
        return block.module.apply({"params": weights}, x, rngs=rngs, **given)

    return types.SimpleNamespace(
        init_ends=jax.jit(init_ends),
        init_layer=jax.jit(init_layer, static_argnums=0),
        embed=jax.jit(model.embed),
        layer=jax.jit(layer, static_argnums=0),
        logits=jax.jit(model.logits),
    )


def init(model, seed=0):
    """The weights, with the layers as a list."""
    parts, key = _parts(model), jax.random.key(seed)
    layers = [parts.init_layer(model.traced_at(i), key, i) for i in range(model.num_layers)]
    return jax.device_get(parts.init_ends(key) | {"layers": layers})


def placed(executor):
    """`init`'s weights on the executor's devices. That spares compiling each stage's `init`."""
    weights, by_bank = init(executor.model), {}
    for bank in executor.banks:
        layers = [weights["layers"][index] for index in bank.layers]
        own = jax.tree.map(lambda *w: np.stack(w), *layers) if layers else weights[bank.name]
        by_bank[bank.name] = jax.device_put(own, units.shardings(bank.stored))
    return by_bank


def as_list(executor, by_bank):
    """The executor's weights or gradients, laid out as `init` gives them."""
    by_bank, layers = jax.device_get(by_bank), {}
    for bank in executor.banks:
        for row, layer in enumerate(bank.layers):
            layers[layer] = jax.tree.map(lambda a, row=row: a[row], by_bank[bank.name])
    ends = {name: by_bank[name] for name in ("embedding", "head")}
    return ends | {"layers": [layers[i] for i in range(executor.model.num_layers)]}


def with_b_moved(executor, by_bank):
    """While an adapter's B is zeros, its A has no gradient."""
    random = np.random.default_rng(0)
    zeros = {name: w for name, w in trees.by_name(by_bank).items() if name.endswith("lora_b")}
    moved = {name: random.normal(0, 0.1, w.shape).astype("f4") for name, w in zeros.items()}
    where = {bank.name: units.shardings(bank.stored) for bank in executor.banks}
    return jax.device_put(trees.replaced(by_bank, moved), where)


def merged(layer, lora):
    """A layer's weights, with each adapter added to its kernel."""
    flat = traverse_util.flatten_dict(layer)
    for *linear, name in list(flat):
        if name == "lora_a":
            a, b = flat.pop((*linear, "lora_a")), flat.pop((*linear, "lora_b"))
            scale = (lora.alpha or lora.rank) / lora.rank
            flat[*linear, "kernel"] = flat[*linear, "kernel"] + scale * a @ b
    return traverse_util.unflatten_dict(flat)


def first_moments(bank):
    """Adam's, from all the groups of a bank's state, in the form of its weights."""
    found = optax.tree.get_all_with_path(bank.optimizer, "mu")
    by_name = {name: m for _, moments in found for name, m in trees.by_name(moments).items()}
    return trees.selected(trees.replaced(bank.weights, by_name), by_name)


def logits_and_sown(model, weights, batch, key=None):
    """From a loop over the layers. What they sow is listed by its name in the log."""
    parts, sown = _parts(model), collections.defaultdict(list)
    x = parts.embed(weights["embedding"], batch)
    for index, layer in enumerate(weights["layers"]):
        y, written = parts.layer(model.traced_at(index), layer, x, batch, key, index)
        x = y.astype(x.dtype)  # A layer's output takes the dtype of its input.
        for path, values in traverse_util.flatten_dict(written).items():
            sown[f"{path[0]}/{path[-1]}"] += values
    return parts.logits({"table": weights["embedding"]["table"]} | weights["head"], x), sown


def logits(model, weights, batch, key=None):
    return logits_and_sown(model, weights, batch, key)[0]


def loss(model, weights, batch, key=None):
    """The mean loss, from all the logits at once."""
    return _mean_loss(logits(model, weights, batch, key), batch)


@jax.jit
def _mean_loss(every, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(every, batch.targets)
    return (losses * batch.counted).sum() / batch.counted.sum()


def minimised(model, weights, batch, key=None):
    """The loss with all that is added to it; and each figure by its name in the log."""
    every, sown = logits_and_sown(model, weights, batch, key)
    figures, is_real = {"loss": _mean_loss(every, batch)}, batch.segment_ids > 0
    if model.z_loss:
        squares = jax.nn.logsumexp(every, axis=-1) ** 2
        figures["losses/z"] = model.z_loss * squares.mean(where=batch.counted)
    if counts := [by_row.sum(axis=0) for by_row in sown.pop("loads/counts", [])]:
        figures["metrics/max_load"] = jax.numpy.array([c.max() / c.mean() for c in counts]).max()
    for name, values in sown.items():
        total = sum((value * is_real).sum() / is_real.sum() for value in values)
        figures[name] = total / len(values) if name.startswith("metrics/") else total
    return sum(value for name, value in figures.items() if name.startswith("loss")), figures


def figures_and_gradients(model, weights, batch, key=None):
    gradients, figures = jax.grad(minimised, argnums=1, has_aux=True)(model, weights, batch, key)
    return figures, gradients


def loss_and_gradients(model, weights, batch, key=None):
    figures, gradients = figures_and_gradients(model, weights, batch, key)
    return figures["loss"], gradients


def train(experiment, batches, rule=None):
    """Each step's loss and gradient norm, and the final weights, from `jax.grad` and Optax."""
    model, settings = experiment.model, experiment.optimizer
    is_matrix = lambda weights: jax.tree.map(lambda w: w.ndim > 1, weights)
    rule = rule or optax.adamw(settings.schedule, b2=0.95, weight_decay=0.1, mask=is_matrix)
    rule = optax.chain(optax.clip_by_global_norm(settings.clip_norm), rule)

    @jax.jit
    def update(weights, state, gradients):
        updates, state = rule.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, optax.tree.norm(gradients)

    weights, figures = init(model), []
    state = jax.jit(rule.init)(weights)
    for steps_taken, batch in enumerate(batches):
        key = model.dropout_key(jax.random.key(0), steps_taken)
        value, gradients = loss_and_gradients(model, weights, batch, key)
        weights, state, norm = update(weights, state, gradients)
        figures.append((value, norm))
    return np.array(figures), weights


def train_in_stages(experiment, batches):
    """The same as `train`, from the product."""
    step, figures = train_step(experiment), []
    state = step.init(placed(step.executor))
    for steps_taken, batch in enumerate(batches):
        state, summary = step(state, batch, steps_taken)
        figures.append((summary["loss"], summary["grad_norm"]))
    return np.array(figures), as_list(step.executor, {n: s.weights for n, s in state.items()})


def assert_close(actual, expected, tolerance=1e-5):
    """Each array is within `tolerance` of the expected one, relative to its largest value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, (path, e) in zip(
        jax.tree.leaves(actual), jax.tree.leaves_with_path(expected), strict=True
    ):
        a, e = np.asarray(a, np.float32), np.asarray(e, np.float32)
        assert np.isfinite(e).all()
        bound = tolerance * max(np.abs(e).max(), 0.01)
        np.testing.assert_allclose(a, e, rtol=0, atol=bound, err_msg=jax.tree_util.keystr(path))


def product_flops(function, *args):
    return jaxprs.product_flops(jax.make_jaxpr(function)(*args).jaxpr)


def largest_array(function, *args):
    traced = jaxprs.equations(jax.make_jaxpr(function)(*args).jaxpr)
    return max(var.aval.size for eqn, _ in traced for var in eqn.outvars)

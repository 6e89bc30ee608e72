"""Whatever the layout, the executor computes what plain `jax.grad` does."""

import functools
import operator

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from paxlite.data.batch import Batch
from paxlite.stages.actions import Kind
from paxlite.stages.executor import Step
from paxlite.stages.runtime import Runtime
from paxlite.stages.train_step import weights_of
from tests import emulated_cudnn, plain
from tests.plain import LIGHT

BATCHES = [plain.random_batch(seed) for seed in range(5)]
MIXER = LIGHT | {"BLOCK": "@Mixer()"}  # With no dropout.
FOR_ANY = "[offload_layer_input, save_iteration_input, save_everything, save_nothing]"
MIXED = "[offload_dots, save_iteration_input, save_everything, offload_layer_input]"


def layout(stages, microbatches, schedule="1f1b", slow=False, **more):
    macros = {"NUM_STAGES": stages, "NUM_MICROBATCHES": microbatches, "PIPELINE_SCHEDULE": schedule}
    name = "-".join(map(str, [*macros.values(), *(f"{k}={v}" for k, v in more.items())]))
    return pytest.param(macros | more, id=name, marks=[pytest.mark.slow] * slow)


@functools.cache
def mixer():
    return plain.experiment(**MIXER).model


@functools.cache
def reference(*files, **macros):
    return plain.train(plain.experiment(*files, DROPOUT_RATE=0.1, **macros), BATCHES)


@pytest.mark.parametrize(
    "macros",
    [
        # Pairs of features, not their product. `test_cross.py` draws other combinations.
        layout(1, 1, ICI_MESH_SHAPE=[1, 2, 2, 2], USE_REPEATED_LAYER=False, slow=True),
        layout(1, 8, FUSED_QKV=True),
        layout(4, 1, "zero_bubble", CHECKPOINT_POLICY=MIXED, LAYER_SPLIT=[1] * 4, slow=True),
        layout(
            *(2, 2, "zero_bubble"),
            ICI_MESH_SHAPE=[2, 2, 2, 1],
            OFFLOAD_OPTIMIZER=[True, False],
            CHECKPOINT_POLICY="offload_dots",
        ),
        layout(2, 8, "zbv", True, LAYER_SPLIT=[0, 3, 1, 0], USE_REPEATED_LAYER=False),
        layout(
            *(2, 2, "zbv", True),
            LAYER_SPLIT=[2, 0, 2, 0],
            ICI_MESH_SHAPE=[2, 1, 2, 2],
            GATHER_WEIGHTS_ONCE=True,
            FUSED_QKV=True,
        ),
        layout(2, 2, "spmd", ICI_MESH_SHAPE=[2, 2, 2, 1], CHUNKS_PER_STAGE=2),
        layout(
            *(2, 4, "spmd", True),
            ICI_MESH_SHAPE=[2, 1, 2, 2],
            USE_REPEATED_LAYER=False,
            CHECKPOINT_POLICY="offload_dots",
        ),
        # These are about the order of the actions, so the light block will do.
        layout(4, 8, slow=True, LAYER_SPLIT=[1] * 4, **LIGHT | {"CHECKPOINT_POLICY": FOR_ANY}),
        layout(2, 8, "gpipe", True, LAYER_SPLIT=[3, 1], ICI_MESH_SHAPE=[2, 1, 1, 2], **LIGHT),
        layout(2, 2, "interleaved", LAYER_SPLIT=[0, 3, 1, 0], USE_REPEATED_LAYER=False, **LIGHT),
        layout(
            *(2, 4, "interleaved", True),
            LAYER_SPLIT=[1] * 4,
            MAX_LIVE_MICROBATCHES=1,
            ICI_MESH_SHAPE=[2, 2, 1, 1],
            **LIGHT,
        ),
        layout(2, 4, "@last_first", True, LAYER_SPLIT=[2, 2], **LIGHT),
        layout(4, 1, "spmd", True, ICI_MESH_SHAPE=[4, 1, 1, 2], **LIGHT),
        layout(1, 2, "spmd", True, **LIGHT),
    ],
)
def test_five_steps_with_dropout_agree_with_a_plain_loop(macros):
    experiment = plain.experiment(DROPOUT_RATE=0.1, SHARDING_TOLERANCE=1, **macros)
    figures, weights = plain.train_in_stages(experiment, BATCHES)
    expected = reference(**LIGHT if "BLOCK" in macros else {})
    np.testing.assert_allclose(figures, expected[0], rtol=1e-4)
    plain.assert_close(weights, expected[1], 1e-3)


@pytest.mark.slow
def test_llama_with_biases_and_an_untied_head_agrees_too():
    model = {"NUM_HEADS": 4, "NUM_KV_HEADS": 2, "USE_BIAS": True, "NUM_LAYERS": 2}
    placed = {"NUM_STAGES": 2, "ICI_MESH_SHAPE": [2, 1, 2, 2], "FUSED_QKV": True}
    experiment = plain.experiment("llama.gin", DROPOUT_RATE=0.1, **model, **placed)
    figures, _ = plain.train_in_stages(experiment, BATCHES)
    np.testing.assert_allclose(figures, reference("llama.gin", **model)[0], rtol=1e-4)


@pytest.mark.slow
def test_bfloat16_follows_float32_and_keeps_float32_weights():
    macros = {"FPROP_DTYPE": "@jnp.bfloat16", "ICI_MESH_SHAPE": [1, 1, 1, 2]}
    figures, weights = plain.train_in_stages(plain.experiment(DROPOUT_RATE=0.1, **macros), BATCHES)
    np.testing.assert_allclose(figures, reference()[0], rtol=0.05)
    assert not np.allclose(figures, reference()[0], rtol=1e-5)
    assert {weight.dtype.name for weight in jax.tree.leaves(weights)} == {"float32"}


def assert_plain_gradients(experiment, batch, tolerance=1e-4, model=None):
    executor, model = plain.train_step(experiment).executor, model or experiment.model
    by_bank, sums = executor.gradients(plain.placed(executor), executor.place(batch))
    loss, tokens = (np.sum(np.asarray(sums["head"][name])) for name in ("loss", "tokens"))
    gradients = jax.tree.map(lambda g: g / tokens, plain.as_list(executor, by_bank))
    expected = plain.loss_and_gradients(model, plain.init(model), batch)
    plain.assert_close((loss / tokens, gradients), expected, tolerance)


@pytest.mark.parametrize(
    "macros",
    [
        layout(2, microbatches, schedule, slow=microbatches != 2)
        for schedule in ("1f1b", "gpipe", "interleaved", "zero_bubble", "zbv", "spmd")
        for microbatches in (1, 2, 8)
    ],
)
def test_gradients_are_not_scaled_by_the_microbatch_count(macros):
    """The schedule does not care what the block is, and this one compiles quickly."""
    assert_plain_gradients(plain.experiment(**MIXER, **macros), BATCHES[0], model=mixer())


@pytest.mark.parametrize("macros", [layout(4, 1, NUM_LAYERS=7), layout(2, 3, "interleaved")])
def test_few_microbatches_and_uneven_splits_run_every_layer_in_order(macros):
    experiment = plain.experiment(BATCH_SIZE=6, **MIXER, **macros)
    assert_plain_gradients(experiment, plain.random_batch(0, rows=6))


@pytest.mark.parametrize(
    "macros",
    [
        layout(1, 2, "zero_bubble", ICI_MESH_SHAPE=[1, 2, 2, 2], CHECKPOINT_POLICY="offload_dots"),
        layout(2, 2, "spmd", True, ICI_MESH_SHAPE=[2, 2, 1, 2], CHECKPOINT_POLICY="save_nothing"),
        layout(1, 1, slow=True, USE_REPEATED_LAYER=False, CHECKPOINT_POLICY="save_everything"),
    ],
)
def test_cudnn_with_grouped_queries_and_a_window_gives_plain_gradients(macros, monkeypatch):
    emulated_cudnn.install(monkeypatch)
    model = {"NUM_LAYERS": 2, "NUM_HEADS": 4, "NUM_KV_HEADS": 2, "DIMS_PER_HEAD": 8}
    model |= {"Attention.window": 5}
    fused = {"ATTENTION_KERNEL": "@CudnnAttention()", "CudnnAttention.band_size": 4}
    experiment = plain.experiment(FPROP_DTYPE="bfloat16", **model, **fused, **macros)
    assert_plain_gradients(experiment, BATCHES[0], 0.08, plain.experiment(**model).model)


def test_a_users_block_is_sharded_for_fsdp_and_gets_plain_gradients():
    experiment = plain.experiment(NUM_STAGES=2, ICI_MESH_SHAPE=[2, 1, 4, 1], **MIXER)
    assert_plain_gradients(experiment, BATCHES[0], model=mixer())
    kernel = plain.train_step(experiment).init()["layers 0-3"].weights["Dense_0"]["kernel"]
    assert kernel.addressable_shards[0].data.shape == (4, 16 // 4, 8)


@pytest.mark.parametrize(
    "macros",
    [
        layout(1, 1),
        layout(2, 1, USE_REPEATED_LAYER=False, ICI_MESH_SHAPE=[2, 1, 2, 2]),
        layout(4, 1, slow=True),
        layout(2, 1, "spmd", CHUNKS_PER_STAGE=2),
    ],
)
def test_initial_weights_do_not_depend_on_the_layout(macros):
    step = plain.train_step(experiment := plain.experiment(**macros))
    weights = plain.as_list(step.executor, weights_of(step.init()))
    jax.tree.map(np.testing.assert_array_equal, weights, plain.init(experiment.model))
    matrices = [w.tobytes() for w in jax.tree.leaves(weights) if w.ndim == 2]
    assert len(set(matrices)) == len(matrices)


@pytest.mark.parametrize("schedule", ["1f1b", "spmd"])
def test_each_layer_and_its_moments_lie_on_their_own_stage(schedule):
    macros = {"NUM_STAGES": 2, "LAYER_SPLIT": [1] * 4, "ICI_MESH_SHAPE": [2, 1, 2, 2]}
    step = plain.train_step(plain.experiment(PIPELINE_SCHEDULE=schedule, **macros))
    state = step.init(plain.placed(step.executor))
    for unit in step.executor.banks[1:-1]:
        for leaf in jax.tree.leaves(state[unit.name]):
            for shard in leaf.addressable_shards:
                assert {layer % 2 for layer in unit.layers[shard.index[0]]} == {
                    shard.device.id // 4
                }
                assert leaf.ndim < 3 or shard.data[0].size == leaf[0].size // 4


@pytest.mark.slow
def test_a_microbatch_of_padding_changes_nothing():
    figures = []
    for microbatches, padding in ((2, 0), (3, 4)):
        experiment = plain.experiment(NUM_MICROBATCHES=microbatches, BATCH_SIZE=8 + padding)
        batch = Batch(*(np.pad(field, [(0, padding), (0, 0)]) for field in BATCHES[0]))
        figures.append(plain.train_in_stages(experiment, [batch])[0])
    plain.assert_close(*figures)


def test_the_loss_is_a_mean_over_tokens_not_over_microbatches():
    # A head whose logit for token 0 is the first input, so that each loss can be chosen.
    step = plain.train_step(
        plain.experiment(NUM_STAGES=2, NUM_MICROBATCHES=2, BATCH_SIZE=2, **MIXER)
    )
    object.__setattr__(step.executor.model, "logits", lambda _, x: x[..., :2])
    losses, counted = np.array([1.0, 3.0]), np.arange(8) < np.array([[1], [3]])
    zeros = np.zeros((2, 8), np.int32)
    inputs = step.executor.place(Batch(zeros, zeros, counted, zeros, zeros))
    state = step.init()
    running = Step(step.executor, weights_of(state), inputs)
    for microbatch, loss in enumerate(losses):
        x = np.zeros((1, 1, 8, 16), np.float32)
        x[..., 0] = -np.log(np.expm1(loss))
        running._head(microbatch, x)
    _, summary = step.update(state, running.finish(), running.sums, inputs)
    assert (float(summary["loss"]), int(summary["tokens"])) == (pytest.approx(2.5), 4)


def test_a_document_does_not_see_the_one_before_it_on_any_stage():
    step = plain.train_step(plain.experiment(NUM_STAGES=4, LAYER_SPLIT=[1] * 4))
    weights, batch = plain.placed(step.executor), BATCHES[0]
    second = batch.segment_ids == 2

    def last_layers_output(tokens):
        running = Step(step.executor, weights, step.executor.place(batch._replace(tokens=tokens)))
        for action in step.executor.order[:3]:
            assert action.kind is Kind.FORWARD
            running.run(action)
        return np.asarray(running._forward(3, 0, *running.inbox.values()))[0]

    before, after = map(last_layers_output, (batch.tokens, np.where(second, batch.tokens, 7)))
    np.testing.assert_array_equal(before[second], after[second])
    assert not np.allclose(before[~second], after[~second])


class Unreadable:
    """A result that the host may hand on, or wait for, and nothing else.

    A real array can be read in many ways, some of which no Python code sees.
    """

    def __init__(self, shape, waits):
        self.shape, self.dtype, self.sharding = shape.shape, shape.dtype, shape.sharding
        self._waits = waits

    def block_until_ready(self):
        self._waits.append(self)
        return self

    def _read(self, *arguments, **options):
        raise AssertionError("The host has read a result.")

    __array__ = __bool__ = __eq__ = __iter__ = _read
    __hash__ = object.__hash__


class Sealed(Runtime):
    """The real runtime, with programs that only give such results."""

    def __init__(self, meshes):
        super().__init__(meshes)
        self.waits, self.unfinished, self._paced = [], [], 0

    def call(self, program, *args):
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
        where = NamedSharding(self.meshes[program.stage], PartitionSpec())
        seal = lambda shape: Unreadable(shape.update(sharding=where), self.waits)
        program.run = lambda *args: jax.tree.map(seal, program.jitted.eval_shape(*shapes))
        return super().call(program, *args)

    def pace(self, result, stage):
        super().pace(result, stage)
        self._paced += 1
        self.unfinished.append(self._paced - len(self.waits))


def take_a_sealed_step(monkeypatch, platform):
    macros = {"NUM_STAGES": 2, "NUM_MICROBATCHES": 8, "PIPELINE_SCHEDULE": "zero_bubble"}
    step = plain.train_step(plain.experiment(LAYER_SPLIT=[2, 2], **MIXER, **macros))
    runtime = Sealed(step.executor.meshes)
    step.executor.use(runtime)
    monkeypatch.setattr(type(jax.devices()[0]), "platform", property(lambda device: platform))
    moved = lambda x, to: Unreadable(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), x._waits)
    monkeypatch.setattr(jax, "device_put", moved)
    _, summary = step(step.init(), BATCHES[0], 0)
    return runtime, summary


def test_a_step_reads_nothing_back_on_the_host(monkeypatch):
    _, summary = take_a_sealed_step(monkeypatch, "cpu")
    for read in (float, bool, np.asarray, jax.device_get, operator.methodcaller("item")):
        with pytest.raises((AssertionError, TypeError, AttributeError)):
            read(summary["loss"])


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_the_host_stays_two_actions_ahead_of_each_stage_on_any_platform(monkeypatch, platform):
    runtime, _ = take_a_sealed_step(monkeypatch, platform)
    assert (len(runtime.unfinished), max(runtime.unfinished)) == (2 * 8 * 3, 2 * 2)


@pytest.mark.slow
def test_hundreds_of_queued_collective_programs_do_not_hang():
    macros = {"NUM_STAGES": 2, "ICI_MESH_SHAPE": [2, 1, 2, 2], "NUM_LAYERS": 2}
    experiment = plain.experiment(
        NUM_MICROBATCHES=256, BATCH_SIZE=512, PIPELINE_SCHEDULE="gpipe", **macros
    )
    figures, _ = plain.train_in_stages(experiment, [plain.random_batch(0, rows=512)] * 3)
    assert figures[2, 0] < figures[0, 0]

"""Adapters against a plain model whose kernels have their products added."""

import jax
import pytest

from paxlite import trees
from paxlite.errors import InputError
from paxlite.stages.train_step import weights_of
from tests import plain
from tests.layers.test_latent_attention import BINDINGS as LATENT

LORA = {"LORA_RANK": 4, "LORA_ALPHA": 6}
TWO = {"NUM_STAGES": 2, "NUM_MICROBATCHES": 2}
SHARED = {"Experts.shared_experts": 1, "NUM_EXPERTS": 4, "NUM_LAYERS": 1}
CASES = {
    "interleaved": TWO | {"PIPELINE_SCHEDULE": "interleaved", "USE_REPEATED_LAYER": False},
    "zbv": TWO | {"PIPELINE_SCHEDULE": "zbv", "LORA_TARGETS": "['layers/[23]/.*query', '3.*down']"},
    "v_half": TWO | {"PIPELINE_SCHEDULE": "v_half", "CHECKPOINT_POLICY": "save_iteration_input"},
    "gpipe": TWO | {"PIPELINE_SCHEDULE": "gpipe", "ICI_MESH_SHAPE": {"stage": 2, "context": 2}},
    "spmd": TWO | {"PIPELINE_SCHEDULE": "spmd", "ICI_MESH_SHAPE": [2, 2, 1, 2]},
    "experts": SHARED | LATENT | {"ICI_MESH_SHAPE": {"expert": 2, "model": 2}},
    "zero_bubble": TWO
    | {"PIPELINE_SCHEDULE": "zero_bubble", "ICI_MESH_SHAPE": [2, 1, 2, 2], "NUM_LAYERS": 2}
    | {"FUSED_QKV": True, "USE_BIAS": True, "CHECKPOINT_POLICY": "[save_nothing, offload_dots]"},
}


def of_adapters(weights):
    return {name: weight for name, weight in trees.by_name(weights).items() if "lora_" in name}


@pytest.mark.parametrize("name", plain.slow_but_the_last(list(CASES)))
def test_only_the_adapters_train_and_their_gradients_are_those_through_merged_kernels(name):
    files = ["llama.gin", "moe.gin"] * (name == "experts")
    step = plain.train_step(plain.experiment(*files, **LORA | CASES[name]))
    executor, batch = step.executor, plain.random_batch(0)
    base, state = executor.model.without_adapters(), step.init()
    new = plain.as_list(executor, weights_of(state))
    plain.assert_close(new, plain.init(executor.model), 1e-6)  # As on any other layout.
    merged = lambda layers: [plain.merged(layer, executor.model.lora) for layer in layers]
    plain.assert_close(merged(new["layers"]), plain.init(base)["layers"])

    moved = plain.with_b_moved(executor, weights_of(state))
    state = {bank: own._replace(weights=moved[bank]) for bank, own in state.items()}
    weights, inputs = plain.as_list(executor, moved), executor.place(batch)
    gradients, sums = executor.gradients(moved, inputs)
    found = trees.by_name(plain.as_list(executor, gradients))
    state, summary = step.update(state, gradients, sums, inputs)

    def minimised(adapters):
        own = trees.replaced(weights, adapters)
        return plain.minimised(base, own | {"layers": merged(own["layers"])}, batch)

    expected, figures = jax.grad(minimised, has_aux=True)(of_adapters(weights))
    plain.assert_close({n: g / batch.counted.sum() for n, g in found.items()}, expected, 1e-4)
    plain.assert_close(summary["loss"], figures["loss"])
    after = trees.by_name(plain.as_list(executor, weights_of(state)))
    assert {n for n, w in trees.by_name(weights).items() if (w != after[n]).any()} == set(expected)


def adapted(model, layer):
    return ["/".join(path) for path in model.traced_at(layer).adapted]


def test_every_projection_but_the_routed_experts_has_one_unless_targets_say_otherwise():
    model = plain.experiment("llama.gin", "moe.gin", **SHARED | LORA).model
    attention = [f"attention/{name}" for name in ("key", "out", "query", "value")]
    shared = [f"feed_forward/shared/{name}" for name in ("down", "gate", "up")]
    assert sorted(adapted(model, 0)) == attention + shared
    some = plain.experiment(**LORA, LORA_TARGETS="'layers/[23]/attention/(key|out)'")
    assert [sorted(adapted(some.model, n)) for n in (1, 2)] == [[], attention[:2]]
    assert [kind.has_backward for kind in some.trainee.layers] == [False, False, True, True]
    assert some.trainee.trained_parameters == 2 * 2 * 4 * (16 + 16)


def test_in_bfloat16_the_base_is_held_once_and_the_adapters_stay_float32():
    step = plain.train_step(plain.experiment(**LORA, FPROP_DTYPE="bfloat16", TIE_EMBEDDINGS=False))
    _, layers, head = step.executor.programs.values()
    for programs in (layers, head):
        stored = tuple(bank.stored for bank in programs.unit.banks)
        assert programs.is_working(stored)
        for name, weight in trees.by_name(stored).items():
            assert (weight.dtype == "bfloat16") == name.endswith(("kernel", "table")), name


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"LORA_ALPHA": 8}, "LORA_ALPHA is set, but LORA_RANK is None"),
        ({"CHECKPOINT_BASE": True}, "CHECKPOINT_BASE is set, but LORA_RANK is None"),
        ({"LORA_RANK": 0}, "LORA_RANK is 0, but it must be"),
        (LORA | {"LORA_TARGETS": "[]"}, r"LORA_TARGETS is \[\]"),
        (LORA | {"LORA_TARGETS": "'q_proj'"}, "'q_proj', which matches no weight.*query/kernel"),
        (LORA | {"LORA_TARGETS": "'*'"}, "not a regular expression"),
        (LORA | {"LORA_TARGETS": "'embedding'"}, "no weight that can take an adapter"),
        (LORA | plain.LIGHT, "no block has a projection to adapt"),
        (LORA | {"FROZEN": "'lora_'"}, "nothing would be trained"),
        (LORA | {"PARAMETER_GROUPS": "[('norm', {})]"}, "the base that LORA_RANK freezes"),
        (
            LORA | TWO | {"PIPELINE_SCHEDULE": "spmd", "LORA_TARGETS": "'layers/0/'"},
            "different adapters by LORA_TARGETS",
        ),
    ],
)
def test_a_setting_that_cannot_be_meant_is_refused(macros, message):
    with pytest.raises(InputError, match=f"^command line: .*{message}"):
        plain.experiment(**macros)

"""Rows that are cut along their length, by `context` and by `model`, against plain `jax.grad`."""

import pytest

from paxlite import config
from paxlite.errors import InputError
from paxlite.planner.request import Request
from tests import plain
from tests.stages.test_contract import assert_plain
from tests.stages.test_programs import ONE_LAYER, Traces

DENSE = {"BLOCK": "@DecoderBlock()", "NUM_LAYERS": 2, "NUM_HEADS": 4, "DROPOUT_RATE": 0.2}
GROUPED = DENSE | {"NUM_KV_HEADS": 2, "Attention.rotary": "@Rotary()", "Attention.window": 3}
GROUPED |= {"LanguageModel.loss_slice_tokens": 3}
EXPERTS = DENSE | {"DecoderBlock.feed_forward": "@Experts()", "Experts.shared_experts": 1}
LATENT = DENSE | {"DecoderBlock.attention": "@LatentAttention()"}
LATENT |= {f"LatentAttention.{size}_dims": 4 for size in ("plain", "rotary", "value")}
LATENT |= {"LatentAttention.key_value_rank": 8}


def case(name, layers, schedule="1f1b", policy="save_dot_except_logits", slow=True, **mesh):
    macros = {"NUM_STAGES": mesh.get("stage", 1), "NUM_MICROBATCHES": 2, "ICI_MESH_SHAPE": mesh}
    macros |= {"PIPELINE_SCHEDULE": schedule, "CHECKPOINT_POLICY": policy}
    return pytest.param(layers, macros, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("model", "macros"),
    [
        case("repeated heads", GROUPED, slow=False, context=2, model=2),
        case("offload", GROUPED, "v_half", "offload_dots", stage=2, context=4),
        case("one program", DENSE, "spmd", stage=2, context=2, model=2),
        case("replicas", LATENT, "zero_bubble", replica=2, data=2, context=2),
        case("experts", EXPERTS, "zero_bubble", expert=2, context=2, model=2),
        case("a capacity", EXPERTS | {"EXPERT_CAPACITY": 1.0}, expert=2, context=4),
        case("the user's", {"BLOCK": "@Sower()"}, "zbv", "save_nothing", context=2, model=2),
    ],
)
def test_the_result_is_that_of_one_device(model, macros):
    assert_plain(model, macros)


def test_attention_trades_length_for_heads_and_gathers_no_activation():
    step = Traces(ICI_MESH_SHAPE={"context": 2}, GATHER_WEIGHTS_ONCE=True, **ONE_LAYER)
    half_of_x = 4 * 8 * 16 // 2
    for program in ("forward", "backward"):
        exchanged = [n for kind, n in step.collectives(program) if kind == "all-to-all"]
        assert sum(exchanged) == 4 * half_of_x
        assert "all-gather" not in dict(step.collectives(program))
    assert "all-gather" not in dict(step.collectives("forward_and_backward", "head"))


@pytest.mark.parametrize("axis", ["context", "model"])
def test_saved_inputs_and_what_travels_between_stages_shrink(axis):
    def figures(ways):
        macros = {"NUM_STAGES": 2, "CHECKPOINT_POLICY": "save_nothing", "MODEL_DIMS": 256}
        macros |= {"ICI_MESH_SHAPE": {"stage": 2, axis: ways}, "LAYER_SPLIT": [2, 2]}
        plan = Request(plain.experiment(**macros)).plan()
        return plan.memory[1].activations, plan.bytes_between_stages

    assert figures(2) == pytest.approx([size / 2 for size in figures(1)], rel=0.02)


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"MAX_SEQ_LEN": 9}, "MAX_SEQ_LEN is 9, which the mesh's context axis, 2, .* such as 10"),
        ({"NUM_HEADS": 1}, "NUM_HEADS is 1, which the mesh's context axis, 2, does not divide"),
        ({"ICI_MESH_SHAPE": {"context": 2, "model": 2}}, "leaves 1 on a device, .* one of 1"),
    ],
)
def test_what_the_axis_does_not_divide_is_refused(macros, message):
    loaded = config.load([], plain.bindings(**{"ICI_MESH_SHAPE": {"context": 2}} | macros))
    with pytest.raises(InputError, match=message):
        loaded.check()

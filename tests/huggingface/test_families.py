"""Each family's config, to a model of ours and back. Only the slow tests need `transformers`."""

import json
from pathlib import Path

import pytest

from paxlite import config
from paxlite.errors import InputError
from paxlite.huggingface import configs, to_gin
from paxlite.huggingface.families import FAMILIES
from paxlite.huggingface.from_model import architecture_of
from paxlite.layers.positions import LinearScaling, Rotary, YarnScaling

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {"num_hidden_layers": 7, "hidden_size": 24, "intermediate_size": 40, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3}
GEMMA = {"sliding_window": 3, "query_pre_attn_scalar": 11}
IRREGULAR = [FULL, FULL, SLIDING, FULL, SLIDING, SLIDING, SLIDING]
MIXTRAL = {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 5}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN3_MOE |= {"decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}
DEEPSEEK = {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1}
DEEPSEEK |= {"q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 5, "qk_rope_head_dim": 8}
DEEPSEEK |= {"v_head_dim": 7, "n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4}
DEEPSEEK |= {"topk_group": 2, "n_shared_experts": 2, "moe_intermediate_size": 12}
DEEPSEEK |= {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, "rms_norm_eps": 0.01}
OTHER_DEEPSEEK = DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 16}
OTHER_DEEPSEEK |= {"first_k_dense_replace": 0, "topk_group": 4, "norm_topk_prob": False}
OTHER_DEEPSEEK |= {"rope_scaling": None, "tie_word_embeddings": True}
# In the spelling of `transformers` 4, but for the last.
AWKWARD = {
    "llama, linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3}}),
    "mistral, yarn": ("mistral", {"sliding_window": 3, "rope_scaling": YARN | {"beta_fast": 2}}),
    "qwen2, late windows": ("qwen2", WINDOWS | {"max_window_layers": 5, "rope_theta": 50}),
    "qwen3, yarn": ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "qwen3, any windows": ("qwen3", WINDOWS | {"layer_types": IRREGULAR, "attention_bias": True}),
    "mixtral": ("mixtral", MIXTRAL | {"router_aux_loss_coef": 0.02}),
    "qwen3 moe": ("qwen3_moe", QWEN3_MOE | WINDOWS),
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "deepseek, no dense layer": ("deepseek_v3", OTHER_DEEPSEEK),
    "deepseek, no experts": ("deepseek_v3", DEEPSEEK | {"first_k_dense_replace": 7}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 3, "rope_local_base_freq": 30, "rope_scaling": LINEAR},
    ),
    "gemma3, two scalings": (
        "gemma3_text",
        GEMMA | {"rope_parameters": {FULL: YARN, SLIDING: LINEAR}, "tie_word_embeddings": False},
    ),
}


def awkward(name):
    model_type, settings = AWKWARD[name]
    return json.loads(json.dumps({"model_type": model_type} | SIZES | settings))


def read(model_type, **settings):
    return configs.read({"model_type": model_type} | settings)[1]


def model_of(tmp_path, a, *bindings):
    (tmp_path / "model.gin").write_text("\n".join(to_gin.lines(a)))
    return config.load([str(tmp_path / "model.gin")], bindings).experiment.model


@pytest.mark.parametrize("name", AWKWARD)
def test_a_config_comes_back_through_gin(name, tmp_path):
    family, theirs = configs.read(awkward(name))
    own = architecture_of(model_of(tmp_path, theirs))
    assert own.differences(theirs) == []
    family_again, again = configs.read(configs.written(own))
    assert (family_again, again.differences(theirs)) == (family, [])
    assert own.balance_loss == again.balance_loss == theirs.balance_loss


@pytest.mark.parametrize(
    ("model_type", "settings", "sliding"),
    [
        ("mistral", {}, range(7)),
        ("mistral", {"layer_types": IRREGULAR}, [2, 4, 5, 6]),
        ("qwen2", {"sliding_window": 3, "max_window_layers": 5}, []),
        ("qwen2", WINDOWS | {"max_window_layers": 5}, [5, 6]),
        ("qwen3", WINDOWS | {"max_window_layers": 5, "layer_types": IRREGULAR}, [2, 4, 5, 6]),
        ("gemma2", {}, [0, 2, 4, 6]),
        ("gemma3_text", {}, [0, 1, 2, 3, 4, 6]),
        ("gemma3_text", {"sliding_window_pattern": 1}, []),
    ],
)
def test_which_layers_have_a_window(model_type, settings, sliding):
    blocks = read(model_type, **SIZES, **settings).blocks
    assert [layer for layer, block in enumerate(blocks) if block.window] == list(sliding)


def test_which_layers_have_experts():
    for name, sparse in (("qwen3 moe", [1, 5]), ("deepseek", [1, 2, 3, 4, 5, 6])):
        blocks = configs.read(awkward(name))[1].blocks
        assert [layer for layer, block in enumerate(blocks) if block.mixture] == sparse
        assert [block.hidden for block in blocks] == [12 if i in sparse else 40 for i in range(7)]


def test_what_qwen3_coders_config_spells_out_changes_nothing():
    spelt = {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}
    assert read("qwen3_moe", **spelt, max_window_layers=62) == read("qwen3_moe")


def test_a_pattern_is_written_as_briefly_as_it_can_be():
    local, full = "@local/DecoderBlock()", "@DecoderBlock()"
    assert f"BLOCK = [{local}, {full}]" in to_gin.lines(read("gemma2", num_hidden_layers=7))
    late = to_gin.lines(read("qwen2", **WINDOWS, max_window_layers=2))
    assert late[-2:] == [f"FIRST_BLOCKS = [{full}, {full}]", f"BLOCK = [{local}]"]


def test_a_plain_rotary_binding_stretches_only_gemma_3s_full_layers(tmp_path):
    stretch = ["Rotary.scaling = @LinearScaling()", "LinearScaling.factor = 2"]
    given = {"model_type": "gemma3_text"} | SIZES
    own = architecture_of(model_of(tmp_path, configs.read(given)[1], *stretch))
    assert own.rotaries[4:6] == (Rotary(1e4), Rotary(1e6, LinearScaling(2)))
    assert configs.read(configs.with_rotary_of(given, own))[1].rotaries == own.rotaries


@pytest.mark.parametrize(
    "scaling", [{"factor": 4}, {"factor": None, "original_max_position_embeddings": 16}]
)
def test_a_longer_context_does_not_change_a_scaling_that_was_left_to_it(scaling):
    given = {"model_type": "qwen3", "rope_scaling": {"type": "yarn"} | scaling} | SIZES
    before, after = (configs.read(c)[1] for c in (given, configs.with_context(given, 512)))
    assert (after.context, after.rotaries) == (512, before.rotaries)
    assert before.rotaries[0].scaling == YarnScaling(4, 64 if scaling["factor"] else 16)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "its rope_scaling is"),
        ("qwen3", {"rope_parameters": YARN | {"new": 1}}, "its rope_parameters.new is 1"),
        ("qwen3", {"rope_parameters": LINEAR | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("qwen3", {"rope_scaling": YARN, "rope_theta": 1}, "its rope_scaling is"),
        ("qwen3", {"layer_types": IRREGULAR}, "with no window in use"),
        ("qwen3", {"num_hidden_layers": 10**9}, "its num_hidden_layers is"),
        ("llama", {"layer_types": IRREGULAR}, "its layer_types is"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 7}, "chunked_attention"),
        ("gemma2", {"layer_types": [FULL]}, "a list of 1, for 7 layers"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "its query_pre_attn_scalar is 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "its attn_logit_softcapping is 50"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "its rope_parameters is"),
        ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}, "without truncate"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8}}, "in place of rope_type"),
        ("mixtral", {"num_experts_per_tok": 9}, "is 9, more than its num_local_experts, 8"),
        ("mixtral", {"layer_types": IRREGULAR}, "its layer_types is"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "a weight_block_size"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "its shared_expert_intermediate"),
        ("qwen3_moe", {"mlp_only_layers": 3}, "its mlp_only_layers is 3"),
        ("deepseek_v3", DEEPSEEK | {"n_group": 5}, "its n_group is 5, for 12 experts"),
        ("deepseek_v3", DEEPSEEK | {"n_group": 6, "topk_group": 1}, "its topk_group is 1"),
        ("deepseek_v3", DEEPSEEK | {"num_key_value_heads": 2}, "latent attention has 4"),
        ("deepseek_v3", DEEPSEEK | {"scoring_func": "softmax"}, "its scoring_func is"),
    ],
)
def test_what_is_not_implemented_is_named(model_type, settings, message):
    with pytest.raises(InputError, match=message):
        read(model_type, **SIZES | settings)


def test_a_multimodal_config_is_checked_inside_and_out():
    text = {"final_logit_softcapping": 30.0, "new_idea": 1}
    with pytest.raises(InputError) as caught:
        read("gemma3", text_config=text, vision_config={"patch_size": 14}, audio_config={"a": 1})
    assert all(name in str(caught.value) for name in [*text, "audio_config"])
    assert str(caught.value).count("its ") == 3


@pytest.mark.parametrize(
    ("name", "binding", "reason"),
    [
        ("gemma3", "Attention.soft_cap = 5", "Gemma3ForCausalLM: its soft_cap is 5"),
        ("gemma2", "Attention.query_scale = 0.6", "Gemma2ForCausalLM: its query_scale is 0.6"),
        ("gemma2", "LanguageModel.embedding_scale = 2", "its embedding_scale is 2"),
        ("gemma2", "local/FeedForward.hidden_dims = 8", "its hidden in layer 1 is 40, not 8"),
        ("gemma2", "Attention.window = 9", "its window in layer 1 is 9, not 3"),
        ("qwen3, yarn", "LOGITS_SOFT_CAP = 30", "Qwen3ForCausalLM: its logits_soft_cap is 30"),
        ("gemma3", "Attention.qk_norm = True", "Set Attention.qk_norm = %NORM"),
        ("mixtral", "FeedForward.gated = False", "MixtralForCausalLM: its gated is False"),
        ("mixtral", "ROUTER_BIAS_RATE = 0.1", "its mixture.router_bias is True, not False"),
        ("deepseek", "Experts.scoring = 'softmax'", "its mixture.scoring in layer 1 is softmax"),
        ("deepseek", "LatentAttention.epsilon = 0.1", "its latents.epsilon is 0.1, not 1e-06"),
    ],
)
def test_an_export_that_would_compute_something_else_is_refused(name, binding, reason, tmp_path):
    model = model_of(tmp_path, configs.read(awkward(name))[1], binding)
    with pytest.raises(InputError, match=reason):
        configs.written(architecture_of(model))


def test_heads_that_do_not_divide_the_width_rule_out_only_the_families_that_need_it():
    assert configs.written(read("llama", **SIZES | {"hidden_size": 22}))["model_type"] == "mistral"
    with pytest.raises(InputError, match="NUM_HEADS, 4, does not divide MODEL_DIMS, 22"):
        configs.written(read("gemma2", **SIZES | {"hidden_size": 22}))


@pytest.mark.parametrize(
    ("file", "published"),
    [
        (
            "qwen3_8b.gin",
            {"model_type": "qwen3", "num_hidden_layers": 36, "intermediate_size": 12288}
            | {"num_key_value_heads": 8, "rope_theta": 1e6},
        ),
        (
            "gemma3_27b.gin",
            {
                "model_type": "gemma3",
                "text_config": {"num_hidden_layers": 62, "hidden_size": 5376, "head_dim": 128}
                | {"intermediate_size": 21504, "num_attention_heads": 32, "sliding_window": 1024}
                | {"num_key_value_heads": 16, "query_pre_attn_scalar": 168}
                | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            },
        ),
    ],
)
def test_a_shipped_file_can_take_the_published_weights(file, published):
    own = architecture_of(config.load([file]).experiment.model)
    assert own.differences(configs.read(published)[1]) == []


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma3"])
def test_the_defaults_are_those_of_transformers(model_type):
    transformers = pytest.importorskip("transformers")
    in_full = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(False))
    assert configs.read(in_full) == configs.read({"model_type": model_type})


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_both_spellings_mean_the_same(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    own = configs.read(awkward(name))[1]
    for older in (awkward(name), configs.written(own)):
        Path(tmp_path, "config.json").write_text(json.dumps(older))
        newer = json.loads(transformers.AutoConfig.from_pretrained(tmp_path).to_json_string())
        assert "rope_parameters" in newer
        assert configs.read(newer)[1] == own

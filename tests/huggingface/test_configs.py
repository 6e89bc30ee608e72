"""A `config.json` is read whole: what changes nothing is passed over, and the rest is named."""

import pytest

from paxlite.errors import InputError
from paxlite.huggingface import configs

# What `transformers` 4 writes for any model, with `use_diff=False`.
OLD_DEFAULTS = {
    **dict.fromkeys(["return_dict", "use_cache"], True),
    **dict.fromkeys(["output_hidden_states", "output_attentions", "output_scores"], False),
    **dict.fromkeys(["torchscript", "use_bfloat16", "tf_legacy_loss", "is_decoder"], False),
    **dict.fromkeys(["is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"], False),
    **dict.fromkeys(["do_sample", "early_stopping", "return_dict_in_generate"], False),
    **dict.fromkeys(["remove_invalid_values", "_attn_implementation_autoset"], False),
    **dict.fromkeys(["min_length", "chunk_size_feed_forward", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "diversity_penalty"], 0),
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], 1.0),
    **dict.fromkeys(["cross_attention_hidden_size", "bad_words_ids", "finetuning_task", "prefix"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "suppress_tokens", "tokenizer_class"]),
    **dict.fromkeys(["begin_suppress_tokens", "task_specific_params", "problem_type"]),
    **{"max_length": 20, "top_k": 50, "length_penalty": 1.0, "pruned_heads": {}},
    **{"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}},
    **{"_name_or_path": "", "transformers_version": "4.40.0", "torch_dtype": None},
}


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral", "qwen2"])
def test_defaults_that_are_written_out_change_nothing(model_type):
    config = {"model_type": model_type}
    assert configs.read(config | OLD_DEFAULTS) == configs.read(config)


def test_all_obstacles_come_in_one_message():
    obstacles = {"hidden_act": "mish", "rope_scaling": {"type": "yarn"}, "new_idea": 1}
    obstacles |= {"add_cross_attention": True, "hidden_size": "big", "pruned_heads": {"0": [1]}}
    with pytest.raises(InputError) as caught:
        configs.read({"model_type": "llama"} | OLD_DEFAULTS | obstacles)
    assert {word for word in str(caught.value).split() if "_" in word} >= obstacles.keys()
    assert str(caught.value).count("its ") == len(obstacles)


def test_a_null_that_turns_something_off_is_an_obstacle():
    with pytest.raises(InputError, match="its scale_attn_weights is None"):
        configs.read({"model_type": "gpt2", "scale_attn_weights": None})

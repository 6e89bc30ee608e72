"""Gemma 2: norms on both sides of each sublayer, soft caps, and a window in every other layer."""

from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.families import llama
from paxlite.huggingface.fields import Config, Windows, checked, is_number
from paxlite.huggingface.rope import Rope


class Scales:
    """The rule for the scales of the embedding and of the queries."""

    names = ("query_pre_attn_scalar",)

    def read(self, config: Config, a: Architecture) -> Architecture:
        scalar = checked(config, "query_pre_attn_scalar", is_number)
        return a.changed(embedding_scale=a.width**0.5, query_scale=scalar**-0.5)

    def written(self, a: Architecture) -> Config:
        """`transformers` takes only a whole number."""
        return {"query_pre_attn_scalar": max(1, round(a.blocks[0].query_scale ** -2))}


SHARED_FIELDS = llama.SHARED_FIELDS | {
    "hidden_activation": "activation",
    "attention_bias": "qkv_bias out_bias",
    "final_logit_softcapping": "logits_soft_cap",
}

FAMILY = llama.FAMILY._replace(
    model_type="gemma2",
    class_name="Gemma2ForCausalLM",
    fields=SHARED_FIELDS | {"attn_logit_softcapping": "soft_cap"},
    fixed={"norm": "OffsetRMSNorm", "post_norm": True},
    rules=(Scales(), Windows(slides=lambda config, layer: layer % 2 == 0), Rope()),
    defaults={
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 10_000.0,
    },
    required={"use_bidirectional_attention": False, "partial_rotary_factor": 1},
    idle=("hidden_act", "sliding_window_size"),  # Published configs have them. Nothing reads them.
    layer_modules={
        **llama.FAMILY.layer_modules,
        "attention_post_norm": "layers.{}.post_attention_layernorm",
        "feed_forward_norm": "layers.{}.pre_feedforward_layernorm",
        "feed_forward_post_norm": "layers.{}.post_feedforward_layernorm",
    },
)

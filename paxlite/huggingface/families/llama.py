"""Llama, from which the later families differ in a few things each."""

from paxlite.huggingface.family import Family
from paxlite.huggingface.rope import Rope

# The fields that those families have too.
SHARED_FIELDS = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "intermediate_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_width",
    "vocab_size": "vocab",
    "max_position_embeddings": "context",
    "tie_word_embeddings": "tied",
    "rms_norm_eps": "epsilon",
}

FAMILY = Family(
    model_type="llama",
    class_name="LlamaForCausalLM",
    fields=SHARED_FIELDS
    | {
        "hidden_act": "activation",
        "attention_bias": "qkv_bias out_bias",
        "mlp_bias": "feed_forward_bias",
    },
    fixed={},
    rules=(Rope(),),
    defaults={
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_theta": 10_000.0,
    },
    required={"rope_interleaved": False, "partial_rotary_factor": 1},
    idle=("pretraining_tp", "is_llama_config", "max_sequence_length"),
    prefix="model.",
    outer_modules={"embedding": "embed_tokens", "head.norm": "norm"},
    layer_modules={
        "attention_norm": "layers.{}.input_layernorm",
        "attention.query": "layers.{}.self_attn.q_proj",
        "attention.key": "layers.{}.self_attn.k_proj",
        "attention.value": "layers.{}.self_attn.v_proj",
        "attention.query_norm": "layers.{}.self_attn.q_norm",
        "attention.key_norm": "layers.{}.self_attn.k_norm",
        "attention.out": "layers.{}.self_attn.o_proj",
        "feed_forward_norm": "layers.{}.post_attention_layernorm",
        "feed_forward.gate": "layers.{}.mlp.gate_proj",
        "feed_forward.up": "layers.{}.mlp.up_proj",
        "feed_forward.down": "layers.{}.mlp.down_proj",
    },
)

"""GPT-2: learned positions, LayerNorm and biases, with q, k and v in one tensor."""

from paxlite.huggingface.architecture import BIASES
from paxlite.huggingface.family import Family

FAMILY = Family(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    fields={
        "n_layer": "layers",
        "n_embd": "width",
        "n_inner": "hidden",
        "n_head": "heads",
        "vocab_size": "vocab",
        "n_positions": "context",
        "tie_word_embeddings": "tied",
        "layer_norm_epsilon": "epsilon",
        "activation_function": "activation",
    },
    fixed={"norm": "LayerNorm", "gated": False} | dict.fromkeys(BIASES, True),
    rules=(),
    defaults={
        "n_layer": 12,
        "n_embd": 768,
        "n_inner": None,
        "n_head": 12,
        "vocab_size": 50257,
        "n_positions": 1024,
        "tie_word_embeddings": True,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
    },
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "n_special": 0},
    idle=("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens"),
    prefix="transformer.",
    outer_modules={"embedding": "wte", "embedding.positions": "wpe", "head.norm": "ln_f"},
    layer_modules={
        "attention_norm": "h.{}.ln_1",
        "attention.query attention.key attention.value": "h.{}.attn.c_attn",
        "attention.out": "h.{}.attn.c_proj",
        "feed_forward_norm": "h.{}.ln_2",
        "feed_forward.up": "h.{}.mlp.c_fc",
        "feed_forward.down": "h.{}.mlp.c_proj",
    },
    stores_outputs_first=False,
)

"""Qwen3: Qwen2 with norms on the queries and keys in place of its biases."""

from paxlite.huggingface.families import qwen2

FAMILY = qwen2.FAMILY._replace(
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    fields={**qwen2.FAMILY.fields, "attention_bias": "qkv_bias out_bias"},
    fixed={"qk_norm": True},
    defaults=qwen2.FAMILY.defaults | {"head_dim": 128},
)

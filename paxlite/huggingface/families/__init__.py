"""The families of published models, one in each file."""

from paxlite.huggingface.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gpt2,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)

_DENSE = (gpt2, llama, mistral, qwen2, qwen3, gemma2, gemma3)
_WITH_EXPERTS = (mixtral, qwen3_moe, deepseek_v3)
# By `model_type`. A model is exported as the first that can express it.
FAMILIES = {file.FAMILY.model_type: file.FAMILY for file in (*_DENSE, *_WITH_EXPERTS)}
MULTIMODAL = {each.model_type: each for each in [gemma3.MULTIMODAL]}

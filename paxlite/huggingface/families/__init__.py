"""The families of published models, one in each file."""

from paxlite.huggingface.families import gemma2, gemma3, gpt2, llama, mistral, qwen2, qwen3

# By `model_type`. A model is exported as the first that can express it.
FAMILIES = {
    file.FAMILY.model_type: file.FAMILY
    for file in (gpt2, llama, mistral, qwen2, qwen3, gemma2, gemma3)
}
MULTIMODAL = {each.model_type: each for each in [gemma3.MULTIMODAL]}

"""Mistral: a Llama without biases, whose layers may have a window."""

from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.families import llama
from paxlite.huggingface.fields import Config, Windows
from paxlite.huggingface.rope import Rope


class _OneWindow(Windows):
    def written(self, a: Architecture) -> Config:
        """With `layer_types`, `transformers` 5 would load it as a model of another class."""
        return {"sliding_window": a.blocks[0].window}


FAMILY = llama.FAMILY._replace(
    model_type="mistral",
    class_name="MistralForCausalLM",
    fields=llama.SHARED_FIELDS | {"hidden_act": "activation"},
    rules=(_OneWindow(slides=lambda config, layer: True), Rope()),
    defaults=llama.FAMILY.defaults
    | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    required=llama.FAMILY.required | {"attention_bias": False, "mlp_bias": False},
    heads_divide_width=False,
)

"""Qwen2 and 2.5: a Llama with biases on q, k and v, whose later layers may have a window."""

from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.families import llama
from paxlite.huggingface.fields import Config, Windows, checked, is_flag, or_null
from paxlite.huggingface.rope import Rope


class _SwitchedWindows(Windows):
    def window(self, config: Config) -> int | None:
        is_on = checked(config, "use_sliding_window", or_null(is_flag))
        return super().window(config) if is_on else None

    def written(self, a: Architecture) -> Config:
        sliding = [layer for layer, block in enumerate(a.blocks) if block.window]
        if not sliding:
            return {"use_sliding_window": False}
        return {"use_sliding_window": True, "max_window_layers": sliding[0]} | super().written(a)


def _slides(config: Config, layer: int) -> bool:
    if not config["use_sliding_window"]:
        return False
    return layer >= checked(config, "max_window_layers", lambda value: type(value) is int)


FAMILY = llama.FAMILY._replace(
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    fields=llama.SHARED_FIELDS | {"hidden_act": "activation"},
    fixed={"qkv_bias": True},
    rules=(_SwitchedWindows(_slides, ("use_sliding_window", "max_window_layers")), Rope()),
    defaults=llama.FAMILY.defaults
    | {
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    required=llama.FAMILY.required | {"use_mrope": False},
    heads_divide_width=False,
)

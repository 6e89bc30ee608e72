"""The families of published models. Each table is read in both directions."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from paxlite.huggingface.architecture import Architecture


class Tensor(NamedTuple):
    """A published tensor. It holds our weights `ours`, side by side along their last axis."""

    name: str
    ours: tuple[tuple[str, ...], ...]
    shape: tuple[int, ...]  # Of each of ours.
    is_transposed: bool = False

    @property
    def published_shape(self) -> tuple[int, ...]:
        joined = (*self.shape[:-1], self.shape[-1] * len(self.ours))
        return joined[::-1] if self.is_transposed else joined


class Family(NamedTuple):
    class_name: str
    # From a field of the config to the attributes of `Architecture` that it gives, and its default.
    fields: Mapping[str, tuple[str, Any]]
    fixed: Mapping[str, Any]  # The attributes that it has no field for.
    required: Mapping[str, Any]  # The fields of which only this value is implemented.
    prefix: str
    modules: Mapping[str, str]  # From ours to theirs. Those in a layer have {} for its index.
    stores_outputs_first: bool = True
    idle: tuple[str, ...] = ()  # The fields that change nothing, given those that are required.

    def tensors(self, a: Architecture) -> Iterator[Tensor]:
        D, F, Q, K = a.width, a.hidden, a.heads * a.head_width, a.kv_heads * a.head_width
        matrices = {  # The shape of each, and whether it has a bias.
            "query": ((D, Q), a.qkv_bias),
            "key": ((D, K), a.qkv_bias),
            "value": ((D, K), a.qkv_bias),
            "out": ((Q, D), a.out_bias),
            "gate": ((D, F), a.feed_forward_bias),
            "up": ((D, F), a.feed_forward_bias),
            "down": ((F, D), a.feed_forward_bias),
        }
        tables = {"embedding": a.vocab, "embedding.positions": a.context}
        for ours, theirs in self.modules.items():
            for layer in range(a.layers if "{}" in theirs else 1):
                name, owner = self.prefix + theirs.format(layer), ("layers", str(layer))
                parts = [(*owner * ("{}" in theirs), *each.split(".")) for each in ours.split()]
                leaf = lambda last, parts=parts: tuple(("weights", *p, last) for p in parts)
                if ours in tables:
                    yield Tensor(f"{name}.weight", leaf("table"), (tables[ours], D))
                    continue
                shape, has_bias = matrices.get(parts[0][-1], ((D,), a.norm_bias))
                is_matrix = len(shape) == 2
                weight = leaf("kernel" if is_matrix else "scale")
                yield Tensor(
                    f"{name}.weight", weight, shape, is_matrix and self.stores_outputs_first
                )
                yield from [Tensor(f"{name}.bias", leaf("bias"), shape[-1:])] * has_bias
        if not a.tied:
            yield Tensor(HEAD_TABLE, (("weights", "head", "table"),), (a.vocab, D))


HEAD_TABLE = "lm_head.weight"

_GPT2 = Family(
    "GPT2LMHeadModel",
    fields={
        "n_layer": ("layers", 12),
        "n_embd": ("width", 768),
        "n_inner": ("hidden", None),
        "n_head": ("heads", 12),
        "vocab_size": ("vocab", 50257),
        "n_positions": ("context", 1024),
        "tie_word_embeddings": ("tied", True),
        "layer_norm_epsilon": ("epsilon", 1e-5),
        "activation_function": ("activation", "gelu_new"),
    },
    fixed={"rms_norm": False, "gated": False}
    | {"qkv_bias": True, "out_bias": True, "feed_forward_bias": True, "norm_bias": True},
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "n_special": 0,
    },
    prefix="transformer.",
    modules={
        "embedding": "wte",
        "embedding.positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        "attention.query attention.key attention.value": "h.{}.attn.c_attn",
        "attention.out": "h.{}.attn.c_proj",
        "feed_forward_norm": "h.{}.ln_2",
        "feed_forward.up": "h.{}.mlp.c_fc",
        "feed_forward.down": "h.{}.mlp.c_proj",
        "head.norm": "ln_f",
    },
    stores_outputs_first=False,
    idle=("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens"),
)

_ROTARY_FIELDS: dict[str, tuple[str, Any]] = {
    "num_hidden_layers": ("layers", 32),
    "hidden_size": ("width", 4096),
    "intermediate_size": ("hidden", 11008),
    "num_attention_heads": ("heads", 32),
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_width", None),
    "vocab_size": ("vocab", 32000),
    "max_position_embeddings": ("context", 2048),
    "tie_word_embeddings": ("tied", False),
    "rms_norm_eps": ("epsilon", 1e-6),
    "hidden_act": ("activation", "silu"),
    "rope_parameters": ("rotary", {}),
}
_LLAMA = Family(
    "LlamaForCausalLM",
    fields=_ROTARY_FIELDS
    | {"attention_bias": ("qkv_bias out_bias", False), "mlp_bias": ("feed_forward_bias", False)},
    fixed={},
    required={"rope_interleaved": False, "partial_rotary_factor": 1},
    prefix="model.",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "layers.{}.input_layernorm",
        "attention.query": "layers.{}.self_attn.q_proj",
        "attention.key": "layers.{}.self_attn.k_proj",
        "attention.value": "layers.{}.self_attn.v_proj",
        "attention.out": "layers.{}.self_attn.o_proj",
        "feed_forward_norm": "layers.{}.post_attention_layernorm",
        "feed_forward.gate": "layers.{}.mlp.gate_proj",
        "feed_forward.up": "layers.{}.mlp.up_proj",
        "feed_forward.down": "layers.{}.mlp.down_proj",
        "head.norm": "norm",
    },
    idle=("pretraining_tp", "is_llama_config", "max_sequence_length"),
)
_MISTRAL = _LLAMA._replace(
    class_name="MistralForCausalLM",
    fields=_ROTARY_FIELDS
    | {"sliding_window": ("window", 4096), "max_position_embeddings": ("context", 131072)},
    required={**_LLAMA.required, "attention_bias": False, "mlp_bias": False},
)
_QWEN2 = _LLAMA._replace(
    class_name="Qwen2ForCausalLM",
    fields=_ROTARY_FIELDS | {"max_position_embeddings": ("context", 32768)},
    fixed={"qkv_bias": True},
    required={**_LLAMA.required, "use_sliding_window": False, "use_mrope": False},
    idle=(*_LLAMA.idle, "sliding_window", "max_window_layers"),
)

# By `model_type`. A model is exported as the first that can express it.
FAMILIES = {"gpt2": _GPT2, "llama": _LLAMA, "mistral": _MISTRAL, "qwen2": _QWEN2}

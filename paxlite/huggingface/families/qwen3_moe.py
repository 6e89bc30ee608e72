"""Qwen3-MoE: Qwen3 with experts in some layers or all, and a window in all or none."""

from paxlite.huggingface import mixtures
from paxlite.huggingface.architecture import Architecture, Mixture
from paxlite.huggingface.families import qwen3
from paxlite.huggingface.fields import Config, checked, is_count, is_flag, is_natural, or_null
from paxlite.huggingface.rope import Rope


class _Experts:
    names = (
        *("num_experts", "num_local_experts", "num_experts_per_tok", "norm_topk_prob"),
        *("moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers"),
    )

    def read(self, config: Config, a: Architecture) -> Architecture:
        counts = mixtures.counts(config, "num_experts", alias="num_local_experts")
        mixture = Mixture(*counts, renormalise=checked(config, "norm_topk_prob", is_flag))
        step = checked(config, "decoder_sparse_step", is_count)
        dense = checked(config, "mlp_only_layers", or_null(_is_list_of_layers)) or []
        return mixtures.placed(a, config, mixture, lambda i: i not in dense and (i + 1) % step == 0)

    def written(self, a: Architecture) -> Config:
        own = mixtures.nearest(a)
        return mixtures.widths(a) | {
            "num_experts": own.num_experts,
            "num_experts_per_tok": own.experts_per_token,
            "norm_topk_prob": own.renormalise,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [i for i, block in enumerate(a.blocks) if not block.mixture],
        }


def _is_list_of_layers(value: object) -> bool:
    return isinstance(value, list) and all(map(is_natural, value))


class _Window:
    names = ("use_sliding_window", "sliding_window")

    def read(self, config: Config, a: Architecture) -> Architecture:
        if not checked(config, "use_sliding_window", or_null(is_flag)):
            return a.changed(window=None)
        return a.changed(window=checked(config, "sliding_window", or_null(is_count)))

    def written(self, a: Architecture) -> Config:
        return {"use_sliding_window": bool(a.get("window")), "sliding_window": a.get("window")}


FAMILY = qwen3.FAMILY._replace(
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    fields={**qwen3.FAMILY.fields, "router_aux_loss_coef": "balance_loss"},
    rules=(_Experts(), _Window(), Rope()),
    defaults=qwen3.FAMILY.defaults
    | {
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "router_aux_loss_coef": 0.001,
    },
    # Qwen3-Coder's config spells out what this class always does.
    required=qwen3.FAMILY.required
    | {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
    idle=(*qwen3.FAMILY.idle, "max_window_layers"),  # Published configs have it. Nothing reads it.
    expert_weights={
        "router.kernel": "layers.{}.mlp.gate.weight",
        "gate.kernel": "layers.{}.mlp.experts.*.gate_proj.weight",
        "up.kernel": "layers.{}.mlp.experts.*.up_proj.weight",
        "down.kernel": "layers.{}.mlp.experts.*.down_proj.weight",
    },
)

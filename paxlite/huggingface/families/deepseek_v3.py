"""DeepSeek V3: latent attention, dense first layers, and experts chosen by group and by bias."""

from paxlite.huggingface import mixtures
from paxlite.huggingface.architecture import Architecture, Latents, Mixture
from paxlite.huggingface.families import llama, qwen3_moe
from paxlite.huggingface.fields import (
    Config,
    Obstacle,
    checked,
    is_count,
    is_flag,
    is_natural,
    is_number,
    or_null,
)
from paxlite.huggingface.rope import Rope

PREDICTION_LAYERS, NEWER_PREDICTION_LAYERS = "num_nextn_predict_layers", "num_mtp_layers"


class _LatentAttention:
    names = (
        *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        *("rope_interleave", "head_dim", "qk_head_dim"),
    )

    def read(self, config: Config, a: Architecture) -> Architecture:
        latents = Latents(
            query_rank=checked(config, "q_lora_rank", or_null(is_count)),
            key_value_rank=checked(config, "kv_lora_rank", is_count),
            plain_dims=checked(config, "qk_nope_head_dim", is_count),
            rotary_dims=checked(config, "qk_rope_head_dim", is_count),
            value_dims=checked(config, "v_head_dim", is_count),
            interleaved=bool(checked(config, "rope_interleave", or_null(is_flag))),
        )
        width = latents.plain_dims + latents.rotary_dims
        implied = {"head_dim": latents.rotary_dims, "qk_head_dim": width}
        for name, value in (implied | {"num_key_value_heads": a.get("heads")}).items():
            if config.get(name) not in (None, value):
                raise Obstacle(name, config[name], f"where latent attention has {value}")
        return a.changed(latents=latents, head_width=width, query_scale=width**-0.5)

    def written(self, a: Architecture) -> Config:
        own = a.blocks[0].latents
        if not own:
            return {}
        return {
            "q_lora_rank": own.query_rank,
            "kv_lora_rank": own.key_value_rank,
            "qk_nope_head_dim": own.plain_dims,
            "qk_rope_head_dim": own.rotary_dims,
            "v_head_dim": own.value_dims,
            "rope_interleave": own.interleaved,
        }


class _Experts:
    names = (
        *("n_routed_experts", "num_local_experts", "num_experts_per_tok", "n_shared_experts"),
        *("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
        *("moe_intermediate_size", "first_k_dense_replace"),
    )

    def read(self, config: Config, a: Architecture) -> Architecture:
        experts, chosen = mixtures.counts(config, "n_routed_experts", alias="num_local_experts")
        groups = checked(config, "n_group", is_count)
        open_groups = checked(config, "topk_group", is_count)
        if experts % groups or experts < 2 * groups:  # A group is scored by its two best.
            raise Obstacle("n_group", groups, f"for {experts} experts in equal groups of 2 or more")
        if open_groups > groups or open_groups * experts // groups < chosen:
            why = f"for {chosen} choices among {groups} groups of {experts // groups}"
            raise Obstacle("topk_group", open_groups, why)
        mixture = Mixture(
            experts,
            chosen,
            scoring="sigmoid",
            renormalise=bool(checked(config, "norm_topk_prob", or_null(is_flag))),
            routed_scale=float(checked(config, "routed_scaling_factor", is_number)),
            num_groups=groups,
            groups_per_token=open_groups,
            shared_experts=checked(config, "n_shared_experts", is_count),
            router_bias=True,
        )
        dense = checked(config, "first_k_dense_replace", is_natural)
        return mixtures.placed(a, config, mixture.plainest(), lambda layer: layer >= dense)

    def written(self, a: Architecture) -> Config:
        own = mixtures.nearest(a)
        dense = next((i for i, block in enumerate(a.blocks) if block.mixture), a.layers)
        return mixtures.widths(a) | {
            "n_routed_experts": own.num_experts,
            "num_experts_per_tok": own.experts_per_token,
            "n_shared_experts": max(1, own.shared_experts),
            "n_group": own.num_groups,
            "topk_group": own.groups_per_token or own.num_groups,
            "norm_topk_prob": own.renormalise,
            "routed_scaling_factor": float(own.routed_scale),
            "first_k_dense_replace": dense,
        }


class _PredictionLayers:
    names = (PREDICTION_LAYERS, NEWER_PREDICTION_LAYERS)

    def read(self, config: Config, a: Architecture) -> Architecture:
        name = NEWER_PREDICTION_LAYERS if NEWER_PREDICTION_LAYERS in config else PREDICTION_LAYERS
        return a.changed(prediction_layers=checked(config, name, is_natural))

    def written(self, a: Architecture) -> Config:
        return {PREDICTION_LAYERS: 0}


FAMILY = llama.FAMILY._replace(
    model_type="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    fields={name: ours for name, ours in llama.SHARED_FIELDS.items() if name != "head_dim"}
    | {"hidden_act": "activation", "aux_loss_alpha": "balance_loss"},
    rules=(_LatentAttention(), _Experts(), _PredictionLayers(), Rope()),
    defaults=llama.FAMILY.defaults
    | {
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "aux_loss_alpha": 0.0,
        PREDICTION_LAYERS: 1,
    },
    required={
        "attention_bias": False,
        "partial_rotary_factor": 1,
        # Only the model's own code reads these.
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    # `auto_map` names that code, which `transformers` has no need of.
    idle=("pretraining_tp", "ep_size", "seq_aux", "auto_map"),
    layer_modules={
        **llama.FAMILY.layer_modules,
        "attention.query_down": "layers.{}.self_attn.q_a_proj",
        "attention.query_norm": "layers.{}.self_attn.q_a_layernorm",
        "attention.query_up": "layers.{}.self_attn.q_b_proj",
        "attention.key_value_down": "layers.{}.self_attn.kv_a_proj_with_mqa",
        "attention.key_value_norm": "layers.{}.self_attn.kv_a_layernorm",
        "attention.key_value_up": "layers.{}.self_attn.kv_b_proj",
    },
    expert_weights={
        **qwen3_moe.FAMILY.expert_weights,
        "router.bias": "layers.{}.mlp.gate.e_score_correction_bias",
        "shared.gate.kernel": "layers.{}.mlp.shared_experts.gate_proj.weight",
        "shared.up.kernel": "layers.{}.mlp.shared_experts.up_proj.weight",
        "shared.down.kernel": "layers.{}.mlp.shared_experts.down_proj.weight",
    },
    float32_weights=("router.kernel", "router.bias"),
    heads_divide_width=False,
)

"""Mixtral: Mistral with experts in every layer."""

from paxlite.huggingface import mixtures
from paxlite.huggingface.architecture import Architecture, Mixture
from paxlite.huggingface.families import mistral
from paxlite.huggingface.fields import Config
from paxlite.huggingface.rope import Rope


class _Experts:
    names = ("num_local_experts", "num_experts", "num_experts_per_tok")

    def read(self, config: Config, a: Architecture) -> Architecture:
        counts = mixtures.counts(config, "num_local_experts", alias="num_experts")
        return a.changed(mixture=Mixture(*counts))

    def written(self, a: Architecture) -> Config:
        own = mixtures.nearest(a)
        return {"num_local_experts": own.num_experts, "num_experts_per_tok": own.experts_per_token}


FAMILY = mistral.FAMILY._replace(
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    fields={
        **mistral.FAMILY.fields,
        "sliding_window": "window",
        "router_aux_loss_coef": "balance_loss",
    },
    rules=(_Experts(), Rope()),
    defaults=mistral.FAMILY.defaults
    | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    },
    idle=(*mistral.FAMILY.idle, "router_jitter_noise"),  # Like dropout, it acts only in training.
    expert_weights={
        "router.kernel": "layers.{}.block_sparse_moe.gate.weight",
        "gate.kernel": "layers.{}.block_sparse_moe.experts.*.w1.weight",
        "up.kernel": "layers.{}.block_sparse_moe.experts.*.w3.weight",
        "down.kernel": "layers.{}.block_sparse_moe.experts.*.w2.weight",
    },
)

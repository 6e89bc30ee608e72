"""Gemma 3: Gemma 2 with norms on the queries and keys, and five windows to each full layer."""

from paxlite.huggingface import rope
from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.families import gemma2
from paxlite.huggingface.family import Multimodal
from paxlite.huggingface.fields import FULL, SLIDING, Config, Obstacle, Windows, checked, is_count
from paxlite.layers import Rotary


class _TwoRopes:
    """The layers with a window have rotary settings of their own."""

    names = ("rope_theta", "rope_local_base_freq", "rope_scaling", "rope_parameters")

    def read(self, config: Config, a: Architecture) -> Architecture:
        newer, older = rope.part(config, "rope_parameters"), rope.part(config, "rope_scaling")
        if newer.keys() - {FULL, SLIDING}:
            raise Obstacle("rope_parameters", newer)
        full = {"rope_theta": config["rope_theta"]} | rope.part(newer, FULL) | older
        local = {"rope_theta": config["rope_local_base_freq"]} | rope.part(newer, SLIDING)
        name = "rope_scaling" if older else "rope_parameters"
        # `transformers` 5 misses these two here, so there is no one meaning to give them.
        if "type" in older and "rope_type" not in older:
            raise Obstacle(name, older, "with type in place of rope_type")
        if False in (full.get("truncate"), local.get("truncate")):
            raise Obstacle(name, older or newer, "a YaRN without truncate")
        of_full = rope.rotary_of(full, name, a.context)
        of_local = rope.rotary_of(local, "rope_parameters", a.context)
        return a.by_layer("rotary", lambda i: of_local if a.blocks[i].window else of_full)

    def written(self, a: Architecture) -> Config:
        """In the older form, which both versions read, if that can say it."""
        by_kind = {SLIDING if block.window else FULL: block.rotary for block in a.blocks}
        full, local = by_kind.get(FULL) or Rotary(), by_kind.get(SLIDING) or Rotary()
        if not local.scaling:
            bases = {"rope_theta": full.base, "rope_local_base_freq": local.base}
            return bases | {"rope_scaling": rope.scaling_of(full)}
        return {"rope_parameters": {FULL: _parameters(full), SLIDING: _parameters(local)}}


def _parameters(rotary: Rotary) -> Config:
    return {"rope_theta": rotary.base} | (rope.scaling_of(rotary) or {"rope_type": "default"})


def _slides(config: Config, layer: int) -> bool:
    return (layer + 1) % checked(config, "sliding_window_pattern", is_count) != 0


FAMILY = gemma2.FAMILY._replace(
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    fields=gemma2.SHARED_FIELDS,
    fixed={**gemma2.FAMILY.fixed, "qk_norm": True},
    rules=(gemma2.Scales(), Windows(_slides, ("sliding_window_pattern",)), _TwoRopes()),
    defaults=gemma2.FAMILY.defaults
    | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    # `transformers` takes a cap on attention, and then does not apply it.
    required=gemma2.FAMILY.required | {"attn_logit_softcapping": None},
)

MULTIMODAL = Multimodal(
    model_type="gemma3",
    class_name="Gemma3ForConditionalGeneration",
    text=FAMILY,
    overrides={"tie_word_embeddings": True},
    required={"final_logit_softcapping": None},  # Nor, in this class, the cap on the logits.
    idle=(
        *("vision_config", "mm_tokens_per_image"),
        *("boi_token_index", "eoi_token_index", "image_token_index"),
    ),
    renamed={
        "language_model.": "",
        "model.language_model.model.": "model.",
        "model.language_model.": "model.",
    },
    prefix="model.language_model.",
    other_tensors=(
        *("vision_tower.", "multi_modal_projector."),
        *("model.vision_tower.", "model.multi_modal_projector."),
    ),
)

"""A `config.json` to an `Architecture`, and back."""

import re

from paxlite.errors import InputError
from paxlite.huggingface import fields, quantization, rope
from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.families import FAMILIES, MULTIMODAL, deepseek_v3
from paxlite.huggingface.family import Family, Multimodal
from paxlite.huggingface.fields import Config, Obstacle
from paxlite.storage.json_values import Json

# How to generate text. `transformers` 4 can write all of these into a model's config.
GENERATION = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "remove_invalid_values"),
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# About storage, outputs, other heads or the training that is over: not about the logits.
_NOT_THE_MODEL = re.compile(
    r"_.*|model_type|architectures|.*_version|(torch_)?dtype|use_cache|return_dict.*|output_.*"
    r"|.*_token_ids?|id2label|label2id|problem_type|task_specific_params|summary_.*|num_labels"
    r"|initializer_range|.*_pdrop|attention_dropout|gradient_checkpointing|chunk_size_feed_forward"
    r"|transformers\.js_config|unsloth_.*|tokenizer_class|name_or_path|attn_implementation"
    r"|torchscript|use_bfloat16|xla_device|tf_legacy_loss|finetuning_task|prefix|is_decoder"
    r"|cache_implementation|quantization_config"
    # These act only in a model with an encoder, which is refused.
    r"|tie_encoder_decoder|cross_attention_hidden_size"
)
_ALWAYS_REQUIRED: Config = {
    "pruned_heads": {},
    "is_encoder_decoder": False,
    "add_cross_attention": False,
}
_NEAREST = 3  # How many families a refusal to export compares the model with.


def read(config: Config) -> tuple[Family, Architecture]:
    """Refuses whatever would make the model compute something else than ours."""
    quantization.blocks_of(config)  # It refuses the kinds that we cannot read.
    obstacles: list[Obstacle] = []
    if outer := multimodal(config):
        obstacles += _outer_obstacles(config, outer)
        config = of_text(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if not family or not _is_of_class(config, family.class_name):
        known = [each.class_name for each in FAMILIES.values()]
        known += [each.class_name for each in MULTIMODAL.values()]
        raise InputError(
            f"its model_type is {config.get('model_type')!r}, with the architectures "
            f"{config.get('architectures')}. paxlite reads {', '.join(known)}."
        )
    obstacles += [Obstacle(n, v) for n, v in config.items() if not _is_known(n, v, family)]
    a = _architecture(family.defaults | config, family, obstacles)
    if obstacles:
        raise InputError(
            f"{'; '.join(map(str, obstacles))}, which paxlite does not implement. If you know that "
            "a field does not change the logits, remove it from a copy of the folder."
        )
    return family, a


def multimodal(config: Config) -> Multimodal | None:
    outer = MULTIMODAL.get(str(config.get("model_type")))
    return outer if outer and _is_of_class(config, outer.class_name) else None


def of_text(config: Config) -> Config:
    """The config of the language model alone."""
    outer = multimodal(config)
    if not outer:
        return config
    inner = config.get("text_config")
    tokens = {name: config[name] for name in TOKEN_IDS if config.get(name) is not None}
    overridden = {name: config.get(name, default) for name, default in outer.overrides.items()}
    identity = {"model_type": outer.text.model_type, "architectures": [outer.text.class_name]}
    return (inner if isinstance(inner, dict) else {}) | tokens | overridden | identity


def written(own: Architecture) -> Config:
    """The config of the first family that can express `own`. Biases that it adds will be zeros."""
    own = own.changed(context=max(own.context, rope.stretched_length(own)))
    misfits = {}
    # Latent attention is found only beside experts.
    needs_experts = any(block.mixture or block.latents for block in own.blocks)
    for family in (f for f in FAMILIES.values() if bool(f.expert_weights) == needs_experts):
        config: Config = {"model_type": family.model_type, "architectures": [family.class_name]}
        for name, attributes in family.fields.items():
            config[name] = fields.unparsed(own, attributes.split()[-1], family.defaults[name])
        for rule in family.rules:
            config |= rule.written(own)
        misfits[family.class_name] = _misfits(own, config, family)
        if not misfits[family.class_name]:
            # Left out, these would be the ids that the family's own tokenizer has.
            return config | {"bos_token_id": None, "pad_token_id": None}
    nearest = sorted(misfits, key=lambda name: len(misfits[name]))[:_NEAREST]
    listed = "".join(f"\n  {name}: {'; '.join(misfits[name])}" for name in nearest)
    raise InputError(f"no Hugging Face family can express this model. Against the nearest:{listed}")


def of_export(config: Config) -> Config:
    """A published config, without what tells of code and tensors that an export leaves behind."""
    kept = {n: value for n, value in config.items() if n not in ("auto_map", quantization.FIELD)}
    if read(config)[1].prediction_layers:
        kept.pop(deepseek_v3.NEWER_PREDICTION_LAYERS, None)
        kept[deepseek_v3.PREDICTION_LAYERS] = 0
    return kept


def with_rotary_of(config: Config, own: Architecture) -> Config:
    """The config of a model that differs from `own` in its rotary settings at most, for `own`."""
    family, theirs = read(config)
    if theirs.rotaries == own.rotaries:
        return config
    config = _restated(config, family, theirs.with_rotary_of(own))
    if _misfits(own, config, family):
        return written(own.changed(context=theirs.context))
    return with_context(config, rope.stretched_length(own))


def with_context(config: Config, length: int) -> Config:
    """A rotary model's config, for at least `length` positions."""
    family, old = read(config)
    if length <= old.context:
        return config
    config = with_longer_limits(config, old.context, length) | {"max_position_embeddings": length}
    # A scaling may have left its own lengths to that field.
    return _restated(config, family, old.changed(context=length))


def with_longer_limits(settings: Config, old_context: int, context: int) -> Config:
    """A limit that stood for the whole context still does. A shorter one is somebody's choice."""
    limits = {name: settings.get(name) for name in ("max_length", "max_sequence_length")}
    return settings | {
        name: context
        for name, limit in limits.items()
        if isinstance(limit, int) and old_context <= limit < context
    }


def _restated(config: Config, family: Family, a: Architecture) -> Config:
    """With the fields of each rule that does not give `a` written anew."""
    for rule in family.rules:
        if rule.read(family.defaults | config, a) != a:
            kept = {name: value for name, value in config.items() if name not in rule.names}
            config = kept | rule.written(a)
    return config


def _architecture(config: Config, family: Family, obstacles: list[Obstacle]) -> Architecture:
    """Goes on past what it adds to `obstacles`, so that one message can name them all."""
    found = dict(family.fixed)
    for name, attributes in family.fields.items():
        attribute = attributes.split()[0]
        try:
            value = fields.parsed(config, name, attribute)
        except Obstacle as obstacle:
            obstacles.append(obstacle)
            value = fields.parsed(family.defaults, name, attribute)
        found |= dict.fromkeys(attributes.split(), value)
    a = Architecture.of_like_layers(**found)
    for rule in family.rules:
        try:
            a = rule.read(config, a)
        except Obstacle as obstacle:
            obstacles.append(obstacle)
    return a


def _misfits(own: Architecture, config: Config, family: Family) -> list[str]:
    """Why `transformers` would not compute `own` from `config`."""
    obstacles: list[Obstacle] = []
    theirs = _architecture(family.defaults | config, family, obstacles)
    padded = own.with_biases_of(theirs)
    found = [*map(str, obstacles), *(f"its {each}" for each in padded.differences(theirs))]
    if family.heads_divide_width and own.width % own.get("heads"):
        found.append(f"NUM_HEADS, {own.get('heads')}, does not divide MODEL_DIMS, {own.width}")
    return found


def _is_of_class(config: Config, class_name: str) -> bool:
    return config.get("architectures") in (None, [], [class_name])


def _is_known(name: str, value: Json, family: Family) -> bool:
    required = _ALWAYS_REQUIRED | family.required
    if name in required:
        # `transformers` takes a null for false, or for a default.
        return value == required[name] or (value is None and required[name] is not True)
    if name in family.fields or any(name in rule.names for rule in family.rules):
        return True
    if name == "layer_types" and isinstance(value, list):
        return all(kind == fields.FULL for kind in value)
    return name in family.idle or _is_idle(name, value)


def _is_idle(name: str, value: Json) -> bool:
    """In any family."""
    if name in _ALWAYS_REQUIRED:
        return not value
    return value is None or name in GENERATION or bool(_NOT_THE_MODEL.fullmatch(name))


def _outer_obstacles(config: Config, outer: Multimodal) -> list[Obstacle]:
    known = ("text_config", *outer.overrides, *outer.idle)
    found = [Obstacle(n, v) for n, v in config.items() if n not in known and not _is_idle(n, v)]
    inner = config.get("text_config") or {}
    if not isinstance(inner, dict):
        return [*found, Obstacle("text_config", inner)]
    required = outer.required | {"model_type": outer.text.model_type}
    unmet = (name for name, value in required.items() if inner.get(name, value) != value)
    return found + [Obstacle(f"text_config.{name}", inner[name]) for name in unmet]

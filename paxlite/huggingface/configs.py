"""A `config.json` to an `Architecture`, and back."""

import dataclasses
import re
from typing import Any

from paxlite.errors import InputError
from paxlite.huggingface.architecture import ACTIVATIONS, BIASES, Architecture
from paxlite.huggingface.families import FAMILIES, Family
from paxlite.layers.positions import Rotary, RotaryScaling

Config = dict[str, Any]

# How to generate text. `transformers` 4 can write all of these into a model's config.
GENERATION = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "remove_invalid_values"),
)
# About storage, outputs, other heads or the training that is over: not about the logits.
_NOT_THE_MODEL = re.compile(
    r"_.*|model_type|architectures|.*_version|(torch_)?dtype|use_cache|return_dict.*|output_.*"
    r"|.*_token_ids?|id2label|label2id|problem_type|task_specific_params|summary_.*|num_labels"
    r"|initializer_range|.*_pdrop|attention_dropout|gradient_checkpointing|chunk_size_feed_forward"
    r"|transformers\.js_config|unsloth_.*|tokenizer_class|name_or_path|attn_implementation"
    r"|torchscript|use_bfloat16|xla_device|tf_legacy_loss|finetuning_task|prefix|is_decoder"
    # These act only in a model with an encoder, which is refused.
    r"|tie_encoder_decoder|cross_attention_hidden_size"
)
_ALWAYS_REQUIRED = {"pruned_heads": {}, "is_encoder_decoder": False, "add_cross_attention": False}
_ROPE_FIELDS = ("rope_theta", "rope_scaling", "rope_parameters")
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class _Obstacle(Exception):
    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"its {name} is {str(value)[:200]}")


def read(config: Config) -> tuple[Family, Architecture]:
    """Refuses whatever would make the model compute something else than ours."""
    family = FAMILIES.get(str(config.get("model_type")))
    if not family or config.get("architectures") not in (None, [], [family.class_name]):
        raise InputError(
            f"its model_type is {config.get('model_type')!r}, with the architectures "
            f"{config.get('architectures')}. paxlite reads "
            f"{', '.join(each.class_name for each in FAMILIES.values())}."
        )
    config = _with_rope_parameters(config)
    obstacles = [
        str(_Obstacle(name, value))
        for name, value in config.items()
        if not _is_known(name, value, family)
    ]
    found = dict(family.fixed)
    for name, (attributes, default) in family.fields.items():
        try:
            value = _parsed(name, attributes, config.get(name, default), default)
            found |= dict.fromkeys(attributes.split(), value)
        except _Obstacle as obstacle:
            obstacles.append(str(obstacle))
    if obstacles:
        raise InputError(
            f"{'; '.join(obstacles)}, which paxlite does not implement. If you know that a field "
            "does not change the logits, remove it from a copy of the folder."
        )

    usual = {"hidden": 4 * found["width"], "kv_heads": found["heads"]}
    usual["head_width"] = found["width"] // found["heads"]
    return family, Architecture(**found | {k: v for k, v in usual.items() if not found.get(k)})


def written(own: Architecture) -> Config:
    """The config of the first family that can express `own`. Biases that it adds will be zeros."""
    own = dataclasses.replace(own, context=max(own.context, _stretched_length(own.rotary)))
    if own.width % own.heads:
        raise InputError(
            f"`transformers` needs NUM_HEADS, {own.heads}, to divide MODEL_DIMS, {own.width}."
        )
    misfits = []
    for model_type, family in FAMILIES.items():
        config: Config = {"model_type": model_type, "architectures": [family.class_name]}
        for name, (attributes, _) in family.fields.items():
            config |= _unparsed(name, getattr(own, attributes.split()[-1]))
        theirs = read(config)[1]
        padded = dataclasses.replace(own, **{b: True for b in BIASES if getattr(theirs, b)})  # type: ignore[arg-type]
        if padded == theirs:
            return config
        misfits.append((family.class_name, padded.differences(theirs)))
    listed = "".join(f"\n  {name}: its {'; '.join(why)}" for name, why in misfits)
    raise InputError(f"no Hugging Face family can express this model. Against each:{listed}")


def with_rotary(config: Config, rotary: Rotary) -> Config:
    rest = {name: value for name, value in config.items() if name not in _ROPE_FIELDS}
    return with_context(rest | _unparsed("rope_parameters", rotary), _stretched_length(rotary))


def with_context(config: Config, length: int) -> Config:
    """A rotary model's config, for at least `length` positions."""
    old = read(config)[1].context
    if length <= old:
        return config
    return with_longer_limits(config, old, length) | {"max_position_embeddings": length}


def with_longer_limits(settings: Config, old_context: int, context: int) -> Config:
    """A limit that stood for the whole context still does. A shorter one is somebody's choice."""
    limits = {name: settings.get(name) for name in ("max_length", "max_sequence_length")}
    return settings | {
        name: context
        for name, limit in limits.items()
        if isinstance(limit, int) and old_context <= limit < context
    }


def _stretched_length(rotary: Rotary | None) -> int:
    if rotary and rotary.scaling:
        return int(rotary.scaling.original_length * rotary.scaling.factor)
    return 0


def _is_known(name: str, value: Any, family: Family) -> bool:
    required = {**_ALWAYS_REQUIRED, **family.required}
    if name in required:
        # `transformers` takes a null for false, or for a default.
        return value == required[name] or (value is None and required[name] is not True)
    if value is None:
        return True
    if name == "layer_types":
        return isinstance(value, list) and all(kind == "full_attention" for kind in value)
    is_listed = name in (*family.fields, *family.idle, *GENERATION)
    return is_listed or bool(_NOT_THE_MODEL.fullmatch(name))


def _with_rope_parameters(config: Config) -> Config:
    """`transformers` 4 has two fields where version 5 has one."""
    joined = {"rope_theta": config["rope_theta"]} if "rope_theta" in config else {}
    for name in ("rope_parameters", "rope_scaling"):
        part = config.get(name) or {}
        joined |= part if isinstance(part, dict) else {"rope_type": part}
    rest = {name: value for name, value in config.items() if name not in _ROPE_FIELDS}
    return rest | {"rope_parameters": joined} if joined else rest


def _parsed(name: str, attribute: str, value: Any, default: Any) -> Any:
    if attribute == "rotary":
        return _rotary(dict(value or {}))
    if attribute == "activation" and str(value) in ACTIVATIONS:
        return ACTIVATIONS[value]
    kind = int if default is None else type(default)
    is_fit = type(value) is kind and kind is not str and (kind is bool or 0 < value < 2**31)
    if not (is_fit or (value is None and (default is None or attribute == "window"))):
        raise _Obstacle(name, value)
    return value


def _unparsed(name: str, value: Any) -> Config:
    if name == "rope_parameters":  # In the form that both versions read.
        scaling = (
            value
            and value.scaling
            and dict(zip(_SCALING, vars(value.scaling).values(), strict=True))
        )
        return {
            "rope_theta": (value or Rotary()).base,
            "rope_scaling": scaling and {"rope_type": "llama3"} | scaling,
        }
    return {name: next((word for word, meant in ACTIVATIONS.items() if meant == value), value)}


def _rotary(given: Config) -> Rotary:
    kind, base = given.pop("rope_type", given.get("type", "default")), given.pop("rope_theta", 1e4)
    given.pop("type", None)
    if given.get("partial_rotary_factor") == 1:  # All of each head turns, as ours does.
        del given["partial_rotary_factor"]
    wanted = {"default": (), "llama3": _SCALING}.get(str(kind))
    is_number = lambda value: type(value) in (int, float) and 0 < value < 1e30
    if (
        wanted is None
        or given.keys() != set(wanted)
        or not all(map(is_number, [base, *given.values()]))
    ):
        raise _Obstacle("rope_scaling", {"rope_type": kind, "rope_theta": base} | given)
    return Rotary(float(base), RotaryScaling(*map(given.__getitem__, wanted)) if wanted else None)

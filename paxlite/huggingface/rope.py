"""A config's rotary settings, as `transformers` 4 and 5 each spell them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.fields import Config, Obstacle, checked, is_count, is_flag, is_number
from paxlite.layers.positions import LinearScaling, Rotary, RotaryScaling, YarnScaling

_ORIGINAL = "original_max_position_embeddings"


class _Scaling(NamedTuple):
    kind: type
    required: Mapping[str, str]  # From a key of the config to our field.
    optional: tuple[str, ...] = ()  # Keys that are named as our fields are.


# By `rope_type`.
SCALINGS = {
    "llama3": _Scaling(
        RotaryScaling,
        {
            "factor": "factor",
            "low_freq_factor": "low_turns",
            "high_freq_factor": "high_turns",
            _ORIGINAL: "original_length",
        },
    ),
    "linear": _Scaling(LinearScaling, {"factor": "factor"}),
    "yarn": _Scaling(
        YarnScaling,
        {"factor": "factor", _ORIGINAL: "original_length"},
        ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"),
    ),
}


class Rope:
    """The rule for a family whose layers all have the same rotary positions."""

    names = ("rope_theta", "rope_scaling", "rope_parameters")

    def read(self, config: Config, a: Architecture) -> Architecture:
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        given = {"rope_theta": config["rope_theta"]} | part(config, name)
        return a.changed(rotary=rotary_of(given, name, a.context))

    def written(self, a: Architecture) -> Config:
        """In the older form, which both versions read."""
        rotary = a.blocks[0].rotary or Rotary()
        return {"rope_theta": rotary.base, "rope_scaling": scaling_of(rotary)}


def part(config: Config, name: str) -> Config:
    """A field that holds a dict, or nothing."""
    if config.get(name) is None:
        return {}
    return checked(config, name, lambda value: isinstance(value, dict))


def rotary_of(parameters: Config, name: str, context: int) -> Rotary:
    """From `rope_theta`, `rope_type` and that type's keys, which came from the field `name`."""
    given = dict(parameters)
    older_kind = given.pop("type", "default")
    kind, base = given.pop("rope_type", older_kind), given.pop("rope_theta")
    obstacle = Obstacle(name, {"rope_type": kind, "rope_theta": base} | given)
    if given.get("partial_rotary_factor") == 1:  # All of each head turns, as ours does.
        del given["partial_rotary_factor"]
    if not is_number(base):
        raise Obstacle("rope_theta", base)
    if kind == "default" and not given:
        return Rotary(float(base))
    scaling = SCALINGS.get(str(kind))
    if not scaling or (kind == "yarn" and base <= 1):
        raise obstacle

    if _ORIGINAL in scaling.required:
        given.setdefault(_ORIGINAL, context)
    if kind == "yarn":
        given = _without_yarns_blanks(given, context)
    ours = {**scaling.required, **{key: key for key in scaling.optional}}
    if unknown := [key for key in given if key not in ours]:
        raise Obstacle(f"{name}.{unknown[0]}", given[unknown[0]])
    if not scaling.required.keys() <= given.keys():
        raise obstacle
    is_fit = {_ORIGINAL: is_count, "truncate": is_flag}
    if not all(is_fit.get(key, is_number)(value) for key, value in given.items()):
        raise obstacle
    return Rotary(float(base), scaling.kind(**{ours[key]: value for key, value in given.items()}))


def _without_yarns_blanks(given: Config, context: int) -> Config:
    """A null stands for the default, and for these four so does a zero."""
    blanks = [
        key for key in ("mscale", "mscale_all_dim", "beta_fast", "beta_slow") if not given.get(key)
    ]
    if given.get("attention_factor") is None:
        blanks.append("attention_factor")
    blanks.append("finetuned")  # The first YaRN models have it, and nothing reads it.
    kept = {key: value for key, value in given.items() if key not in blanks}
    if kept.get("factor", 1) is None and is_count(kept[_ORIGINAL]):
        kept["factor"] = context / kept[_ORIGINAL]
    return kept


def scaling_of(rotary: Rotary) -> Config | None:
    """What `rope_scaling` holds for it."""
    for name, scaling in SCALINGS.items():
        if isinstance(rotary.scaling, scaling.kind):
            values = vars(rotary.scaling)
            usual = {field.name: field.default for field in dataclasses.fields(scaling.kind)}
            required = {key: values[field] for key, field in scaling.required.items()}
            unusual = {key: values[key] for key in scaling.optional if values[key] != usual[key]}
            return {"rope_type": name} | required | unusual
    return None


def stretched_length(a: Architecture) -> int:
    """The context that its scalings are for, or 0 if none says."""
    scalings = (rotary.scaling for rotary in a.rotaries)
    stretches = (s for s in scalings if isinstance(s, RotaryScaling | YarnScaling))
    return max((int(s.original_length * s.factor) for s in stretches), default=0)

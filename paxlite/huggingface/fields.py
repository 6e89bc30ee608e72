"""How the fields of a `config.json` are read and written: one by one, or by a `Rule`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Protocol, get_args

from paxlite.errors import SmallCount
from paxlite.huggingface.architecture import ACTIVATIONS, Architecture
from paxlite.storage.json_values import Json, JsonObject

Config = JsonObject

FULL, SLIDING = "full_attention", "sliding_attention"


class Obstacle(Exception):
    """A field with a value that we do not implement."""

    def __init__(self, name: str, value: Json, why: str = "") -> None:
        super().__init__(f"its {name} is {value!r:.200}{why and f', {why}'}")


class Rule(Protocol):
    """Fields that mean something only together, or something else to each layer."""

    @property
    def names(self) -> tuple[str, ...]:
        """Every field that it reads."""

    def read(self, config: Config, a: Architecture) -> Architecture:
        """`a`, with what the fields say. The config has its family's defaults filled in."""

    def written(self, a: Architecture) -> Config:
        """The nearest that the fields come to `a`. Reading them back shows if that is exact."""


def is_count(value: Json) -> bool:
    return type(value) is int and 0 < value < 2**31


def is_natural(value: Json) -> bool:
    return type(value) is int and 0 <= value < 2**31


def is_number(value: Json) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30


def is_flag(value: Json) -> bool:
    return type(value) is bool


def or_null(is_fit: Callable[[Json], bool]) -> Callable[[Json], bool]:
    return lambda value: value is None or is_fit(value)


def checked(config: Config, name: str, is_fit: Callable[[Json], bool]) -> Json:
    if not is_fit(config[name]):
        raise Obstacle(name, config[name])
    return config[name]


# What a field may hold, by the attribute of `Architecture` or `Block` that it gives.
_IS_FIT: Mapping[str, Callable[[Json], bool]] = {
    "layers": lambda value: is_count(value) and value <= get_args(SmallCount)[1].high,
    "activation": lambda value: isinstance(value, str) and value in ACTIVATIONS,
    "epsilon": is_number,
    "balance_loss": lambda value: value == 0 or is_number(value),
    **dict.fromkeys(["width", "heads", "vocab", "context"], is_count),
    **dict.fromkeys(["hidden", "kv_heads", "head_width", "window"], or_null(is_count)),
    **dict.fromkeys(["soft_cap", "logits_soft_cap"], or_null(is_number)),
    **dict.fromkeys(["tied", "qkv_bias", "out_bias", "feed_forward_bias"], is_flag),
}


def parsed(config: Config, name: str, attribute: str) -> Json:
    value = checked(config, name, _IS_FIT[attribute])
    return ACTIVATIONS[value] if attribute == "activation" else value


def unparsed(a: Architecture, attribute: str, default: Json) -> Json:
    value = a.get(attribute)
    if attribute == "activation":  # Of several names for it, the family's own.
        return next(name for name in (default, *ACTIVATIONS) if ACTIVATIONS[name] == value)
    return float(value) if value and attribute.endswith(("epsilon", "soft_cap")) else value


@dataclasses.dataclass(frozen=True)
class Windows:
    """The layers that `layer_types` calls sliding see `sliding_window` keys.

    Attributes:
        slides: whether a layer does, by the config and its index, if `layer_types` is left out.
        older_fields: those that `slides` reads.
    """

    slides: Callable[[Config, int], bool]
    older_fields: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return ("sliding_window", "layer_types", *self.older_fields)

    def window(self, config: Config) -> int | None:
        return checked(config, "sliding_window", or_null(is_count))

    def read(self, config: Config, a: Architecture) -> Architecture:
        window, kinds = self.window(config), config.get("layer_types")
        if kinds is None:
            return a.by_layer("window", lambda i: window if self.slides(config, i) else None)
        if not isinstance(kinds, list) or any(kind not in (FULL, SLIDING) for kind in kinds):
            raise Obstacle("layer_types", kinds)
        if len(kinds) != a.layers:
            raise Obstacle("layer_types", kinds, f"a list of {len(kinds)}, for {a.layers} layers")
        if SLIDING in kinds and not window:
            raise Obstacle("layer_types", kinds, "with no window in use")
        return a.by_layer("window", lambda i: window if kinds[i] == SLIDING else None)

    def written(self, a: Architecture) -> Config:
        # `transformers` wants a size even if no layer slides.
        window = next((block.window for block in a.blocks if block.window), a.context)
        kinds = [SLIDING if block.window else FULL for block in a.blocks]
        return {"sliding_window": window, "layer_types": kinds}

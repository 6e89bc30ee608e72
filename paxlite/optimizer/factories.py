"""What makes an optimizer, and the way in which each gets its weight decay."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import optax

from paxlite.optimizer import weight_decay

Rate = Any  # A number, or in a step a traced scalar.


class Factory(Protocol):
    """Makes an optimizer for a learning rate, as `optax.adamw` does."""

    def __call__(
        self, *, learning_rate: Rate, **options: object
    ) -> optax.GradientTransformation: ...


class Decay(enum.Enum):
    """The ways in which `WEIGHT_DECAY` reaches the matrices."""

    GIVEN = enum.auto()  # The factory is given `weight_decay`, and a `mask` that picks them.
    GIVEN_WITH_DECAY_MASK = enum.auto()  # The same, where that is called `weight_decay_mask`.
    REPLACED = enum.auto()  # Its `weight_decay` would not spare norms, so that is 0. Ours is added.
    ADDED = enum.auto()  # It has no decay. Ours is added to its update, as AdamW adds it.


_OPTAX_BY_DECAY = {
    Decay.GIVEN: (
        *("acprop", "adamaxw", "adamw", "adan", "ademamix", "cocob", "dog", "dowg", "galore"),
        *("lamb", "lion", "simplified_ademamix"),
    ),
    Decay.GIVEN_WITH_DECAY_MASK: (
        *("adabelief", "adadelta", "dadapt_adamw", "lars", "muon", "prodigy", "sophia"),
    ),
    Decay.REPLACED: (
        *("madgrad", "momo", "momo_adam", "novograd", "schedule_free_adamw", "schedule_free_sgd"),
    ),
    Decay.ADDED: (
        *("adafactor", "adagrad", "adam", "adamax", "adopt", "amsgrad", "dpsgd", "fromage"),
        *("lbfgs", "noisy_sgd", "optimistic_adam", "optimistic_adam_v2"),
        *("optimistic_gradient_descent", "radam", "rmsprop", "rprop", "scale_by_learning_rate"),
        *("scale_by_madgrad", "scale_by_rprop", "schedule_free", "sgd", "sign_sgd", "signum"),
        *("sm3", "yogi"),
    ),
}
_OPTAX = {name: decay for decay, names in _OPTAX_BY_DECAY.items() for name in names}
_MASKS = {Decay.GIVEN_WITH_DECAY_MASK: "weight_decay_mask", Decay.GIVEN: "mask"}


@dataclasses.dataclass(frozen=True)
class Description:
    """All that the update rule needs to know of a factory.

    Attributes:
        function: the factory, without what the config binds.
        is_known: whether it is one of those listed here. They step every weight at every step, and
            hide no decay.
        own_decay: the argument that the config binds to a decay, which then takes the place of
            `WEIGHT_DECAY`.
    """

    function: Callable[..., optax.GradientTransformation]
    decay: Decay
    is_known: bool
    own_decay: str | None
    bound: frozenset[str]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "your own")

    @property
    def needs_decay_added(self) -> bool:
        return self.decay not in _MASKS and not self.own_decay

    def options(self, amount: float) -> dict[str, object]:
        """What the factory is given besides the rate, for a decay of `amount`."""
        options: dict[str, object] = {}
        if self.decay in _MASKS:
            options = {"weight_decay": amount, _MASKS[self.decay]: weight_decay.is_decayed}
        elif self.decay is Decay.REPLACED:
            options = {"weight_decay": 0.0}
        return {name: value for name, value in options.items() if name not in self.bound}


def describe(factory: Factory) -> Description:
    function, bound = factory, {}
    if isinstance(factory, functools.partial):
        function, bound = factory.func, factory.keywords
    is_optax = getattr(function, "__module__", "").partition(".")[0] == "optax"
    known = _OPTAX.get(getattr(function, "__name__", "")) if is_optax else None
    own_decay = None
    if "weight_decay" in bound:
        own_decay = "weight_decay"
    elif bound.get("weight_decay_rate") is not None:  # Adafactor's name for it.
        own_decay = "weight_decay_rate"
    decay = known or _asked_for(factory)
    return Description(function, decay, known is not None, own_decay, frozenset(bound))


def _asked_for(factory: Factory) -> Decay:
    """A user's factory chooses by the keywords that it declares, as a user's block does."""
    keywords = inspect.signature(factory).parameters
    if "weight_decay" not in keywords:
        return Decay.ADDED
    return next((decay for decay, mask in _MASKS.items() if mask in keywords), Decay.REPLACED)

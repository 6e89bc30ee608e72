"""An optimizer that cannot run as its authors meant is refused by name, or warned of."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

from paxlite.checks import optimizer as optimizer_check
from paxlite.config import names
from paxlite.errors import InputError
from paxlite.optimizer.groups import NO_EXPERTS
from paxlite.optimizer.rule import Optimizer
from paxlite.optimizer.schedules import WarmupCosine

MATRIX, VECTOR = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4, 3), (3,)))
LAYER = {"up": MATRIX, "down": MATRIX, "bias": VECTOR}
ONLY_UP = {"up": True, "down": False, "bias": False}


@pytest.fixture
def verdict(monkeypatch):
    """Gives the refusal of a factory, or its warnings."""

    def of(factory, **parts):
        said = []
        warning = lambda message, *values: said.append(message % values)
        monkeypatch.setattr(optimizer_check.logger, "warning", warning)
        optimizer = Optimizer(factory, WarmupCosine(1e-3, 1, 10), weight_decay=0.1)
        owners = {"a layer": LAYER} | parts
        try:
            optimizer_check.check(optimizer, owners, dict.fromkeys(owners, NO_EXPERTS))
        except InputError as error:
            return f"refused: {error}"
        return "\n".join(said)

    return of


def factory_of(make):
    return lambda learning_rate: make(learning_rate)


REFUSED = {
    "optax.lookahead": lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5),
    "reduce_on_plateau": lambda rate: optax.chain(optax.sgd(rate), contrib.reduce_on_plateau()),
    "optax.contrib.momo": lambda rate: optax.MultiSteps(contrib.momo(rate), 2),
    "optax.contrib.dpsgd": lambda rate: contrib.dpsgd(rate, 1, 1, key=0),
    "scale_by_polyak": optax.polyak_sgd,
    "opaque_mode": lambda rate: contrib.sam(optax.sgd(rate), optax.sgd(1), opaque_mode=True),
    "nests": lambda rate: contrib.schedule_free(contrib.schedule_free_sgd(rate), rate),
    "flattens": lambda rate: optax.flatten(contrib.schedule_free_sgd(rate)),
    "freezes up": lambda rate: optax.chain(contrib.schedule_free_sgd(rate), optax.freeze(ONLY_UP)),
}
WARNED_OF = {
    "clip_by_global_norm": lambda rate: optax.chain(optax.clip_by_global_norm(1), optax.sgd(rate)),
    "one layer at a time": lambda rate: contrib.mechanize(optax.sgd(rate)),
    "decay the weights itself": lambda rate: optax.MultiSteps(optax.adamw(rate), 2),
    "WEIGHT_DECAY, 0.1, is added": lambda rate: contrib.schedule_free_sgd(rate, weight_decay=0.1),
    "keeps the first step's rate": lambda rate: optax.inject_hyperparams(optax.sgd)(0.5),
}
SOUND = {
    "lamb": optax.lamb,
    "schedule_free": contrib.schedule_free_adamw,
    "apply_if_finite": lambda rate: optax.apply_if_finite(optax.adam(rate), 2),
    "MultiSteps": lambda rate: optax.MultiSteps(optax.sgd(rate), 2, True, optax.skip_not_finite),
    "freeze": lambda rate: optax.selective_transform(optax.adam(rate), freeze_mask=ONLY_UP),
    "adaptive_grad_clip": lambda rate: optax.chain(optax.adaptive_grad_clip(1), optax.sgd(rate)),
    "inject_hyperparams": lambda rate: optax.inject_hyperparams(optax.sgd)(rate / 2),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_work_is_refused_by_name(verdict, words, caplog):
    said = verdict(factory_of(REFUSED[words]))
    assert caplog.text == ""
    assert said.startswith("refused: ")
    assert words in said


@pytest.mark.parametrize("words", WARNED_OF)
def test_what_differs_from_plain_optax_is_warned_of(verdict, words):
    said = verdict(factory_of(WARNED_OF[words]))
    assert not said.startswith("refused: ")
    assert words in said


@pytest.mark.parametrize("name", SOUND)
def test_what_works_passes_without_a_word(verdict, name):
    assert verdict(factory_of(SOUND[name])) == ""


def test_a_mask_that_fits_only_a_layer_is_refused(verdict):
    said = verdict(factory_of(SOUND["freeze"]), **{"the embedding": {"table": MATRIX}})
    assert said.startswith("refused: ")
    assert "given the weights of the embedding alone" in said


@pytest.mark.slow
def test_every_optimizer_that_a_gin_file_can_name_has_been_judged(verdict):
    """This fails when Optax gains one that is refused or warned of, so that the manual lists it."""
    needed = {"key": 0, "l2_norm_clip": 1, "noise_multiplier": 1, "base_optimizer": optax.sgd(1)}
    refused, warned_of = set(), set()
    for name, function in names._built_in():
        takes = inspect.signature(function).parameters if name.startswith("optax.") else ()
        if "learning_rate" in takes:
            bound = {option: value for option, value in needed.items() if option in takes}
            if said := verdict(functools.partial(function, **bound)):
                (refused if said.startswith("refused: ") else warned_of).add(function.__name__)
    assert refused == {"dpsgd", "lbfgs", "momo", "momo_adam", "scale_by_rprop", "sophia"}
    assert warned_of == {"dadapt_adamw", "dog", "dowg", "noisy_sgd", "prodigy", "rprop"}

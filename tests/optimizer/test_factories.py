"""The table of Optax's optimizers, against Optax."""

import functools

import optax

from paxlite.config import names
from paxlite.optimizer import factories
from paxlite.optimizer.factories import Decay


def test_every_optimizer_that_a_gin_file_can_name_is_listed_as_its_keywords_allow():
    """This fails when Optax gains an optimizer, or gives one a mask."""
    schedules = vars(optax.schedules).values()
    named = {f for name, f in names._built_in() if name.startswith("optax.") and f not in schedules}
    assert {function.__name__ for function in named} == set(factories._OPTAX)
    for function in named:
        assert factories.describe(function).decay is factories._asked_for(function), function


def test_a_users_factory_goes_by_its_keywords_though_it_has_a_name_of_optaxs():
    def adamw(learning_rate):
        return optax.adam(learning_rate)

    described = factories.describe(adamw)
    assert (described.decay, described.is_known, described.options(0.1)) == (Decay.ADDED, False, {})


def test_a_decay_that_is_bound_keeps_the_mask_and_takes_the_place_of_ours():
    described = factories.describe(functools.partial(optax.adamw, weight_decay=0.5))
    assert list(described.options(0.1)) == ["mask"]
    assert not described.needs_decay_added

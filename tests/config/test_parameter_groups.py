"""`FROZEN` and `PARAMETER_GROUPS` as gin files write them, rightly and wrongly."""

import optax
import pytest

from paxlite import config, trees
from paxlite.errors import InputError
from paxlite.optimizer.groups import Group
from paxlite.stages.trainee import owners
from tests import plain


def load(*bindings):
    return config.load([], [*plain.bindings(**plain.LIGHT), *bindings], imports=["tests.user_code"])


def test_settings_may_be_macros_and_an_optimizer_has_its_scopes_bindings(tmp_path):
    loaded = load(
        "PARAMETER_GROUPS = [%SLOW, ('head', {'OPTIMIZER': @end/optax.lion()})]",
        "SLOW = ['layers/0/', {'LEARNING_RATE_SCALE': %MIN_LR_RATIO, 'WEIGHT_DECAY': 0}]",
        "end/optax.lion.b2 = 0.5",
    )
    slow, head = loaded.experiment.optimizer.groups
    assert (slow, slow.expression) == (Group("", 0.1, 0.0), "layers/0/")
    assert (head.factory.func, head.factory.keywords) == (optax.lion, {"b2": 0.5})
    (tmp_path / "resolved.gin").write_text(loaded.text)
    again = config.load([str(tmp_path / "resolved.gin")], imports=["tests.user_code"])
    assert "end/optax.lion.b2 = 0.5" in again.text == loaded.text


def test_one_expression_and_one_group_need_no_list():
    optimizer = load("FROZEN = 'layers/1/'", "PARAMETER_GROUPS = ('head', {})").experiment.optimizer
    assert optimizer.frozen_expressions == ("layers/1/",)
    assert [group.expression for group in optimizer.groups] == ["head"]


def test_groups_that_name_one_optimizer_are_equal():
    groups = ", ".join(f"('layers/{i}/', {{'OPTIMIZER': @optax.sgd}})" for i in (0, 1))
    first, second = load(f"PARAMETER_GROUPS = [{groups}]").experiment.optimizer.groups
    assert first == second


REFUSED = {
    "The weights have paths such as layers/0/Dense_0/bias": ["FROZEN = ['layer/0/Dense_0/bias']"],
    "PARAMETER_GROUPS has 'layers/4/', which matches no": ["G = ('layers/4/', {})"],
    "FROZEN has '*/kernel', which is not a regular expression": ["FROZEN = ['*/kernel']"],
    "PARAMETER_GROUPS has 'a(', which is not a regular": ["G = ('a(', {})"],
    "nothing would be trained": ["FROZEN = ['layers', 'embedding|head']"],
    "there is no head/table: the head uses embedding/table": ["FROZEN = ['head/table']"],
    "FROZEN is [3], but it must be": ["FROZEN = [3]"],
    "Did you mean LEARNING_RATE_SCALE?": ["G = ('head', {'LEARNING_RATE': 1})"],
    "Did you mean WEIGHT_DECAY?": ["G = ('head', {'weight_decay': 1})"],
    "WEIGHT_DECAY in the group 'head' is -1, but it must be a number, at least 0": [
        "G = ('head', {'WEIGHT_DECAY': -1})"
    ],
    "must be a function, written with @": ["G = ('head', {'OPTIMIZER': 'muon'})"],
    "Did you mean optax.contrib.muon?": ["G = ('head', {'OPTIMIZER': @optax.muon})"],
    "must take a learning_rate": ["G = ('head', {'OPTIMIZER': @jax.nn.relu})"],
    "optax.sgd.learning_rate comes from LR_SCHEDULE": [
        "G = ('head', {'OPTIMIZER': @optax.sgd})",
        "optax.sgd.learning_rate = 1",
    ],
    "the OPTIMIZER of the group 'layers/3/', momo, uses": [
        "G = ('layers/3/', {'OPTIMIZER': @optax.contrib.momo})"
    ],
    "must be a regular expression and a dict": ["G = ('head', 0.1)"],
    "but it must be a list": ["PARAMETER_GROUPS = {'head': {}}"],
    "goes round in a circle": ["G = %G"],
    "all that it matches go to FROZEN.": ["G = ('head', {})", "FROZEN = 'norm'"],
    "go to the group 'layers'.": ["PARAMETER_GROUPS = [('layers', {}), ('layers/1/', {})]"],
    "only matrices are decayed": ["G = ('bias', {'WEIGHT_DECAY': 0.1})"],
    "adamw.weight_decay is bound": [
        "G = ('kernel', {'WEIGHT_DECAY': 0})",
        "optax.adamw.weight_decay = 0.2",
    ],
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_meant_is_refused_with_its_place(words):
    uses_g = ["PARAMETER_GROUPS = [%G]"] if REFUSED[words][0].startswith("G =") else []
    with pytest.raises(InputError, match=r"^command line: ") as refusal:
        load(*uses_g, *REFUSED[words])
    assert words in str(refusal.value)


def test_a_difference_is_warned_of_once_for_all_layers(caplog):
    load("PARAMETER_GROUPS = [('layers', {'OPTIMIZER': @optax.rprop})]")
    assert caplog.text.count("the OPTIMIZER of the group 'layers', rprop, keeps the first") == 1


@pytest.mark.parametrize("model_file", ["tiny.gin", "tiny_llama.gin"])
def test_muon_gin_gives_muon_the_layers_matrices_and_nothing_else(model_file):
    experiment = config.load([model_file, "muon.gin"], ["USE_BIAS = True"]).experiment
    model, optimizer = experiment.model, experiment.optimizer
    assert model.model_dims == config.load([model_file]).experiment.model.model_dims
    for owner, weights in owners(model).items():
        for group, names, _ in optimizer.assignment(owner, weights).members:
            for name in names:
                is_muons = owner.startswith("layers/") and trees.by_name(weights)[name].ndim == 2
                assert optimizer.rule(group).description.name == ("muon" if is_muons else "adamw")

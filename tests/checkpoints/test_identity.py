import json
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest

from paxlite import config
from paxlite.checkpoints import identity
from tests import plain

VERSION_1 = Path(__file__).parent / "version_1"
PATTERN = {"BLOCK": "[@local/DecoderBlock(), @DecoderBlock()]", "local/Attention.window": 3}


def changes(old, new):
    described = (identity.describe(plain.experiment(**macros).model) for macros in (old, new))
    return identity.model_changes(*described)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"BLOCK": "[@DecoderBlock()]", "Z_LOSS": 0.1, "LanguageModel.embedding_scale": 1}),
        ({}, {"FIRST_BLOCKS": "[@a/DecoderBlock()]", "a/DecoderBlock.dropout_rate": 0.1}),
        (
            PATTERN,
            PATTERN
            | {
                "FIRST_BLOCKS": "[@local/DecoderBlock()]",
                "BLOCK": "[@DecoderBlock(), @local/DecoderBlock()]",
            },
        ),
    ],
)
def test_the_same_layers_are_the_same_model_however_they_are_written(old, new):
    assert changes(old, new) == changes(new, old) == []


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ({}, PATTERN, "block.0.attention.window: None -> 3"),
        (PATTERN, {}, "block.attention.window: 3 -> None"),
        (
            PATTERN,
            PATTERN | {"local/Attention.num_heads": 4},
            "block.0.(heads, key/value heads, width): [(2, 2, 8)] -> [(4, 4, 4)]",
        ),
    ],
)
def test_a_change_to_some_layers_is_said_once(old, new, line):
    assert changes(old, new) == [line]


def test_a_dict_counts_by_its_items():
    block = plain.LIGHT | {"BLOCK": "@Stating()", "SHARDING_TOLERANCE": 1}
    old, new = (block | {"Stating.table": table} for table in ({"k": 1}, {"k": 5, "more": 0}))
    assert changes(old, new) == [
        "block.table.(keys): ['k'] -> ['k', 'more']",
        "block.table.k: 1 -> 5",
    ]


def test_a_numpy_scalar_counts_by_its_value_where_that_was_stored():
    described = lambda value: dict(identity._settings("scale", np.float32(value)))
    assert identity.model_changes({"scale": "float32"}, described(1)) == []
    assert identity.model_changes(described(1), described(2)) == ["scale.(value): 1.0 -> 2.0"]


def test_a_users_block_marks_its_own_fields():
    class Unmarked(nn.Module):
        num_heads: int = 1
        dropout_rate: float = 0.0

    class Marked(Unmarked):
        tile: int = 1
        not_the_model = ("tile",)

    class Derived(Marked):
        init_std: float = 0.1

    paths = lambda block: [path for path, _ in identity._settings("", block) if path]
    assert paths(Unmarked()) == paths(Derived()) == ["num_heads"]
    assert paths(Marked()) == ["num_heads", "dropout_rate"]


def test_version_1_is_compared_field_for_field_and_had_none_of_the_later_options():
    stored = json.loads((VERSION_1 / "checkpoints/2/paxlite.json").read_text())["model"]

    def now(*bindings):
        loaded = config.load([str(VERSION_1 / "config.gin")], bindings)
        return identity.describe(loaded.experiment.model)

    same = now()
    assert identity.model_changes(stored, same) == []
    for path in stored.keys() - {"num_layers"}:
        (line,) = identity.model_changes(stored | {path: "other"}, same)
        assert f"{path}: other -> " in line
    later = now("Attention.soft_cap = 5", "LanguageModel.logits_soft_cap = 3")
    assert identity.model_changes(stored, later) == [
        "logits_soft_cap: None -> 3.0",
        "block.attention.soft_cap: None -> 5.0",
    ]

import itertools
import random

import pytest

from paxlite.stages.runs import LONGEST_PERIOD, runs_of


def spelt(kinds):
    return [(kinds[run.start : run.start + run.period], run.repeats) for run in runs_of(kinds)]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("", []),
        ("aaaa", [("a", 4)]),
        ("ab" * 48, [("ab", 48)]),
        ("ccc" + "a" * 58, [("c", 3), ("a", 58)]),
        ("aab", [("a", 2), ("b", 1)]),
        ("aaaaab" * 10 + "aa", [("aaaaab", 10), ("a", 2)]),
        ("aaaaab" * 2, [("a", 5), ("b", 1), ("a", 5), ("b", 1)]),
    ],
)
def test_a_pattern_is_one_run_where_that_leaves_less_to_compile(kinds, expected):
    assert spelt(kinds) == expected


def test_the_runs_of_any_layers_spell_them_out():
    pick = random.Random(0)
    for _ in range(200):
        words = ("".join(pick.choices("abc", k=pick.randint(1, 4))) for _ in range(3))
        kinds = "".join(word * pick.randint(0, 5) for word in words)
        assert "".join(period * repeats for period, repeats in spelt(kinds)) == kinds


@pytest.mark.parametrize("pattern", ["ab", "aab", "aaaaab", "a" * (LONGEST_PERIOD - 1) + "b"])
def test_what_is_compiled_does_not_grow_with_the_depth(pattern):
    for offset, count in itertools.product(range(0, len(pattern), 3), (12, 95, 1000)):
        kinds = (pattern * 1000)[offset : offset + count]
        assert sum(run.period for run in runs_of(kinds)) < 2 * len(pattern)

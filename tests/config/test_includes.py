"""Which file an include means."""

from pathlib import Path

import pytest

from paxlite import config
from paxlite.errors import InputError


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["llama.gin", "base.gin", "tiny.gin"])
def test_a_file_that_includes_its_own_name_means_the_shipped_one(name):
    expected = config.load([name], ["SEED = 7"]).text
    Path(name).write_text(f"include '{name}'\nSEED = 7\n")
    assert config.load([name]).text == expected


def test_files_of_one_name_build_on_one_another_along_the_search_path():
    Path("team").mkdir()
    Path("team/llama.gin").write_text("include 'llama.gin'\nSEED = 1\nMAX_STEPS = 5\n")
    Path("llama.gin").write_text("include 'llama.gin'\nSEED = 2\n")
    run = config.load(["llama.gin"], search_paths=["team"]).experiment
    assert (run.training.seed, run.training.max_steps, run.model.tie_embeddings) == (2, 5, False)


def test_a_shipped_file_includes_shipped_files():
    expected = config.load(["tiny_llama.gin"]).text
    for name in ("base.gin", "tiny.gin", "llama.gin"):
        Path(name).write_text("SEED = 7\n")
    assert config.load(["tiny_llama.gin"]).text == expected


def test_a_cycle_is_refused_even_through_a_shipped_name():
    Path("llama.gin").write_text("include 'other.gin'\n")
    Path("other.gin").write_text("include 'llama.gin'\n")
    with pytest.raises(InputError, match=r"llama\.gin -> other\.gin -> llama\.gin"):
        config.load(["llama.gin"])

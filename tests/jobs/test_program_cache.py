"""The compilation cache heals, and a disk that fails it costs one warning."""

import errno
import pathlib

import jax
import numpy as np
import pytest
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from paxlite.jobs import program_cache
from tests import runs

pytestmark = pytest.mark.filterwarnings("error")  # JAX's own, of an entry that it cannot use.


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(program_cache.logger, "warning", lambda text, *v: said.append(text % v))
    return said


@pytest.fixture
def folder(tmp_path):
    """A cache of the test's own, under a name that a glob or a URL would misread."""
    names = ("jax_compilation_cache_dir", "jax_compilation_cache_max_size")
    before = {name: jax.config.values[name] for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield tmp_path / "a[1] *%20#é"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_and_run(factor=2):
    """With a new function each time, so that JAX's caches in memory do not know it."""
    assert jax.jit(lambda x: x * factor)(np.float32(3)) == 3 * factor


def is_read_from_cache():
    events = []
    listener = lambda event, **_: events.append(event)
    jax.monitoring.register_event_listener(listener)
    compile_and_run()
    jax.monitoring.unregister_event_listener(listener)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[::-1]],
    ids=["cut short", "empty", "garbage"],
)
def test_a_damaged_entry_is_written_anew(folder, warnings, spoil):
    program_cache.use(folder)
    compile_and_run()
    (entry,) = (file for file in folder.iterdir() if "lambda" in file.name)
    entry.write_bytes(spoil(entry.read_bytes()))
    assert [is_read_from_cache(), is_read_from_cache()] == [False, True]
    assert warnings == []


@pytest.mark.slow
def test_each_stage_keeps_its_programs_for_a_second_start(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    hosts = {rank: tmp_path / f"host_{rank}" for rank in range(2)}  # Each has a cache of its own.
    for host in hosts.values():
        host.mkdir()

    def entries_after_a_run(name):
        flags = runs.light(tmp_path / name, MAX_STEPS=1, EVAL_FILES=None, CACHE_DIR="cache")
        results = runs.several(2, flags, folders=hosts)
        assert [result.status for result in results] == [0, 0], results
        return [set(host.glob("cache/programs/*")) for host in hosts.values()]

    first = entries_after_a_run("first")
    for of_a_process in first:
        assert any("backward" in file.name for file in of_a_process)
    assert entries_after_a_run("second") == first
    assert runs.history(tmp_path / "second") == runs.history(tmp_path / "first")


def test_a_full_disk_is_one_warning_and_leaves_no_cut_entry(folder, warnings, monkeypatch):
    def write_a_little(path, data):
        pathlib.Path(path).write_bytes(data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(epath.Path(folder)), "write_bytes", write_a_little)
    program_cache.use(folder)
    compile_and_run(2)
    compile_and_run(3)
    (warning,) = warnings
    assert f"{folder} (No space left on device)" in warning
    assert list(folder.iterdir()) == []


def test_a_folder_that_cannot_be_made_is_one_warning(folder, warnings):
    folder.touch()
    program_cache.use(folder / "programs")
    compile_and_run(2)
    compile_and_run(3)
    assert len(warnings) == 1


def test_jax_is_not_left_to_evict_by_a_pattern(folder, warnings):
    jax.config.update("jax_compilation_cache_max_size", 10**6)
    program_cache.use(folder)
    assert [is_read_from_cache(), is_read_from_cache()] == [False, True]
    (warning,) = warnings
    assert "JAX_COMPILATION_CACHE_MAX_SIZE is not applied" in warning

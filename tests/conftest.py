"""Every test, and every process that one starts, runs on CPU devices with shared caches."""

import gc
import importlib.metadata
import os
import shutil
from pathlib import Path

CACHE = Path(__file__).parent.parent / ".cache"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XDG_CACHE_HOME"] = str(CACHE)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["HF_HOME"] = str(CACHE / "huggingface")
os.environ["HF_HUB_OFFLINE"] = "1"  # A test that downloads starts a process without it.
os.environ["MPLCONFIGDIR"] = str(CACHE / "matplotlib")
# The models are tiny, so nearly all the time goes on compiling. These flags cut that to a third.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jax").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# Recording where each operation came from takes a tenth of the lowering.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "1"

import jax  # noqa: E402
import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.plain", "tests.runs")

from paxlite.cli.main import main  # noqa: E402
from tests import runs, sharing  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.devices()
sharing.share_models()
sharing.measure_briefly()
sharing.collect_garbage_rarely()


@pytest.fixture
def paxlite(capsys, tmp_path, monkeypatch, request):
    """Runs the command in this process, in an empty folder. Gives its status, output and log."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("unshared"):
        sharing.share_programs(monkeypatch)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Each compiled program holds memory maps, and a process can have only so many."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def _left_alone(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    with pytest.MonkeyPatch.context() as patch:
        sharing.share_programs(patch)
        assert main(flags(folder, CHECKPOINTS_TO_KEEP=None)) == 0
    return folder


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of `runs.flags`'s run, left alone for its 10 steps. Copy it to change it."""
    return _left_alone(runs.flags, tmp_path_factory)


@pytest.fixture(scope="session")
def light_unbroken(tmp_path_factory):
    """The same for `runs.light`."""
    return _left_alone(runs.light, tmp_path_factory)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture
def light_copy(light_unbroken, tmp_path):
    return shutil.copytree(light_unbroken, tmp_path / "run")

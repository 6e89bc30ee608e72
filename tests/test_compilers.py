"""What runs on CPU devices also compiles for a TPU and a GPU, and really offloads there.

Each platform needs its extra, `tpu` or `cuda`, and no hardware. `DRAWS=30` draws more runs.
"""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests import runs

pytestmark = pytest.mark.compiler

TPU, H100, A100 = "v5e:2x4", "h100:8", "a100:8"
CASES = [(TPU, "nestings"), (H100, "nestings"), (H100, "attention"), (A100, "attention")]
CASES += [(H100, case) for case in ("experts", "experts_with_zero_bubble", "experts_with_spmd")]
CASES += [(H100, "long_rows_in_eight_bits")]
SEEDS = range(int(os.environ.get("DRAWS", 2)))  # From 'zbv' and 'spmd' on.
CASES += [(topology, str(seed)) for seed in SEEDS for topology in (TPU, H100, A100)]


def in_isolation(topology, *arguments):
    """Runs Python where it can reach no other host, if the topology's compiler is installed."""
    plugin = "libtpu" if topology.startswith("v") else "jax_cuda12_plugin"
    if not importlib.util.find_spec(plugin):
        pytest.skip(f"It needs {plugin}.")
    command = [*runs.without_network(), sys.executable, *arguments]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        command, cwd=runs.TESTS.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "host compute" not in done.stderr  # XLA's very slow way with a misplaced value.
    return done


@pytest.mark.parametrize(("topology", "case"), CASES)
def test_it_compiles(topology, case):
    in_isolation(topology, "-m", "tests.compilers", topology, case)

"""A JAX trainer for language models that are too big for one device.

Start reading at `paxlite/layers/pipeline.py`.
"""

from paxlite.cli.library import train
from paxlite.errors import InputError, RunError
from paxlite.policy import CheckpointPolicy, PolicySpec

__all__ = ["CheckpointPolicy", "InputError", "PolicySpec", "RunError", "train"]
__version__ = "0.2.0"

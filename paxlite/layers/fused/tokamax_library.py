"""What Tokamax's two kernels share: attention's and the experts'."""

import importlib.util
import logging
import sys


def obstacle() -> str | None:
    if _is_installed():
        return None
    return 'needs Tokamax, which pip install ".[cuda]" brings on Python 3.12 or later'


def quieten() -> None:
    """Tokamax warns at length of each shape that it has not tuned, and then chooses by rule."""
    logging.getLogger("absl").addFilter(_is_not_about_tuning)


def _is_installed() -> bool:
    """On a machine with no accelerator's plugin, whether the `cuda` extra would bring it."""
    if importlib.util.find_spec("jax_plugins"):
        return importlib.util.find_spec("tokamax") is not None
    return sys.version_info >= (3, 12)


def _is_not_about_tuning(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Autotuning cache miss")

"""JAX's persistent compilation cache, made to heal and to serve every stage.

JAX writes an entry in place and never writes over one. So an entry that a kill or a full disk cuts
short would be compiled again, with a warning, at every start. And it lets only process 0 write,
since it expects all processes to compile the same programs. It has no public way round either.
"""

import contextlib
import glob
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache, compiler
from jax._src.lib import xla_client

from paxlite.errors import gist

logger = logging.getLogger(__name__)

_read = compilation_cache.get_executable_and_time
_write = compilation_cache.put_executable_and_time
_SETTINGS = (
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
)


def use(folder: Path) -> None:
    """Turns the cache on in `folder`, unless the environment has named another."""
    settings = jax.config.values
    if not settings["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if settings["jax_compilation_cache_max_size"] != -1 and glob.has_magic(str(_folder())):
        jax.config.update("jax_compilation_cache_max_size", -1)
        logger.warning(
            "JAX_COMPILATION_CACHE_MAX_SIZE is not applied, since JAX would take %s for a pattern "
            "when it looks for entries to remove. Give a CACHE_DIR without *, ? or [.",
            _folder(),
        )
    if not settings["jax_raise_persistent_cache_errors"]:
        healer = _Healer()
        compilation_cache.get_executable_and_time = healer.read
        compilation_cache.put_executable_and_time = healer.write


def write_from_this_process() -> None:
    compiler._cache_write = _offer


def _offer(
    cache_key: str,
    compile_time_secs: float,
    module_name: str,
    backend: xla_client.Client,
    executable: xla_client.LoadedExecutable,
    host_callbacks: Sequence[object] = (),  # Given only by a JAX that cannot store them.
) -> None:
    """Keeps a program by JAX's rules, but for the one on who may write."""
    least = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    if compile_time_secs >= least and not host_callbacks:
        compilation_cache.put_executable_and_time(
            cache_key, module_name, executable, backend, int(compile_time_secs)
        )


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Undoes `use` at the end, so that the next run can have another folder."""
    settings = {name: jax.config.values[name] for name in _SETTINGS}
    read = compilation_cache.get_executable_and_time
    write = compilation_cache.put_executable_and_time
    offer = compiler._cache_write
    compilation_cache.reset_cache()  # JAX goes by the settings that it found at its first use.
    try:
        yield
    finally:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.get_executable_and_time = read
        compilation_cache.put_executable_and_time = write
        compiler._cache_write = offer
        compilation_cache.reset_cache()


class _Healer:
    """Removes an entry that cannot be read or was not wholly written. JAX then writes it anew."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Programs are compiled side by side.
        self._has_warned = False

    def read(self, cache_key: str, *args: Any, **kwargs: Any) -> tuple[object, int | None]:
        try:
            return _read(cache_key, *args, **kwargs)
        except OSError as error:
            self._warn(error)
        except Exception:  # Each decompressor, and each backend, has its own for bad bytes.
            self._remove(cache_key)
        return None, None

    def write(self, cache_key: str, *args: Any, **kwargs: Any) -> None:
        try:
            _write(cache_key, *args, **kwargs)
        except Exception as error:  # A backend may also fail to serialise a program.
            self._warn(error)
            self._remove(cache_key)

    def _remove(self, cache_key: str) -> None:
        try:
            (_folder() / f"{cache_key}-cache").unlink(missing_ok=True)
        except OSError as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        with self._lock:
            if not self._has_warned:
                logger.warning(
                    "Compiled programs cannot be kept in %s (%s), so the next start will compile "
                    "them again. Make room there, or give another CACHE_DIR.",
                    _folder(),
                    gist(error),
                )
            self._has_warned = True


def _folder() -> epath.Path:
    return epath.Path(jax.config.values["jax_compilation_cache_dir"])

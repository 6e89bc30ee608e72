"""Starts the command in a real process, forked from a server that has done the importing."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["tests.preloaded"])


class Process:
    def __init__(self, arguments, fault="", cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("out", "log")]
        for stream in self._streams:
            stream.touch()
        given = arguments, os.environ | {"FAULT": fault}, cwd or Path.cwd(), self._streams
        self._process = _forking.Process(target=_run, args=given)
        # On Python 3.11 the server finds what it preloads only in its own working folder.
        with contextlib.chdir(Path(__file__).parents[1]):
            forkserver.ensure_running()
        self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        """None while it runs. Minus a signal's number if that ended it."""
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        assert self.status is not None, f"It is still running. {self.output()[1]}"

    def output(self):
        return [stream.read_text() for stream in self._streams]

    def kill(self):
        self._process.kill()

    def close(self):
        self.kill()
        self._process.join()
        self._folder.cleanup()


def _run(arguments, environment, folder, streams):
    import jax

    from paxlite.cli import main

    os.environ.update(environment)
    jax.config.update("jax_compilation_cache_dir", environment["JAX_COMPILATION_CACHE_DIR"] or None)
    os.chdir(folder)
    for number, stream in enumerate(streams, start=1):
        os.dup2(os.open(stream, os.O_WRONLY), number)
    if environment["FAULT"].endswith("no_room"):  # Or a cut entry could be left in the cache.
        jax.config.update("jax_enable_compilation_cache", False)
    sys.argv = ["paxlite", *arguments]
    main.run()

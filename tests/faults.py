"""For `--gin_import`: sends the process a real signal, or fails, at an exact point of a run.

FAULT="module:function:n:what" acts on the nth call of that function. `what` is a signal's name, or
`hang`, `crash`, `no_room`, `no_memory` or `close_log`, or several joined by `+`.
"""

import atexit
import functools
import importlib
import itertools
import os
import resource
import signal
import time

import jax


def _act(what):
    if what == "hang":
        time.sleep(3600)
    elif what == "crash":
        raise ZeroDivisionError
    elif what == "no_memory":
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: the program does not fit")
    elif what == "close_log":  # As when `head` has read enough.
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
    elif what == "no_room":  # From now on the kernel refuses to let any file grow past this.
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
        atexit.register(resource.setrlimit, resource.RLIMIT_FSIZE, before)  # Coverage writes then.
    else:
        os.kill(os.getpid(), signal.Signals[what])
        time.sleep(0.5)


def _install(module, path, nth, whats):
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*args, **kwargs):
        for what in whats.split("+") if next(calls) == int(nth) else ():
            _act(what)
        return original(*args, **kwargs)

    setattr(owner, name, patched)


if fault := os.environ.get("FAULT"):
    _install(*fault.split(":"))

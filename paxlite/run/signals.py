"""The signals that ask a process to end, and leave it time to save."""

import signal
import threading

# A closed terminal, and the warnings that Slurm, LSF and a limit on CPU time send.
_UNLESS_IGNORED = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def polite() -> list[signal.Signals]:
    """One that the process was started ignoring, as under `nohup`, is not among them.

    SIGINT is, since a shell script ignores it for every job that it puts in the background.
    """
    heeded = [number for number in _UNLESS_IGNORED if signal.getsignal(number) != signal.SIG_IGN]
    return [signal.SIGTERM, signal.SIGINT, *heeded]


def takeable() -> list[signal.Signals]:
    """Those that this thread can handle, and then give back.

    Only the main thread can set a handler, and Python cannot put back one that C code has set.
    """
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in polite() if signal.getsignal(number) is not None]

"""The signals that ask a process to end, and leave it time to save."""

import signal

# A closed terminal, and the warnings that Slurm, LSF and a limit on CPU time send.
_UNLESS_IGNORED = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def polite() -> list[signal.Signals]:
    """One that the process was started ignoring, as under `nohup`, is not among them.

    SIGINT is, since a shell script ignores it for every job that it puts in the background.
    """
    heeded = [number for number in _UNLESS_IGNORED if signal.getsignal(number) != signal.SIG_IGN]
    return [signal.SIGTERM, signal.SIGINT, *heeded]

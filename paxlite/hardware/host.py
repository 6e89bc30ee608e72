"""What this process has of its host: cores, and the C allocator."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # From malloc.h.
_is_keeping = False


def cores() -> int:
    """Those that it may run on. Under Slurm or `taskset`, they are fewer than the host's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Has glibc keep large buffers, which it would unmap and fault in again for each action."""
    global _is_keeping
    if platform.libc_ver()[0] == "glibc":
        _is_keeping = True
        _set_options({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0, _ARENA_MAX: 1})


def return_freed_memory() -> None:
    """Undoes that as far as glibc allows. It does not raise its limit on arenas again.

    Nor does it go on adapting its thresholds, so they are set to the highest that it would reach.
    """
    global _is_keeping
    if _is_keeping:
        _is_keeping = False
        _set_options({_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536})
        ctypes.CDLL(None).malloc_trim(0)


def _set_options(options: dict[int, int]) -> None:
    for parameter, value in options.items():
        ctypes.CDLL(None).mallopt(parameter, value)

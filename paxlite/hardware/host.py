"""What this process has of its host: cores, and the C allocator."""

import ctypes
import os
import platform


def cores() -> int:
    """Those that it may run on. Under Slurm or `taskset`, they are fewer than the host's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Has glibc keep large buffers, which it would unmap and fault in again for each action."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        for parameter, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)

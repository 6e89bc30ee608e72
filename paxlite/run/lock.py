"""Keeps a second training run out of a run folder, on a disk, a shared one or a bucket.

A run writes a lock file of its own and only then looks for others, so of two that start together
at least one sees the other. It renews the file while it lives. That needs no atomic operation,
which buckets and network file systems do not all have.
"""

import contextlib
import json
import logging
import os
import random
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil
from etils import epath

from paxlite.errors import InputError, StorageError
from paxlite.storage import paths

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0


class _Holder(NamedTuple):
    """What a lock file holds."""

    host: str
    pid: int
    renewed: float
    machine: str
    started: float


class Lock:
    def __init__(self, folder: epath.Path) -> None:
        """Takes the lock, or refuses."""
        self.path = folder / f"lock-{uuid.uuid4().hex}.json"
        self._released = threading.Event()
        for attempts_left in (2, 1, 0):
            self._write()
            if not (others := self._others()):
                break
            paths.remove(self.path)
            time.sleep(random.uniform(0, 0.2))  # If the other is starting too, one goes first.
            for other in others:
                _clear_if_dead(other)
            if not attempts_left:
                raise InputError(f"other runs keep starting in {folder}. Give each its own.")
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Refuses to go on if another run took the folder while this one stood still."""
        if not self._renewer.is_alive() or not self.path.exists():
            raise StorageError(
                f"this run has lost its lock on {self.path.parent}, so another may be writing "
                f"there. That happens when a run stands still for over {LEASE_SECONDS:g} seconds."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(Exception):  # Left behind, it blocks nobody for long.
            paths.remove(self.path)

    def _others(self) -> list[epath.Path]:
        found = paths.children(self.path.parent)
        return [path for path in found if path.match("lock-*.json") and path != self.path]

    def _write(self) -> None:
        started = psutil.Process().create_time()
        holder = _Holder(socket.gethostname(), os.getpid(), time.time(), _machine(), started)
        paths.write_atomically(self.path, json.dumps(holder._asdict()).encode())

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 12):
            with contextlib.suppress(Exception):  # Storage may be back by the next try.
                if not self.path.exists():
                    return
                self._write()


def _clear_if_dead(path: epath.Path) -> None:
    """Removes a dead run's lock, and refuses a live one's."""
    holder = _read(path)
    if holder is None:
        is_alive = False
    elif holder.machine == _machine():
        is_alive = _is_running(holder.pid, holder.started)
    else:
        is_alive = _is_renewed(path, holder)
    if holder and is_alive:
        raise InputError(
            f"process {holder.pid} on {holder.host} is training in {path.parent}. "
            "Stop it first, or give another --job_log_dir."
        )
    paths.remove(path)


def _is_renewed(path: epath.Path, holder: _Holder) -> bool:
    """Watches another host's lock until it is renewed or its lease runs out."""
    seconds = min(LEASE_SECONDS, holder.renewed + LEASE_SECONDS - time.time())
    if seconds > 0:
        logger.info("%s holds the run folder. Waiting up to %.0f s.", holder.host, seconds)
    # Even a lock that looks old gets time for one renewal, in case the hosts' clocks differ.
    deadline = time.monotonic() + max(seconds, LEASE_SECONDS / 10)
    while time.monotonic() < deadline:
        time.sleep(LEASE_SECONDS / 120)
        if (now := _read(path)) != holder:
            return now is not None
    return False


def _read(path: epath.Path) -> _Holder | None:
    """None if the lock is gone, or torn."""
    try:
        fields = json.loads(path.read_bytes())
        return _Holder(*(kind(fields[name]) for name, kind in _Holder.__annotations__.items()))
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    """Equal only where a process id means the same process. Containers can share a host name."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()

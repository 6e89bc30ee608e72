"""The processes of a run: how they join, agree and leave. One process is a cluster too."""

import collections
import functools
import ipaddress
import itertools
import json
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

# JAX has no public way to its coordination service, or to the process count before the backend
# starts. Orbax reaches both the same way.
from jax._src.distributed import global_state

from paxlite.errors import InputError, LostPeerError, RunError, StorageError, gist
from paxlite.hardware import deadline

T = TypeVar("T")

_FOREVER_MS = 2**31 - 1  # A dead process is noticed by its heartbeat, and a hang by the watchdog.
_rounds: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_hosts: dict[int, str] = {}


def join(
    address: str | None,
    num_processes: int | None,
    process_id: int | None,
    local_device_ids: list[int] | None,
    peer_timeout_seconds: int,
    patience_seconds: int,
) -> None:
    """Waits `patience_seconds` for the rest. With no `address`, JAX asks Slurm, MPI or the pod."""
    # JAX's own handler would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    initialize = functools.partial(
        jax.distributed.initialize,
        address,
        num_processes,
        process_id,
        local_device_ids,
        cluster_detection_method=None if process_id is None else "deactivate",
        coordinator_bind_address=address if address and _is_loopback(address) else None,
        heartbeat_timeout_seconds=peer_timeout_seconds,
        shutdown_timeout_seconds=peer_timeout_seconds,
        initialization_timeout=patience_seconds + 60,  # At its own limit, JAX aborts the process.
    )
    late = (
        f"not all {f'{num_processes} ' if num_processes else ''}processes came to "
        f"{address or 'the coordinator'} within {patience_seconds} seconds. See that each has "
        "started, with a --process_id of its own, and can reach that port of process 0."
    )
    try:
        deadline.within(patience_seconds, initialize, late)
    except ValueError as error:
        raise InputError(
            f"JAX found no Slurm job, Open MPI job or TPU pod ({error}) "
            "Give --coordinator_address, --num_processes and --process_id."
        ) from error
    _hosts.update(gather(socket.gethostname()))


def leave() -> None:
    """Waits until every process is leaving, so that none takes the first one's exit for a crash."""
    jax.distributed.shutdown()


def size() -> int:
    return global_state.num_processes


def rank() -> int:
    return global_state.process_id


def hosts() -> dict[int, str]:
    """The name of each process's host, by rank."""
    return _hosts or {0: socket.gethostname()}


def coordinator_host() -> str:
    return _host_of(str(global_state.coordinator_address))


def is_leader() -> bool:
    return rank() == 0


def gather(value: T | None, channel: str = "main") -> dict[int, T]:
    """Every process's `value`, by rank, but for those that are None. It must be JSON.

    It goes between the hosts, so it waits for no device. Every process must make the same calls on
    a channel, in the same order: give each thread its own.
    """
    return _exchange(value, channel, reads=True)


def gather_on_leader(value: T | None, channel: str = "main") -> dict[int, T]:
    """As `gather`, for large values. Only process 0 fetches them; the others are given none."""
    return _exchange(value, channel, reads=is_leader())


def _exchange(value: T | None, channel: str, reads: bool) -> dict[int, T]:
    if size() == 1:
        return {} if value is None else {0: value}
    client: Any = global_state.client
    folder = f"paxlite/{channel}/{{}}/".format
    this_round = next(_rounds[channel])
    try:
        if value is not None:
            client.key_value_set(f"{folder(this_round)}{rank()}", json.dumps(value))
        client.wait_at_barrier(f"paxlite/{channel}", _FOREVER_MS)
        if is_leader():  # Whoever has reached this barrier has read the round before.
            client.key_value_delete(folder(this_round - 1))
        found = client.key_value_dir_get(folder(this_round)) if reads else []
    except jax.errors.JaxRuntimeError as error:
        raise LostPeerError(gist(error)) from error
    return dict(sorted((int(key.rpartition("/")[2]), json.loads(text)) for key, text in found))


def together(function: Callable[[], T], channel: str = "main") -> T:
    """Calls `function`. If it fails on any process with an error for the user, it does on all."""
    try:
        result = function()
    except (InputError, RunError) as error:
        gather([type(error).__name__, str(error)], channel)
        raise
    for process, (kind, message) in gather(None, channel).items():  # type: ignore[var-annotated]
        kinds = {k.__name__: k for k in (InputError, StorageError, *InputError.__subclasses__())}
        raise kinds.get(kind, RunError)(f"on process {process}: {message}")
    return result


def on_leader(function: Callable[[], T], channel: str = "main") -> T:
    """What `function` gives, or raises, on process 0, on every process. It must be JSON."""
    result = together(lambda: [function()] if is_leader() else None, channel)
    return gather(result, channel)[0][0]


def _host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _is_loopback(address: str) -> bool:
    host = _host_of(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

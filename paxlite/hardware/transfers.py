"""Lets `device_put` cross hosts that have no faster link: CPUs, or separate TPU slices."""

import ipaddress
import socket
from collections.abc import Iterable

import jax

from paxlite.hardware import cluster

_CONNECTIONS = 4  # As JAX has by default. Each transport address is one.


def open_sockets(spans_tpu_slices: bool) -> None:
    """Every process calls it, after joining and before the backend starts."""
    host = _own_address()
    if spans_tpu_slices:  # Otherwise JAX leaves it to the TPU's own links, which end at the slice.
        jax.config.update("jax_force_dcn_cross_host_transfers", True)
    if jax.config.values["jax_cross_host_transfer_socket_address"]:
        return
    port = reserve_port(host)
    host = f"[{host}]" if ":" in host else host
    # The first needs a real port: with port 0, a transfer hangs without a word.
    jax.config.update("jax_cross_host_transfer_socket_address", f"{host}:{port}")
    jax.config.update("jax_cross_host_transport_addresses", ",".join([f"{host}:0"] * _CONNECTIONS))


def reserve_port(host: str) -> int:
    """A free port, which the system gives to no other socket while this process lives.

    One that was let go again could be given out before JAX binds it, even to one of JAX's own
    listeners. They all set SO_REUSEPORT, so the two would share it and take each other's
    connections. The same option lets JAX bind beside this socket, which never listens.
    """
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind((host, 0))
        port = holder.getsockname()[1]
        holder.detach()  # It stays open.
    return port


def _own_address() -> str:
    """The address at which the other processes can reach this one."""
    own = _address_towards(cluster.coordinator_host())
    return reachable(own, cluster.gather(own).values())


def reachable(own: str, everyones: Iterable[str]) -> str:
    """On the coordinator's host, its name may well resolve to loopback. The others know better."""
    is_loopback = lambda address: ipaddress.ip_address(address).is_loopback
    remote = [address for address in everyones if not is_loopback(address)]
    return _address_towards(remote[0]) if remote and is_loopback(own) else own


def _address_towards(host: str) -> str:
    family, *_, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first.
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # This sends nothing. It picks the interface.
        return route.getsockname()[0]

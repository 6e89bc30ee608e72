"""What is set and who does what at a launch on hardware that no test has."""

import os
import socket
import types

import jax
import pytest

from paxlite.errors import LostPeerError
from paxlite.hardware import accelerators, cluster, compiler_options, host, transfers
from paxlite.jobs import backend
from tests import plain


def test_a_gpu_tunes_its_kernels_alone_unless_told_otherwise():
    name = "xla_gpu_shard_autotuning"
    assert compiler_options.for_platform("gpu", {"a": 1}) == {name: False, "a": 1}
    assert compiler_options.for_platform("gpu", {name: True}) == {name: True}
    assert compiler_options.for_platform("tpu", {}) == {}
    compiler_options.check_ahead({name: False})  # The compiler knows it.


def test_xla_flags_come_before_our_default_options(monkeypatch):
    level = "xla_backend_optimization_level"
    monkeypatch.delenv("XLA_FLAGS")
    assert compiler_options.for_platform("cpu", {})[level] == 1
    monkeypatch.setenv("XLA_FLAGS", f"--{level}=3")
    assert level not in compiler_options.for_platform("cpu", {})


@pytest.mark.parametrize("command", ["train", "config"])
@pytest.mark.parametrize("options", [{"xla_gpu_lucky": True}, {"xla_gpu_autotune_level": "high"}])
def test_a_compiler_option_that_is_refused_is_one_message(paxlite, command, options):
    status, _, log = paxlite(command, *plain.flags(COMPILER_OPTIONS=options))
    assert (status, f"command line: COMPILER_OPTIONS has {next(iter(options))!r}" in log) == (
        2,
        True,
    )


def test_a_tpus_options_are_left_to_a_tpu(paxlite):
    assert paxlite("config", *plain.flags(COMPILER_OPTIONS={"xla_tpu_anything": 1}))[0] == 0


def test_gpus_dispatch_beside_the_calling_thread(monkeypatch):
    """XLA reads the variable when the backend starts."""
    name, devices, seen = "PJRT_GPU_ENABLE_ASYNC_DISPATCH", jax.devices, []
    experiment = plain.experiment()
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax, "devices", lambda: seen.append(os.environ.get(name)) or devices())
    backend.devices_for(experiment)
    assert seen == ["1"]


def launch_on_loopback(monkeypatch, **settings):
    """Returns a dictionary that stands in for JAX's config."""
    settings["jax_cross_host_transfer_socket_address"] = ""
    monkeypatch.setattr(
        jax, "config", types.SimpleNamespace(values=settings, update=settings.__setitem__)
    )
    monkeypatch.setattr(cluster, "coordinator_host", lambda: "127.0.0.1")
    return settings


@pytest.mark.parametrize(
    ("platforms", "dcn", "forced"),
    [("", {"stage": 2}, True), ("", {"replica": 2}, False), ("cpu", {"stage": 2}, False)],
)
def test_stages_on_separate_tpu_slices_are_made_to_use_sockets(monkeypatch, platforms, dcn, forced):
    experiment = plain.experiment(NUM_STAGES=2, DCN_MESH_SHAPE=dcn)
    settings = launch_on_loopback(monkeypatch, jax_platforms=platforms)
    monkeypatch.setattr(backend.importlib.util, "find_spec", lambda name: name == "libtpu" or None)
    transfers.open_sockets(backend._spans_tpu_slices(experiment))
    assert settings.get("jax_force_dcn_cross_host_transfers", False) == forced
    assert settings["jax_cross_host_transport_addresses"].split(",") == ["127.0.0.1:0"] * 4
    assert not settings["jax_cross_host_transfer_socket_address"].endswith(":0")


def test_the_transfer_port_is_kept_from_other_sockets_until_jax_listens(monkeypatch):
    settings = launch_on_loopback(monkeypatch)
    transfers.open_sockets(spans_tpu_slices=False)
    name, _, port = settings["jax_cross_host_transfer_socket_address"].rpartition(":")
    address = name, int(port)

    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with socket.create_server(address, reuse_port=True) as listener:  # As JAX listens.
        listener.settimeout(10)
        for _ in range(20):  # The socket that holds the port takes none of them.
            with socket.create_connection(address) as client, listener.accept()[0] as accepted:
                assert accepted.getpeername() == client.getsockname()


def test_a_lost_peer_is_named_without_xlas_advice():
    reason = (
        "INTERNAL: Barrier failed because: task is set to ERROR: UNAVAILABLE: Task 2 heartbeat "
        "timeout. This indicates that the remote task has failed. Barrier Id: paxlite/main::1"
    )
    assert "Task 2 heartbeat timeout). Start them all again" in str(LostPeerError(reason))


def test_loopback_is_not_advertised_to_other_hosts(monkeypatch):
    monkeypatch.setattr(transfers, "_address_towards", {"192.0.2.7": "192.0.2.1"}.get)
    assert transfers.reachable("127.0.0.1", ["127.0.0.1", "192.0.2.7"]) == "192.0.2.1"
    assert transfers.reachable("192.0.2.7", ["127.0.0.1", "192.0.2.7"]) == "192.0.2.7"
    assert transfers.reachable("127.0.0.1", ["127.0.0.1"] * 2) == "127.0.0.1"


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_leader_fetches_what_is_gathered_on_it(monkeypatch, rank):
    """One process stands for each of the two in turn, behind a store that notes what is fetched."""
    store, fetched = {}, []

    def fetch(folder):
        found = [(key, text) for key, text in store.items() if key.startswith(folder)]
        fetched.extend(text for _, text in found)
        return found

    client = types.SimpleNamespace(
        key_value_set=store.__setitem__,
        key_value_dir_get=fetch,
        key_value_delete=lambda folder: None,
        wait_at_barrier=lambda name, timeout: None,
    )
    state = types.SimpleNamespace(client=client, num_processes=2, process_id=rank)
    monkeypatch.setattr(cluster, "global_state", state)
    assert cluster.gather_on_leader("sums") == ({0: "sums"} if rank == 0 else {})
    assert len(fetched) == (rank == 0)


def test_checksums_go_to_the_leader_alone(paxlite, monkeypatch):
    exchange, sizes = cluster._exchange, {"all": [0], "leader": []}
    monkeypatch.setattr(cluster, "gather", lambda value, channel="main": noted("all", value))
    monkeypatch.setattr(cluster, "gather_on_leader", lambda value, c="main": noted("leader", value))

    def noted(reader, value):
        sizes[reader].append(len(value) if isinstance(value, dict) else 0)
        return exchange(value, "main", reads=True)

    assert paxlite("checkpoint_bench", *plain.flags(), "--rounds=1")[0] == 0
    assert (max(sizes["all"]), len(sizes["leader"]), min(sizes["leader"]) > 100) == (0, 2, True)


def test_pools_go_by_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 224)
    assert host.cores() == 1


@pytest.mark.parametrize(
    ("kind", "name", "platform"),
    [
        ("TPU7x", "TPU7x", "tpu"),
        ("NVIDIA GH200 480GB", "GH200", "gpu"),
        ("NVIDIA GH200 144G HBM3e", "GH200 144G", "gpu"),
        ("NVIDIA GB200", "GB200", "gpu"),
        ("NC_v2", "Trainium", "neuron"),
        ("NC_v3d", "Trainium2", "neuron"),
    ],
)
def test_newer_accelerators_are_known_by_jaxs_names_for_them(kind, name, platform):
    found = accelerators.find(kind)
    assert (found.kinds[0], found.platform) == (name, platform)

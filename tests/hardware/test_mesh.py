import dataclasses

import pytest
from jax.experimental import mesh_utils

from paxlite.errors import InputError
from paxlite.hardware import accelerators
from paxlite.hardware.mesh import MeshSpec, arrange


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    process_index: int = 0
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("spec", "devices", "total"),
    [
        (MeshSpec(), None, [2, 1, 1, 1]),
        (MeshSpec(), 8, [2, 1, 4, 1]),
        (MeshSpec(num_devices=16), None, [2, 1, 8, 1]),
        (MeshSpec({"stage": 2, "fsdp": -1, "model": 2}), 8, [2, 1, 2, 2]),
        (MeshSpec((-1, 1, 1, 2)), None, [2, 1, 1, 2]),
        (MeshSpec(dcn_shape={"stage": 2, "replica": 2}), 16, [2, 2, 4, 1]),
        (MeshSpec((2, 1, 4, 1), {"data": -1}), 32, [2, 1, 16, 1]),
        (MeshSpec(share_devices=True), 1, [2, 1, 1, 1]),
    ],
)
def test_the_shape_of_two_stages(spec, devices, total):
    assert spec.resolve(2, devices).total.as_given == total


@pytest.mark.parametrize(("devices", "hint"), [(1, "SHARE_DEVICES"), (3, "a -1 takes")])
def test_a_mesh_must_take_all_the_devices(devices, hint):
    with pytest.raises(InputError, match=f"takes 2 devices, but there are {devices}.*{hint}"):
        MeshSpec().resolve(2, devices)


def test_stages_take_turns_on_shared_devices():
    shape = MeshSpec((4, 1, 1, 2), share_devices=True).resolve(4, 4)
    grid = arrange(shape, [Gpu(i) for i in range(4)])
    assert [[gpu.id for gpu in stage.flat] for stage in grid] == [[0, 1], [2, 3], [0, 1], [2, 3]]


@pytest.mark.parametrize(("across", "hosts"), [("stage", [{0}, {1}]), ("replica", [{0, 1}] * 2)])
def test_dcn_says_which_axis_crosses_the_hosts(across, hosts):
    gpus = [Gpu(i, process_index=i // 4) for i in range(8)]
    grid = arrange(MeshSpec(dcn_shape={across: 2}).resolve(2, 8), gpus)
    assert [{gpu.process_index for gpu in stage.flat} for stage in grid] == hosts
    with pytest.raises(InputError, match="spans 4 hosts, but the devices lie in 2"):
        arrange(MeshSpec(dcn_shape={"replica": 4}).resolve(2, 8), gpus)


@pytest.mark.parametrize("host_of", [lambda rank: rank // 4, lambda rank: rank % 2])
def test_a_process_for_each_gpu_gives_the_mesh_of_its_hosts(host_of):
    gpus = [Gpu(i, process_index=i) for i in range(8)]
    hosts = {rank: f"node{host_of(rank)}" for rank in range(8)}
    grid = arrange(MeshSpec({"data": 2, "model": 2}, {"stage": 2}).resolve(2, 8), gpus, hosts)
    assert [{hosts[gpu.id] for gpu in stage.flat} for stage in grid] == [{"node0"}, {"node1"}]
    with pytest.raises(InputError, match="spans 4 hosts, but the devices lie in 2"):
        arrange(MeshSpec(dcn_shape={"replica": 4}).resolve(2, 8), gpus, hosts)


def test_hosts_are_laid_out_as_jax_lays_them_out():
    gpus = [Gpu(i, process_index=i // 4) for i in range(32)]
    shape = MeshSpec([2, 1, 2, 1], [2, 2, 2, 1]).resolve(4, 32)
    expected = mesh_utils.create_hybrid_device_mesh(
        shape.ici, shape.dcn, gpus, process_is_granule=True
    )
    assert arrange(shape, gpus).tolist() == expected.tolist()


def test_other_hardware_is_refused():
    MeshSpec(device_kind="h100", num_devices=1).check_hardware([Gpu(0)])
    for spec in (MeshSpec(device_kind="TPU v5e"), MeshSpec(num_devices=2)):
        with pytest.raises(InputError, match="to None"):
            spec.check_hardware([Gpu(0)])


def test_peaks_go_by_the_most_specific_name():
    kinds = ("TPU v5", "TPU v5 lite", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB")
    assert [accelerators.find(kind).peak_flops / 1e12 for kind in kinds] == [459, 197, 756, 312]
    assert accelerators.find("cpu") is None

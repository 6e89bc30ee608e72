"""Maps the state, stacked and sharded on the devices, to stored arrays that are neither.

A stored array is one weight, or one leaf of the optimizer's state, of one layer. The mapping is
done on the host, shard by shard, so it compiles nothing and needs no room on a device.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from jax.tree_util import KeyPath

from paxlite.stages.train_step import BankState, State
from paxlite.stages.units import Bank
from paxlite.trees import Path, Shapes

Index = tuple[slice, ...]


class Piece(NamedTuple):
    """The part of a stored array that lies in one shard."""

    path: Path  # Such as ("weights", "layers", "3", "attention", "query", "kernel").
    shape: tuple[int, ...]  # Of the whole stored array.
    where: Index
    data: np.ndarray


@dataclasses.dataclass
class Share:
    """What this process holds of one stored array. That may be nothing."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: list[Piece] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """One array on the devices, and the stored arrays that it stacks."""

    paths: list[Path]
    is_stacked: bool
    shape: tuple[int, ...]  # Of each stored array.

    @classmethod
    def of(cls, bank: Bank, key_path: KeyPath, shape: tuple[int, ...]) -> "_Leaf":
        group, *rest = (jax.tree_util.keystr((key,), simple=True) for key in key_path)
        owners: list[Path] = [("layers", str(layer)) for layer in bank.layers]
        paths = [(group, *owner, *rest) for owner in owners or [(bank.name,)]]
        return cls(paths, bool(bank.layers), shape[1:] if bank.layers else shape)

    def pieces(self, index: Index, shard: np.ndarray) -> Iterator[Piece]:
        """Views of `shard`, which lies at `index` of the array on the devices."""
        if not self.is_stacked:
            yield Piece(self.paths[0], self.shape, index, shard)
            return
        for row, path in enumerate(self.paths[index[0]]):
            yield Piece(path, self.shape, index[1:], shard[row, ...])


def name_of(path: Path) -> str:
    return ".".join(path)


def owner_and_rest(path: Path) -> tuple[Path, Path]:
    """The layer, the embedding or the head that a stored array belongs to, and its path there."""
    end = 3 if path[1] == "layers" else 2
    return path[1:end], path[end:]


def stored_arrays(banks: Sequence[Bank], shapes: Mapping[str, BankState]) -> dict[Path, Share]:
    """Every stored array of a state with these shapes, with no pieces yet."""
    shares: dict[Path, Share] = {}
    for bank in banks:
        for key_path, shape in jax.tree.leaves_with_path(shapes[bank.name]):
            shape = _as_numbers(shape)
            leaf = _Leaf.of(bank, key_path, shape.shape)
            shares |= {path: Share(leaf.shape, shape.dtype) for path in leaf.paths if shape.size}
    return shares


def copy_to_host(banks: Sequence[Bank], state: State) -> dict[Path, Share]:
    """This process's share of `state`. Of a shard that is replicated, one process has it."""
    shares, shards = stored_arrays(banks, state), []
    for leaf, array, replica in _dealt_out(banks, state):
        shards += [(leaf, s) for s in array.addressable_shards if s.replica_id == replica]
    for _, shard in shards:
        shard.data.copy_to_host_async()
    for leaf, shard in shards:
        # Of host memory, NumPy would get a view of the very buffer that the next step overwrites.
        is_view = shard.device.platform == "cpu" or shard.data.sharding.memory_kind == "pinned_host"
        on_host = np.array(shard.data, copy=is_view or None, order="C")
        for piece in leaf.pieces(shard.index, on_host):
            shares[piece.path].pieces.append(piece)
    return shares


def copy_all_held(
    banks: Sequence[Bank], state: State, paths: Collection[Path]
) -> dict[Path, list[Piece]]:
    """Every piece of these arrays that this process holds, whoever else holds it too."""
    held: dict[Path, list[Piece]] = {path: [] for path in paths}
    for leaf, array, _ in _dealt_out(banks, state):
        if any(path in held for path in leaf.paths):
            for shard in {str(s.index): s for s in array.addressable_shards}.values():
                for piece in leaf.pieces(shard.index, np.array(shard.data)):
                    if piece.path in held:
                        held[piece.path].append(piece)
    return held


def _dealt_out(banks: Sequence[Bank], state: State) -> Iterator[tuple[_Leaf, jax.Array, int]]:
    """Each array, with which of its copies is to be written. Every process deals the same way.

    The largest go first, each to the replica that has least to write so far.
    """
    arrays = []
    for bank in banks:
        for key_path, array in jax.tree.leaves_with_path(state[bank.name]):
            array = jax.random.key_data(array) if _is_key(array) else array
            if array.size:
                arrays.append((bank.stage, _Leaf.of(bank, key_path, array.shape), array))
    loads: dict[tuple[int, int], list[int]] = {}  # By the stage and the count of copies.
    for stage, leaf, array in sorted(arrays, key=lambda entry: -entry[2].nbytes):
        distinct = array.size // math.prod(array.sharding.shard_shape(array.shape))
        copies = array.sharding.num_devices // distinct
        load = loads.setdefault((stage, copies), [0] * copies)
        replica = load.index(min(load))
        load[replica] += array.nbytes
        yield leaf, array, replica


Fill = Callable[[list[Piece], int], None]  # Fills pieces that this many local devices will hold.


def read_whole(fill: Fill, path: Path, share: Share) -> np.ndarray:
    """All of one stored array, on the host."""
    array = np.empty(share.shape, share.dtype)
    fill([Piece(path, share.shape, (slice(None),) * array.ndim, array)], 1)
    return array


def copy_to_devices(banks: Sequence[Bank], shapes: Mapping[str, BankState], fill: Fill) -> State:
    """A state with these shapes. The host holds one shard of one array at a time."""

    def load(bank: Bank, key_path: KeyPath, wanted: Shapes) -> jax.Array:
        shape = _as_numbers(wanted)
        leaf, holders = _Leaf.of(bank, key_path, shape.shape), _holders(shape)
        shards, memory = [], shape.sharding.memory_kind
        for index, devices in holders:
            on_host = np.empty(shape.sharding.shard_shape(shape.shape), shape.dtype)
            if on_host.size:
                fill(list(leaf.pieces(index, on_host)), len(devices))
            places = (make_single_device_sharding(d, memory_kind=memory) for d in devices)
            shards += jax.block_until_ready([jax.device_put(on_host, place) for place in places])
        array = jax.make_array_from_single_device_arrays(
            shape.shape, shape.sharding, shards, dtype=shape.dtype
        )
        return jax.random.wrap_key_data(array) if _is_key(wanted) else array

    return {
        bank.name: jax.tree.map_with_path(lambda *leaf, b=bank: load(b, *leaf), shapes[bank.name])
        for bank in banks
    }


def _holders(shape: Shapes) -> list[tuple[Index, list[jax.Device]]]:
    """Each distinct shard that this process holds, with the devices that hold it."""
    holders: dict[str, tuple[Index, list[jax.Device]]] = {}
    for device, index in shape.sharding.addressable_devices_indices_map(shape.shape).items():
        holders.setdefault(str(index), (index, []))[1].append(device)
    return list(holders.values())


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_numbers(leaf: jax.Array | jax.ShapeDtypeStruct) -> Shapes:
    """A random key in an optimizer's state is stored as its two words."""
    shape, dtype = ((*leaf.shape, 2), np.uint32) if _is_key(leaf) else (leaf.shape, leaf.dtype)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=leaf.sharding)

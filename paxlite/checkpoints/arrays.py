"""Writes and reads the stored arrays, as an Orbax PyTree checkpoint.

Orbax's own handlers cannot do it: the one for JAX arrays refuses an array that lies wholly on one
process of several, as a stage's do, and the one for NumPy keeps only process 0's value. So each
process writes its pieces through a handler of ours, in the form that Orbax reads as NumPy arrays.
"""

import asyncio
import collections
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath
from flax import traverse_util

from paxlite.checkpoints import damage, index
from paxlite.checkpoints.manifest import Manifest
from paxlite.checkpoints.pieces import Piece, Share, name_of
from paxlite.hardware import cluster
from paxlite.trees import Path

# A process that reads another sharding than was written wastes at most part of a chunk each time.
_CHUNK_BYTES = 32 << 20
# Files are written and flushed side by side, so several small ones are faster than a large one.
_FILE_BYTES = 64 << 20
_READING = {
    "driver": "zarr",
    "fill_missing_data_reads": False,  # A missing chunk would otherwise be read as zeros.
    "recheck_cached_data": False,
    "recheck_cached_metadata": False,
}


class _ShareHandler(ocp.type_handlers.NumpyHandler):
    async def serialize(
        self,
        values: Sequence[Share],
        infos: Sequence[ocp.type_handlers.ParamInfo],
        args: object = None,
    ) -> list[object]:
        held = [(share, info) for share, info in zip(values, infos, strict=True) if share.pieces]
        key = index.key_of_process(infos[0].parent_dir, cluster.rank())
        # Every write has ended before a failure is raised, so that none outlives the clean-up.
        writes = (self._write(share, info, key) for share, info in held)
        for failure in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise failure
        return []

    @staticmethod
    async def _write(share: Share, info: ocp.type_handlers.ParamInfo, key: str) -> None:
        spec = ocp.type_handlers.get_json_tspec_write(
            info,
            use_ocdbt=True,
            global_shape=share.shape,
            local_shape=share.pieces[0].data.shape,
            dtype=share.dtype,
            process_index=cluster.rank(),
            arg=ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES),
        )
        index.point_at(key, spec["kvstore"])
        array = await ts.open(spec, create=True, open=True, context=info.ts_context)
        writes = [
            array[piece.where].write(piece.data, can_reference_source_data_indefinitely=True)
            for piece in share.pieces
        ]
        await asyncio.gather(*writes)


def _handler() -> ocp.PyTreeCheckpointHandler:
    stock = ocp.type_handlers.ArrayHandler(array_metadata_store=None)  # Orbax warns without one.
    handlers = (Share, _ShareHandler()), (jax.Array, stock)
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    # Weights are nearly random bits, so compression would cost much and save little.
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)


def write(folder: epath.Path, shares: Mapping[Path, Share]) -> None:
    """Writes this process's pieces."""
    tree = traverse_util.unflatten_dict(shares)
    _handler().save(folder, args=ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=_FILE_BYTES))


class Reader:
    def __init__(self, folder: epath.Path) -> None:
        index.check_path(folder)
        self._folder, self._context = folder, ocp.type_handlers.get_ts_context()
        with damage.reading(folder, "its index"):
            self._index = index.open_whole(folder, self._context)

    def fill(self, pieces: Sequence[Piece]) -> None:
        """Reads each piece into its `data`."""
        with damage.reading(self._folder, name_of(pieces[0].path)):
            self._fill(pieces)

    def check_all_open(self, manifest: Manifest) -> None:
        """Opens every array, and sees that the index has all its chunks. No chunk is read."""
        opening = {
            name: self._open(name, entry["shape"], jnp.dtype(entry["dtype"]))
            for name, entry in manifest.arrays.items()
        }
        with damage.reading(self._folder, "its index"):
            keys = self._index.list().result()
        stored = collections.Counter(key.decode().rpartition("/")[0] for key in keys)
        for name, opened in opening.items():
            with damage.reading(self._folder, name):
                array = opened.result()
            chunk = [size or 1 for size in array.chunk_layout.write_chunk.shape or ()]
            chunks = math.prod(-(-a // b) for a, b in zip(array.shape, chunk, strict=True))
            if stored[name] != chunks + 1:  # One more key holds its metadata.
                raise damage.DamagedError(f"{name} has {stored[name] - 1} of its {chunks} chunks.")

    def _fill(self, pieces: Sequence[Piece]) -> None:
        opened = [self._open(name_of(p.path), p.shape, p.data.dtype) for p in pieces]
        reads = [
            ts.array(piece.data, copy=False, write=True).write(array.result()[piece.where])
            for piece, array in zip(pieces, opened, strict=True)
        ]
        for failure in filter(None, [read.commit.exception() for read in reads]):
            raise failure

    def _open(
        self, name: str, shape: Sequence[int], dtype: np.dtype
    ) -> "ts.Future[ts.TensorStore]":
        # With a shape and a dtype given, TensorStore refuses others, where Orbax would cast.
        return ts.open(
            _READING,
            kvstore=self._index / f"{name}/",
            read=True,
            context=self._context,
            shape=shape,
            dtype=dtype,
        )

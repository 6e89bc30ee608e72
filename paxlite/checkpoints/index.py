"""A checkpoint's OCDBT index, which says where each chunk of each array lies.

Each process writes an index of its own, and they are then joined. Orbax can do that too, but it
takes the folder for a glob, and only warns when that matches nothing.
"""

import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from paxlite.errors import InputError
from paxlite.storage import paths, text_files
from paxlite.storage.json_values import Json, JsonObject

Spec = JsonObject  # TensorStore's, as JSON.

_PROCESS = "ocdbt.process_"
_JOINED = "manifest.ocdbt"
# As Orbax writes it: the arrays' metadata lie in the index, and the index in one node.
_CONFIG = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000}


def key_of_process(folder: epath.Path, rank: int) -> str:
    return f"{paths.key_of(folder)}/{_PROCESS}{rank}"


def check_path(folder: epath.Path) -> None:
    """TensorStore would take a backslash for a slash, and write in another folder."""
    if "\\" in str(folder) or text_files.SURROGATE.search(str(folder)):
        raise InputError(
            f"checkpoints cannot lie in {folder}, since its path has a backslash or a byte that "
            "is not UTF-8. Give another --job_log_dir, or a link to this one."
        )


def point_at(key: str, kvstore: Spec) -> None:
    """Puts a folder's key into a spec from Orbax, which reads a URL and so ends it at ? or #."""
    for part in ("base", "manifest"):
        if part in kvstore:
            kvstore[part]["path"] = f"{key}/"


def join(folder: epath.Path) -> None:
    """Stores the joined index. One process does it, when all have written."""
    transaction = ts.Transaction(atomic=True)
    _joined(folder, ocp.type_handlers.get_ts_context(), transaction)
    transaction.commit_sync()


def open_whole(folder: epath.Path, context: ts.Context) -> ts.KvStore:
    """The index of all the arrays. Nothing is written."""
    if (folder / _JOINED).exists():
        return _open(folder, context)
    # A version 1 checkpoint has none if its path has brackets. This one is never committed.
    return _joined(folder, context, ts.Transaction(atomic=True))


def _joined(folder: epath.Path, context: ts.Context, transaction: ts.Transaction) -> ts.KvStore:
    whole = _open(folder, context, config=_CONFIG, assume_config=True).with_transaction(transaction)
    parts = [child for child in paths.children(folder) if child.name.startswith(_PROCESS)]
    opening = [ts.KvStore.open(_spec(part, context), context=context) for part in parts]
    copies = [part.result().experimental_copy_range_to(whole) for part in opening]
    for copy in copies:
        copy.result()
    return whole


def _open(folder: epath.Path, context: ts.Context, **options: Json) -> ts.KvStore:
    return ts.KvStore.open(_spec(folder, context) | options, context=context).result()


def _spec(folder: epath.Path, context: ts.Context) -> Spec:
    """Orbax chooses the driver and its tuning, for any one array."""
    info = ocp.type_handlers.ParamInfo(name="any", parent_dir=folder, ts_context=context)
    kvstore: Spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)["kvstore"]
    point_at(paths.key_of(folder), kvstore)
    return kvstore | {"path": ""}

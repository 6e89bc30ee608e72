"""What the trainer gives a block, and what it takes from it besides `x`."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from paxlite.data.batch import Batch
from paxlite.errors import InputError
from paxlite.hardware.sharding import STREAM, constrain
from paxlite.layers import lora
from paxlite.layers.sown import LOADS, LOSSES, METRICS, Sown
from paxlite.layers.stack import ROW_STREAM, Call
from paxlite.trees import Tree, Weights

# Float32 sums over some of a batch, by their names in the log, such as `losses/balance`.
Sums = dict[str, jax.Array]

_NAME = re.compile(r"[\w.\-/ ]{1,100}")


@dataclasses.dataclass(frozen=True)
class ModelCall(Call):
    """A call to the layers of a `LanguageModel`. Its `kwargs` are on offer to each block."""

    lora_scale: float = 1.0

    @classmethod
    def of(
        cls,
        batch: Batch,
        first_row: int | jax.Array = 0,
        key: jax.Array | None = None,
        lora_scale: float = 1.0,
    ) -> "ModelCall":
        """For `batch`, which starts at `first_row` of the whole batch.

        `key` is the step's dropout key. Without it the layers are deterministic.
        """
        offered = {
            "segment_ids": batch.segment_ids,
            "positions": batch.positions,
            "rows": first_row + jnp.arange(len(batch.tokens)),
            "deterministic": key is None,
        }
        if key is None:
            return cls(kwargs=offered, lora_scale=lora_scale)
        row_key, stock_key = jax.random.split(key)
        rngs = {ROW_STREAM: row_key, "dropout": jax.random.fold_in(stock_key, first_row)}
        return cls(kwargs=offered, rngs=rngs, lora_scale=lora_scale)

    def placed(self, x: jax.Array) -> jax.Array:
        return constrain(x, *STREAM)

    def given(self, weights: Weights) -> Weights:
        return lora.scaled(weights, self.lora_scale)

    def keywords(self, block: nn.Module) -> Mapping[str, Tree]:
        """Those that it declares. `**kwargs` gets all but `layer`, which it may not pass on."""
        declared = inspect.signature(block.__call__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in declared.values())
        given = {name: v for name, v in self.kwargs.items() if takes_any or name in declared}
        return given | {"layer": jnp.int32(self.layer)} if "layer" in declared else given

    def kept(self, block: nn.Module, written: Mapping[str, Tree], x: jax.Array) -> Sown:
        """For each name, one value at each position. A layer's losses of one name add up.

        Under `LOADS` are its routers' counts for each row, by the router's name.
        """
        found = collections.defaultdict[str, list[jax.Array]](list)
        for collection in (LOSSES, METRICS):
            for path, values in traverse_util.flatten_dict(written.get(collection, {})).items():
                name = _checked_name(block, collection, path[-1])
                for value in values if isinstance(values, tuple) else [values]:
                    found[name].append(_at_each_position(block, name, value, x.shape[:2]))
        combine = lambda name: jnp.sum if is_loss(name) else jnp.mean
        values = {name: combine(name)(jnp.stack(each), axis=0) for name, each in found.items()}
        by_router = traverse_util.flatten_dict(written.get(LOADS, {}))
        return values | {LOADS: {".".join(path[:-1]): sum(c) for path, c in by_router.items()}}


def is_loss(name: str) -> bool:
    """Whether the sum of this name is added to what is minimised."""
    return name.startswith(f"{LOSSES}/")


def sown_arrays(values: Sown) -> list[tuple[str, jax.Array]]:
    """What some layers have kept, by name. A name comes once for each block that sows it."""
    by_block = jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, dict))
    return [(name, array) for kept in by_block for name, array in kept.items() if name != LOADS]


def sums_of(values: Sown, batch: Batch) -> Sums:
    """What some layers have kept, summed over them and over the positions that are not padding."""
    sums: Sums = {}
    # Else the backward pass would keep a mask, and zeros that no device shares, for every layer.
    total = jax.checkpoint(lambda array, ids: jnp.where(ids > 0, array, 0).sum(), prevent_cse=False)
    for name, by_layer_BT in sown_arrays(values):
        sums[name] = sums.get(name, 0) + total(by_layer_BT, batch.segment_ids)
    return sums


def _checked_name(block: nn.Module, collection: str, name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(
            f"{type(block).__name__} sows {name!r:.120} into {collection!r}. A name in the log has "
            "up to 100 letters, digits, spaces and any of `_.-/`: rename it.",
            "BLOCK",
        )
    return f"{collection}/{name}"


def _at_each_position(
    block: nn.Module, name: str, value: Sown, shape: tuple[int, ...]
) -> jax.Array:
    try:
        return jnp.broadcast_to(value, shape).astype(jnp.float32)
    except (ValueError, TypeError):
        found = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise InputError(
            f"{type(block).__name__} sows {name} as {found}, which does not broadcast to "
            f"[rows, positions], here {list(shape)}. Sow an array with a value for each position, "
            "such as `value.mean(axis=-1)`, or for each row, as `value[:, None]`, or a scalar. "
            "A scan or a Repeat within the block adds an axis: write that loop in Python.",
            "BLOCK",
        ) from None

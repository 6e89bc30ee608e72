"""Quantized weights. We read one kind: float8 with a scale for each block, as in DeepSeek V3."""

from typing import NamedTuple

import numpy as np

from paxlite.checkpoints.pieces import Index
from paxlite.errors import InputError
from paxlite.huggingface.fields import Config, is_count

FIELD = "quantization_config"
SCALES = "_scale_inv"  # After a matrix's name. Whatever this suggests, they multiply it.


class Blocks(NamedTuple):
    """The size of a block. The last of a matrix may be cut short."""

    rows: int
    columns: int

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-size // block) for size, block in zip(shape, self, strict=True))

    def restored(self, matrix: np.ndarray, scales: np.ndarray, where: Index) -> np.ndarray:
        """A part of the matrix that was quantized, in float32."""
        axes = zip(matrix.shape, where, self, strict=True)
        rows, columns = (np.arange(size)[part] // block for size, part, block in axes)
        return matrix[where].astype(np.float32) * scales.astype(np.float32)[rows][:, columns]


def blocks_of(config: Config) -> Blocks | None:
    """None if the weights are not quantized. Any other kind is refused."""
    given = config.get(FIELD)
    if given is None:
        return None
    settings = given if isinstance(given, dict) else {}
    size = settings.get("weight_block_size")
    has_blocks = isinstance(size, list) and len(size) == 2 and all(map(is_count, size))
    if settings.get("quant_method") == "fp8" and has_blocks:
        return Blocks(*settings["weight_block_size"])
    raise InputError(
        f"its weights are quantized, with the quant_method {settings.get('quant_method')!r:.200}. "
        "paxlite reads only 'fp8' with a weight_block_size. Give a copy of the model in that form, "
        "or in bfloat16, float16 or float32."
    )

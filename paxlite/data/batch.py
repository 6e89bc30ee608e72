"""What the data hands to the model."""

from typing import Any, NamedTuple

import numpy as np

Array = Any  # NumPy's on the host, and JAX's on the devices. The data needs no JAX.


class Batch(NamedTuple):
    """Rows of tokens. Each field is an array of shape `[rows, positions]`."""

    tokens: Array
    targets: Array  # The token that follows each.
    counted: Array  # Whether that target counts in the loss.
    segment_ids: Array  # Which document of the row each token is from, from 1; 0 is padding.
    positions: Array  # From 0 in each segment.

    @property
    def real_positions(self) -> Array:
        """How many are not padding."""
        return (self.segment_ids > 0).sum()

    @property
    def prompt_tokens(self) -> Array:
        """How many targets go on with their document, but do not count."""
        own, following = self.segment_ids[..., :-1], self.segment_ids[..., 1:]
        return ((own > 0) & (own == following) & ~self.counted[..., :-1]).sum()

    @classmethod
    def blank(cls, rows: int, length: int) -> "Batch":
        """Padding alone, in a view that takes no memory."""
        zeros, no = (np.broadcast_to(value, (rows, length)) for value in (np.int32(0), False))
        return cls(zeros, zeros, no, zeros, zeros)

    @classmethod
    def random(cls, rows: int, length: int, vocab_size: int, documents: int) -> "Batch":
        """Always the same tokens, all counted, as this many documents in each row."""
        tokens = np.random.default_rng(0).integers(vocab_size, size=(rows, length + 1), dtype="i4")
        earlier, positions = np.divmod(np.arange(length, dtype="i4"), -(-length // documents))
        in_each_row = (np.broadcast_to(x, (rows, length)) for x in (True, earlier + 1, positions))
        return cls(tokens[:, :-1], tokens[:, 1:], *in_each_row)

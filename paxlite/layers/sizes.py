"""How long an axis can be."""

from typing import Annotated

from paxlite.errors import Range

LARGEST = 2**31 - 1  # Positions, rows and tokens are indexed in 32 bits.
Size = Annotated[int, Range(f"from 1 to {LARGEST}", 1, LARGEST)]

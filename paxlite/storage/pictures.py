"""Makes and saves the figures of `plan` and `report`, with no screen."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from paxlite.errors import InputError
from paxlite.storage import paths

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextlib.contextmanager
def figure(path: str, width: float, height: float) -> Iterator["Figure"]:
    """A figure of this many inches, which is saved in the format that `path` ends in."""
    import matplotlib
    from matplotlib.figure import Figure

    # Names come from the user, and a dollar sign in one is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        drawn = Figure((width, height), dpi=110, layout="constrained")
        yield drawn
        with paths.storage_errors(f"write {path}", "Give another path.", InputError):
            Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
            drawn.savefig(Path(path).expanduser())

"""The folder of an export, which appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from paxlite.errors import InputError
from paxlite.storage import paths

_FREE_SOME = "Nothing was kept. Make room on that disk, or give another --output_dir."


def checked(output_dir: str) -> Path:
    target = Path(os.path.realpath(os.path.expanduser(output_dir)))
    with _path_errors(target):
        is_taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
    if "://" in output_dir or is_taken:
        raise InputError(f"--output_dir is {output_dir}. Give a local folder that is new or empty.")
    if os.path.ismount(target):
        raise InputError(
            f"--output_dir is {output_dir}, a mount point, which a finished export cannot be moved "
            "onto. Give a folder inside it."
        )
    return target


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """An empty folder, which becomes `target` unless there is an error."""
    with contextlib.ExitStack() as cleanup:
        with _path_errors(target):
            existing = next(parent for parent in target.parents if parent.exists())
            beside = tempfile.TemporaryDirectory(dir=existing, prefix=".export-")
            # The names that are still to be made are tried now, and not after the work.
            folder = Path(cleanup.enter_context(beside), target.relative_to(existing))
            folder.mkdir(parents=True)
        with paths.storage_errors(f"write {target}", _FREE_SOME):
            yield folder
            for file in folder.rglob("*"):
                paths.flush(file)  # A network disk may say only now that it is full.
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.replace(target)


def _path_errors(target: Path) -> contextlib.AbstractContextManager[None]:
    return paths.storage_errors(f"write {target}", "Give another --output_dir.", InputError)

"""Paths that may lie on a disk or in a Google Cloud Storage bucket."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from etils import epath

from paxlite.errors import InputError, RunError, gist


def resolve(given: str) -> epath.Path:
    """`given` as an absolute path, which Orbax needs."""
    if given.startswith("gs://"):
        import fsspec

        # Another process changes what a listing shows, so a cached one would be wrong.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
        return epath.Path(given)
    if "://" in given:
        raise InputError(f"{given} is neither a folder nor a gs:// path. Mount it, or use those.")
    return epath.Path(os.path.abspath(os.path.expanduser(given)))


def is_remote(path: os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def children(folder: epath.Path) -> list[epath.Path]:
    try:
        return sorted(child for child in folder.iterdir() if child != folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def free_bytes(path: epath.Path) -> int | None:
    """On the disk that `path` lies on, or will. None for a bucket."""
    if is_remote(path):
        return None
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def write_atomically(path: epath.Path, data: bytes) -> None:
    """After a crash or a power cut, `path` holds the old bytes or the new ones."""
    if is_remote(path):
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def flush(path: os.PathLike[str]) -> None:
    """Waits until a local file, or a folder's list of files, is on the disk."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def storage_errors(doing: str, advice: str, kind: type[Exception] = RunError) -> Iterator[None]:
    """Reports a failure of storage as one message. Each library has exceptions of its own."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise kind(f"cannot {doing}: {gist(error)}. {advice}".strip()) from error

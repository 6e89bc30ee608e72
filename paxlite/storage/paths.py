"""Paths that may lie on a disk or in a Google Cloud Storage bucket.

A path is never a pattern. `epath` takes it for one when it globs, and in a bucket, when it removes
or renames. So those go through `children`, `remove` and `move`.
"""

import contextlib
import errno
import glob
import logging
import os
import shutil
from collections.abc import Iterator

import fsspec
from etils import epath

from paxlite.errors import InputError, RunError, StorageError, errno_of, gist


def resolve(given: str) -> epath.Path:
    """`given` as an absolute path, which Orbax needs."""
    if given.startswith("gs://"):
        # Another process changes what a listing shows, so a cached one would be wrong.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback, then raises.
        return epath.Path(given)
    if "://" in given:
        raise InputError(f"{given} is neither a folder nor a gs:// path. Mount it, or use those.")
    return epath.Path(os.path.abspath(os.path.expanduser(given)))


def is_remote(path: os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def key_of(path: epath.Path) -> str:
    """Its name within its bucket, or on the disk."""
    text = os.fspath(path)
    return text.removeprefix("gs://").partition("/")[2] if is_remote(path) else text


def children(folder: epath.Path) -> list[epath.Path]:
    try:
        return sorted(child for child in folder.iterdir() if child != folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: epath.Path) -> None:
    """Removes a file, a link, or a folder with all that is in it, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            fsspec.filesystem("gcs").rm(glob.escape(os.fspath(path)), recursive=True)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def move(folder: epath.Path, target: epath.Path) -> None:
    """In a bucket, nothing is removed until all is copied."""
    if not is_remote(folder):
        folder.rename(target)
        return
    bucket, source = fsspec.filesystem("gcs"), os.fspath(folder).removeprefix("gs://")
    for file in bucket.find(source):
        bucket.cp_file(file, f"{target}{file.removeprefix(source)}")
    remove(folder)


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
    try:
        partial.write_bytes(data)
        flush(partial)
        partial.replace(path)
    finally:
        remove(partial)
    flush(path.parent)


def flush(path: os.PathLike[str]) -> None:
    """Waits until a local file, or a folder's list of files, is on the disk."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_full(error: BaseException) -> bool:
    return errno_of(error) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def storage_errors(doing: str, advice: str, kind: type[Exception] = StorageError) -> Iterator[None]:
    """Reports a failure of storage as one message. Each library has exceptions of its own.

    A full disk is never the fault of the input, whatever `kind` is.
    """
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        kind = StorageError if is_full(error) else kind
        raise kind(f"cannot {doing}: {gist(error)}. {advice}".strip()) from error

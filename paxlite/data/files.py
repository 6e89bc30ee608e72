"""Finds the files that a setting names."""

import glob
import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from paxlite.data import kinds, not_data, tfds
from paxlite.errors import InputError

logger = logging.getLogger(__name__)

_NAMES = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev", "eval"},
    "test": {"test"},
}


def find(
    patterns: str | Sequence[str], macro: str, data_format: kinds.Format | None = None
) -> list[Path]:
    """The files of each path, folder or glob in turn, sorted by name, each once."""
    found: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = _matches(pattern, macro)
        files = [file for match in matches for file in _data_in(match, macro)]
        if files != [Path(os.path.expanduser(pattern))]:  # A file that is named is meant.
            files = not_data.leave_out(files, data_format)
        if not files:
            where = "" if os.path.isabs(pattern) else f" in {Path.cwd()}"
            raise InputError(
                f"{macro} names {pattern!r}, which matches no file{where}. "
                "Give a file, a folder that has files, or a glob.",
                macro,
            )
        # Megatron's two files are one corpus, known by its .bin.
        files = [file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files]
        found += (file.absolute() for file in files)
    return _each_once(list(dict.fromkeys(found)))


def folder_split(
    folder: str, split: Literal["train", "validation"], data_format: kinds.Format | None = None
) -> list[str] | None:
    """The files below `folder` that are named for `split`, or that lie in a folder that is.

    Where none is named for training, all but those for validation are for training.
    """
    root = Path(folder).expanduser()
    files = list(_files_in(root)) if root.is_dir() else []
    if not files:
        raise InputError(f"{folder!r} is not a folder that has files. Give the data's folder.")
    shards, others = tfds.divide(files)
    chosen = _split(root, not_data.leave_out(sorted(shards + others), data_format), split)
    if not chosen and split == "train":
        raise InputError(
            f"all the files in {folder!r} are named for validation. Add some to train on."
        )
    return list(map(str, chosen)) or None


def _matches(pattern: str, macro: str) -> list[Path]:
    if "://" in pattern:
        raise InputError(
            f"{macro} names {pattern}, but data is read from the file system. "
            "Mount or copy it, and give that path.",
            macro,
        )
    path = os.path.expanduser(pattern)
    for exact in (path, f"{path}.idx"):  # Megatron's users name a corpus without its suffix.
        if os.path.exists(exact):
            return [Path(exact)]
    root = os.sep if os.path.isabs(path) else ""
    return [Path(match) for match in sorted(_expand(root, path.removeprefix(root).split(os.sep)))]


def _expand(folder: str, parts: Sequence[str]) -> list[str]:
    """As a glob does, but a name that exists is taken literally, whatever characters it has."""
    if not parts:
        return [folder]
    if parts[0] == "**":
        return glob.glob(os.path.join(glob.escape(folder), *parts), recursive=True)
    if os.path.lexists(literal := os.path.join(folder, parts[0])):
        return _expand(literal, parts[1:])
    names = glob.glob(parts[0], root_dir=folder or None)
    return [match for name in names for match in _expand(os.path.join(folder, name), parts[1:])]


def _each_once(files: list[Path]) -> list[Path]:
    """Of a file's names, one that says its format is kept, and then its own before a link's."""
    kept: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: (kinds.of(file).is_text, file.is_symlink())):
        kept.setdefault(os.path.realpath(file), file)
    chosen = set(kept.values())
    not_data.say_left_out([f for f in files if f not in chosen], "second names of a file")
    packed = (file for file in files if file in chosen and file.suffix in kinds.PACKINGS)
    if twin := next((file for file in packed if file.with_suffix("") in chosen), None):
        logger.warning("%s is read, and so is its unpacked namesake. Is one a copy?", twin)
    return [file for file in files if file in chosen]


def _data_in(path: Path, macro: str) -> list[Path]:
    """The files below `path`. Of a folder that TFDS prepared, the shards of the macro's split."""
    shards, others = tfds.divide(list(_files_in(path)))
    return _split(path, shards, "validation" if macro == "EVAL_FILES" else "train") + others


def _split(root: Path, files: list[Path], split: str) -> list[Path]:
    splits = {file: _split_of(file, root) for file in files}
    if split == "train" and "train" not in splits.values():
        for folder in {file.parent for file in files if tfds.shard(file)}:
            if "train" in tfds.listed_splits(folder):
                raise InputError(
                    f"{folder / tfds.INFO} lists a train split, but its shards are missing. Fetch "
                    "them, or name the shards that are meant."
                )
        if tests := [file for file in files if splits[file] == "test"]:
            logger.warning("No file is named for training, so %s is trained on too.", tests[0])
        return [file for file in files if splits[file] != "validation"]
    if split == "train":
        rest = [file for file in files if splits[file] in (None, "test")]
        not_data.say_left_out(rest, "named for neither split")
    return [file for file in files if splits[file] == split]


def _split_of(file: Path, root: Path) -> str | None:
    """A folder with just a split's name decides. Or else the last word: `training_data/val.txt`."""
    name = str(file.relative_to(root)).lower()
    folders = list(Path(name).parent.parts)
    if shard := tfds.shard(file):  # The names of a data set and of its config say nothing.
        name = shard.split.lower()
        if shard.dataset in folders:
            folders = folders[: folders.index(shard.dataset)]
    words = [*re.findall("[a-z]+", name), *folders]
    named = [split for word in words for split, names in _NAMES.items() if word in names]
    return next(reversed(named), None)


def _files_in(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Hidden files and folders, such as .git and .DS_Store, are no part of a corpus."""
    if not path.is_dir():
        yield path
        return
    if (real := path.resolve()) in above:  # A link to a folder that it lies in.
        return
    try:
        children = sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"{path}: cannot list it: {error.strerror}.") from error
    for child in children:
        if not child.name.startswith("."):
            yield from _files_in(child, (*above, real))


def python_library(held_out: bool = False) -> list[str]:
    """Real text that every machine has: the standard library's modules, or every 20th, held out."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [str(path) for i, path in enumerate(modules) if (i % 20 == 19) == held_out]

"""A folder that TFDS prepared: DATASET/[CONFIG/]VERSION/, with shards and a `dataset_info.json`."""

import collections
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paxlite.data import not_data
from paxlite.errors import InputError, blamed_on_file

INFO = "dataset_info.json"
_SHARD = re.compile(
    r"(?P<dataset>[^-]+)-(?P<split>[\w-]+)\.(?P<format>\w+)-(?P<number>\d+)-of-(?P<count>\d+)"
)
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_UNFINISHED = re.compile(r"incomplete\.\w+_\d+\.\d+\.\d+|\d+\.\d+\.\d+\.incomplete\w*")


class Shard(NamedTuple):
    dataset: str
    split: str
    format: str
    number: int
    of: int


class _Info(NamedTuple):
    format: str | None
    records: dict[str, list[int]]  # By split, those of each shard.


def shard(file: Path) -> Shard | None:
    """What its name says, if it is a shard in a prepared folder."""
    found = _SHARD.fullmatch(file.name)
    if not found or not file.with_name(INFO).exists():
        return None
    dataset, split, file_format, number, count = found.groups()
    return Shard(dataset, split, file_format, int(number), int(count))


def divide(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The shards that TFDS would read, and the files that are none of its business."""
    unfinished = [file for file in files if _UNFINISHED.fullmatch(file.parent.name)]
    not_data.say_left_out(sorted({file.parent for file in unfinished}), "unfinished")
    files = [file for file in files if not _UNFINISHED.fullmatch(file.parent.name)]

    described = {file.parent for file in files if file.name == INFO}
    shards = {f: found for f in files if f.parent in described and (found := shard(f))}
    folders = {file.parent for file in shards}
    downloads = {above / "downloads" for folder in folders for above in folder.parents}
    others = [f for f in files if f.parent not in folders and downloads.isdisjoint(f.parents)]

    outdated = _outdated(folders)
    not_data.say_left_out(sorted(outdated), "older versions")
    shards = _in_one_format({f: s for f, s in shards.items() if f.parent not in outdated})
    _check_whole(shards)
    return list(shards), others


def listed_splits(folder: Path) -> list[str]:
    return list(_info(folder).records)


def listed_records(file: Path) -> int | None:
    """How many records the folder's description gives the file, if it has one."""
    found = shard(file)
    records = found and _info(file.parent).records.get(found.split)
    if not found or not records:
        return None
    if len(records) != found.of or found.number >= found.of:
        raise InputError(
            f"{file.with_name(INFO)} gives {found.split} {len(records)} shards, so {file.name} is "
            "not one of them. Remove the file, or prepare the data set again."
        )
    return records[found.number]


def _outdated(folders: set[Path]) -> set[Path]:
    versions = {f: [*map(int, f.name.split("."))] for f in folders if _VERSION.fullmatch(f.name)}
    newest = {folder.parent: folder for folder in sorted(versions, key=versions.__getitem__)}
    return versions.keys() - set(newest.values())


def _in_one_format(shards: dict[Path, Shard]) -> dict[Path, Shard]:
    """A data set that was converted holds each record in both formats."""
    formats = collections.defaultdict(set)
    for file, found in shards.items():
        formats[file.parent].add(found.format)
    chosen = {}
    for folder, present in formats.items():
        own = _info(folder).format
        chosen[folder] = own if own in present else min(present)
    copies = [file for file, found in shards.items() if found.format != chosen[file.parent]]
    not_data.say_left_out(copies, "copies in another format")
    return {file: found for file, found in shards.items() if found.format == chosen[file.parent]}


def _check_whole(shards: dict[Path, Shard]) -> None:
    counts = collections.Counter(
        (file.with_name(f"{s.dataset}-{s.split}.{s.format}"), s.of) for file, s in shards.items()
    )
    for (name, wanted), count in counts.items():
        if count != wanted:
            raise InputError(f"{name} has {count} of its {wanted} shards. Fetch the rest.")


def _info(folder: Path) -> _Info:
    with blamed_on_file(folder / INFO):
        return _parsed((folder / INFO).read_bytes().strip() or b"{}")


@functools.lru_cache(maxsize=4)  # Each of a thousand shards asks.
def _parsed(content: bytes) -> _Info:
    info = json.loads(content)
    splits = info.get("splits", [])
    records = {each["name"]: list(map(int, each.get("shardLengths", []))) for each in splits}
    return _Info(info.get("fileFormat"), records)

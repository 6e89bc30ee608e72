"""Finds a Hugging Face model's files: in a folder, or by its name on the Hub."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from paxlite.errors import InputError, gist, suggestion

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_RUNS = "runs"  # Where a run goes by default.


def is_name(given: str) -> bool:
    """Whether it can be meant as a name, such as `owner/model`. What is on the disk comes first."""
    if not _has_the_form_of_a_name(given) or os.path.lexists(given):
        return False
    return not _starts_in_a_folder(given) or _is_downloaded(given)


def folder(given: str, files: Sequence[str], *macros: str) -> Path:
    """A folder with those of the model's `files` that exist. Nothing else is downloaded.

    A name that ends with a slash stands for all the files in that folder.
    """
    if not is_name(given):
        return Path(os.path.expanduser(given)).absolute()
    import huggingface_hub

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(huggingface_hub.snapshot_download(given, allow_patterns=patterns))
    except Exception as error:  # The Hub's client has many kinds, and so has its HTTP library.
        raise InputError(
            f"{absence(given)} If it is a model's name, the Hugging Face Hub does not give it: "
            f"{gist(error)} Check the name; for a gated model, run `hf auth login`.",
            *macros,
        ) from error


def check_exists(given: str, *macros: str) -> None:
    """Refuses a local path with nothing at it. A name and a bucket are not looked at."""
    if "://" in given or is_name(given) or os.path.exists(os.path.expanduser(given)):
        return
    message = absence(given)
    if _has_the_form_of_a_name(given) and os.path.dirname(given) != _RUNS:
        message += f" If it is a published model's name, run `hf download {given}` first."
    raise InputError(message, *macros)


def absence(given: str) -> str:
    """Says that there is nothing at a path, and what it may be a slip for."""
    path = Path(os.path.expanduser(given))
    others = []
    with contextlib.suppress(OSError):
        others = [name for name in os.listdir(path.parent) if name != path.name]
    return (
        f"there is no {given} on the disk: no such folder or file in {path.absolute().parent}."
        + suggestion(path.name, others)
    )


def _has_the_form_of_a_name(given: str) -> bool:
    return bool(_NAME.fullmatch(given)) and not given.endswith((".json", ".model"))


def _starts_in_a_folder(given: str) -> bool:
    owner = os.path.dirname(given)
    return owner == _RUNS or os.path.isdir(owner)


def _is_downloaded(name: str) -> bool:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir()

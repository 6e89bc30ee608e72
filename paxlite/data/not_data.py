"""The files that come with a data set but are not data. They are known by their names."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from paxlite.data import kinds, tokenizers

logger = logging.getLogger(__name__)

_OF_TOKENIZERS = (*tokenizers.FILES, *tokenizers.SIDE_FILES)
# These look like rows or tokens, so they are left out of any folder.
_DESCRIPTION = re.compile(
    r"(dataset_infos?|dataset_dict|meta|metadata|info|index|stats|statistics|state|features"
    r"|manifest|schema|croissant|.*_index|.*\.meta|.*\.metadata)\.json"
    r"|(metadata|manifest|checksums)\.[ct]sv"
)
_SAMPLE_INDEX = re.compile(  # Megatron and NeMo keep their shuffles beside the corpus.
    r".*_(doc|sample|shuffle)_idx\.npy|.*_indexmap_.*\.npy|.*\.idx\.npy"
    r"|.*-(document|sample|shuffle|dataset|dataset_sample)_index\.npy"
)
# The rest could be part of a corpus of text, so they are left out only beside rows or tokens.
_NOTE = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|citation|changelog|authors|contributing"
    r"|code_of_conduct|datasheet|data(set)?_?card|manifest|checksums?|(md5|sha\d+)(sums?)?)"
    r"([._-].*)?|version|makefile|(requirements|urls|vocab)\.txt|meta\.pkl|nohup\.out"
    r"|thumbs\.db|desktop\.ini|_success|_metadata|_common_metadata|.*-description\.txt|.*~"
    r"|.*\.(bak|backup|orig|old|swp|tmp|part|partial|incomplete|crdownload|lock|dvc)"
    r"|.*\.((md5|sha\d+)(sum)?|crc|sig|asc|index|info|dsc|model|vocab|png|jpe?g|svg|pdf)"
)
_TOOLS = (".py", ".pyc", ".sh", ".r", ".ipynb", ".log", ".yaml", ".yml", ".toml", ".cfg", ".gin")


def leave_out(files: Sequence[Path], data_format: kinds.Format | None = None) -> list[Path]:
    """The data among the files of one folder or glob. The others are named in the log."""
    data = [file for file in files if not _poses_as_data(file, data_format)]
    unless_notes = [file for file in data if not _is_note(file)]
    rows = [file for file in unless_notes if not kinds.of(file, data_format).is_text]
    texts = [file for file in unless_notes if _is_text(file, data_format)]
    # A corpus of code has a few files of rows among its own, and stays whole.
    is_of_text = not rows or (len(texts) > 2 * len(rows) and _bytes(texts) > _bytes(rows))
    if not is_of_text:
        data = [file for file in unless_notes if kinds.of(file).suffix not in _TOOLS]
    if not data:  # A description that stands alone is taken at its word.
        data = [file for file in files if not is_sample_index(file)]
    kept = set(data)
    say_left_out([file for file in files if file not in kept], "not data")
    if rows and (texts := [file for file in data if _is_text(file, data_format)]):
        logger.warning("Beside rows or tokens, these are trained on as text: %s.", _listed(texts))
    return data


def say_left_out(files: Sequence[Path], why: str) -> None:
    if files:
        logger.info("Left out, as %s: %s.", why, _listed(files))


def is_sample_index(file: Path) -> bool:
    return bool(_SAMPLE_INDEX.fullmatch(file.name))


def _poses_as_data(file: Path, data_format: kinds.Format | None) -> bool:
    name = file.name.lower()
    if file.suffix == ".idx":  # It is Megatron's, unless it is the index of a file of rows.
        rows = file.with_suffix(""), file.with_suffix(".tfrecord")
        return any(not kinds.of(each).is_text and each.exists() for each in rows)
    if kinds.of(file, data_format).is_text:
        return False
    return name in _OF_TOKENIZERS or is_sample_index(file) or bool(_DESCRIPTION.fullmatch(name))


def _is_note(file: Path) -> bool:
    name = file.name.lower()
    is_named_so = name in _OF_TOKENIZERS or _NOTE.fullmatch(name) or file.parent.name == "LICENSES"
    return bool(is_named_so) and _is_text(file, None)


def _is_text(file: Path, data_format: kinds.Format | None) -> bool:
    return kinds.of(file, data_format).is_text and file.suffix != ".idx"


def _bytes(files: Sequence[Path]) -> int:
    return sum(os.path.getsize(file) for file in files if os.path.exists(file))


def _listed(files: Sequence[Path], limit: int = 20) -> str:
    more = f", and {len(files) - limit:,} more" if len(files) > limit else ""
    return ", ".join(map(str, files[:limit])) + more

"""The files that come with a data set but are not data. They are known by their names."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from paxlite.data import kinds, tokenizers

logger = logging.getLogger(__name__)

# These look like rows or tokens, so they are left out of any folder.
_DESCRIPTION = re.compile(
    r"(dataset_infos?|dataset_dict|meta|metadata|info|index|stats|statistics|state|features|config"
    r"|manifest|schema|croissant|vocab|added_tokens|.*_index|.*\.meta|.*\.metadata)\.json"
    r"|checksums\.tsv"
)
_SAMPLE_INDEX = re.compile(  # Megatron and NeMo keep their shuffles beside the corpus.
    r".*_(doc|sample|shuffle)_idx\.npy|.*_indexmap_.*\.npy|.*\.idx\.npy"
    r"|.*-(document|sample|shuffle|dataset|dataset_sample)_index\.npy"
)
# These could be part of a corpus of text, so they are left out only beside rows or tokens.
_BY_NAME = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|citation|changelog|authors|contributing"
    r"|dataset_?card|manifest|checksums?|(md5|sha\d+)sums?)([._-].*)?"
    r"|makefile|requirements\.txt|merges\.txt|vocab\.txt|meta\.pkl|thumbs\.db|desktop\.ini"
    r"|_success|_metadata|_common_metadata|.*-description\.txt|.*~"
)
_BY_SUFFIX = (
    *(".bak", ".backup", ".orig", ".old", ".swp"),
    *(".tmp", ".part", ".partial", ".incomplete", ".crdownload", ".lock"),
    *(".md5", ".sha1", ".sha256", ".sha512", ".crc", ".sig", ".asc", ".index", ".info", ".dsc"),
    *(".py", ".pyc", ".sh", ".ipynb", ".log", ".yaml", ".yml", ".toml", ".cfg", ".gin"),
    *(".png", ".jpg", ".jpeg", ".svg", ".pdf", ".model", ".vocab"),
)


def leave_out(files: Sequence[Path], data_format: kinds.Format | None = None) -> list[Path]:
    """The data among the files of one folder or glob. The others are named in the log."""
    data = [file for file in files if not _poses_as_data(file, data_format)]
    beside_rows = [file for file in data if not _is_about_data(file)]
    if any(not kinds.of(file, data_format).is_text for file in beside_rows):
        data = beside_rows
    if not data:  # A description that stands alone is taken at its word.
        data = [file for file in files if not is_sample_index(file)]
    kept = set(data)
    say_left_out([file for file in files if file not in kept], "not data")
    return data


def say_left_out(files: Sequence[Path], why: str, limit: int = 20) -> None:
    if files:
        more = f", and {len(files) - limit:,} more" if len(files) > limit else ""
        logger.info("Left out, as %s: %s%s.", why, ", ".join(map(str, files[:limit])), more)


def is_sample_index(file: Path) -> bool:
    return bool(_SAMPLE_INDEX.fullmatch(file.name))


def _poses_as_data(file: Path, data_format: kinds.Format | None) -> bool:
    name = file.name.lower()
    if file.suffix == ".idx":  # It is Megatron's, unless it is the index of a file of rows.
        rows = file.with_suffix(""), file.with_suffix(".tfrecord")
        return any(not kinds.of(each).is_text and each.exists() for each in rows)
    if kinds.of(file, data_format).is_text:
        return False
    is_tokenizers = name in (*tokenizers.FILES, *tokenizers.SIDE_FILES)
    return is_tokenizers or is_sample_index(file) or bool(_DESCRIPTION.fullmatch(name))


def _is_about_data(file: Path) -> bool:
    kind = kinds.of(file)
    if not kind.is_text or file.suffix == ".idx":
        return False
    name = file.name.lower()
    is_tokenizers = name in (*tokenizers.FILES, *tokenizers.SIDE_FILES)
    return is_tokenizers or kind.suffix in _BY_SUFFIX or bool(_BY_NAME.fullmatch(name))

"""What a file is. Its suffix says, or else `DATA_FORMAT`."""

import re
import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

from paxlite.errors import InputError

Format = Literal[
    "text", "jsonl", "json", "csv", "tsv", "plain_tsv", "parquet", "tfrecord", "array_record"
]
TokenFormat = Literal["npy", "megatron"]

PACKINGS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_BY_SUFFIX: dict[str, Format | TokenFormat] = {
    ".jsonl": "jsonl",
    ".jsonlines": "jsonl",
    ".jl": "jsonl",
    ".ndjson": "jsonl",
    ".ldjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
    ".array_record": "array_record",
    ".arrayrecord": "array_record",
    ".npy": "npy",
    ".bin": "megatron",
}
_OF_TEXT = ".md .rst .tex .html .xml .py .sh .c .h .cc .cpp .rs .go .java .js .ts"
_BY_SUFFIX |= dict.fromkeys(_OF_TEXT.split(), "text")
# These values of `DATA_FORMAT` are other ways to read files that do have a suffix.
_OVERRULES = {"text": ("jsonl", "json", "csv", "tsv"), "plain_tsv": ("tsv",)}

_AS_NPY = "Save the tokens with np.save('tokens.npy', array)."
_AS_PARQUET = (
    "Convert it to Parquet: datasets.Dataset.from_file(FILE).to_parquet('rows.parquet'), or for "
    "Feather, pandas.read_feather(FILE).to_parquet('rows.parquet')."
)
_UNREAD = {  # What each is, and the shortest way to something that is read.
    (".npz",): ("a NumPy archive", "Unzip it, and give the .npy file that holds the tokens."),
    (".arrow", ".feather"): ("an Arrow table", _AS_PARQUET),
    (".pt", ".pth", ".pkl", ".pickle"): ("a pickle", _AS_NPY),
    (".h5", ".hdf5"): ("an HDF5 file", _AS_NPY),
    (".xlsx", ".xls", ".ods"): ("a spreadsheet", "Save it as CSV, in UTF-8."),
    (".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4"): ("an archive", "Unpack it."),
    (".pdf", ".docx"): ("a formatted document", "Save its text as a .txt file."),
    (".riegeli",): ("a Riegeli file", "Have TFDS prepare it with file_format='array_record'."),
}


class Kind(NamedTuple):
    format: Format | TokenFormat | None  # None: nothing says, so it is text.
    packing: str | None
    suffix: str  # Under the packing.

    @property
    def is_tokens(self) -> bool:
        return self.format in ("npy", "megatron")

    @property
    def is_text(self) -> bool:
        return self.format in (None, "text")


def of(path: Path, data_format: Format | None = None) -> Kind:
    name, packing = Path(path.name.lower()), None
    if name.suffix in PACKINGS:
        name, packing = Path(name.stem), name.suffix
    name = Path(re.sub(r"-\d+-of-\d+$", "", name.name))
    if not packing and name.suffix in PACKINGS:  # The shard's number may come last.
        name, packing = Path(name.stem), name.suffix

    named = _BY_SUFFIX.get(name.suffix)
    if named is None or named in _OVERRULES.get(data_format or "", ()):
        return Kind(data_format, packing, name.suffix)
    return Kind(named, packing, name.suffix)


def check_is_read(path: Path, kind: Kind) -> None:
    for suffixes, (what, advice) in _UNREAD.items():
        if kind.suffix in suffixes and kind.format != "text" and not _is_portuguese(path, kind):
            raise InputError(f"{path} is {what}, which paxlite does not read. {advice}")
    if kind.packing and (kind.is_tokens or kind.format == "array_record"):
        raise InputError(f"{path} is read in place, so it cannot be packed. Unpack it.")


def _is_portuguese(path: Path, kind: Kind) -> bool:
    """Parallel corpora name each file for its language. PyTorch's files are zip archives."""
    return kind.suffix == ".pt" and not zipfile.is_zipfile(path)

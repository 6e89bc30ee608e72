"""A shard: one file's tokens, as a folder in the cache.

It holds `tokens.bin`, `ends.bin` (where each document ends) and `shard.json`. The shard of a file
that holds tokens already has no `tokens.bin`: it points at that file. That of a file with
examples also has `prompts.bin`: for each document, how many of its tokens are its prompt. A
conversation has many prompts, so a file with those has `uncounted.bin` too, with a byte for each
token.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paxlite.data.stored_arrays import StoredArray
from paxlite.data.token_files import TokenFile

FORMAT_VERSION = 3  # It is part of each shard's key, so one of another version is never opened.
# In place of a count of tokens, for the documents that are no examples.
NO_PROMPT, CONVERSATION = -1, -2


class Stretch(NamedTuple):
    tokens: np.ndarray
    ends: np.ndarray  # The places in them where a document ends.
    prompts: np.ndarray  # For each of those documents.
    uncounted: np.ndarray  # For each token, whether a conversation leaves it out of the loss.


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    tokens: StoredArray
    ends: StoredArray
    prompts: StoredArray | None
    uncounted: StoredArray | None
    num_examples: int
    num_conversations: int
    digest: str  # Of all its arrays.


def read(folder: Path) -> Shard | None:
    """The shard in `folder`, if there is a whole one."""
    try:
        record = json.loads((folder / "shard.json").read_bytes())
        file = folder / record["tokens_file"]  # It may be absolute.
        tokens = StoredArray.find(file, record["dtype"], record["num_tokens"], record["offset"])
        ends = StoredArray.find(folder / "ends.bin", "<i8", record["num_documents"])
        examples, conversations = record["num_examples"], record.get("num_conversations", 0)
        prompts = uncounted = None
        if examples or conversations:
            prompts = StoredArray.find(folder / "prompts.bin", "<i8", ends.size)
        if conversations:
            uncounted = StoredArray.find(folder / "uncounted.bin", "?", tokens.size)
        return Shard(tokens, ends, prompts, uncounted, examples, conversations, record["digest"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write(folder: Path, stretches: Iterable[Stretch], vocab_size: int) -> None:
    dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")
    count = examples = conversations = 0
    with (
        (folder / "tokens.bin").open("wb") as tokens_out,
        (folder / "ends.bin").open("wb") as ends_out,
        (folder / "prompts.bin").open("wb") as prompts_out,
        (folder / "uncounted.bin").open("wb") as uncounted_out,
    ):
        for tokens, ends, prompts, uncounted in stretches:
            tokens_out.write(tokens.astype(dtype).data)
            ends_out.write((count + ends).astype("<i8").data)
            prompts_out.write(prompts.astype("<i8").data)
            if uncounted.any():  # What is passed over reads as zeros, and takes no room.
                uncounted_out.seek(count)
                uncounted_out.write(uncounted.data)
            count += len(tokens)
            examples += int(np.count_nonzero(prompts >= 0))
            conversations += int(np.count_nonzero(prompts == CONVERSATION))
        uncounted_out.truncate(count if conversations else 0)
    if not conversations:
        (folder / "uncounted.bin").unlink()
    if not (examples or conversations):
        (folder / "prompts.bin").unlink()
    where = {"tokens_file": "tokens.bin", "offset": 0, "dtype": dtype.str, "num_tokens": count}
    _finish(folder, where, _sum_of(folder / "tokens.bin"), examples, conversations)


def write_pointer(folder: Path, path: Path, file: TokenFile, content: Iterable[bytes]) -> None:
    """Writes a shard whose tokens, `content`, stay in the file `path`."""
    with (folder / "ends.bin").open("wb") as ends_out:
        ends_out.writelines(ends.astype("<i8").data for ends in file.ends)
    token_sum = hashlib.sha256()
    for data in content:
        token_sum.update(data)
    where = {"tokens_file": str(path), "offset": file.offset, "dtype": file.dtype.str}
    _finish(folder, where | {"num_tokens": file.num_tokens}, token_sum.digest())


def _finish(
    folder: Path,
    tokens: Mapping[str, object],
    token_sum: bytes,
    examples: int = 0,
    conversations: int = 0,
) -> None:
    ends = folder / "ends.bin"
    others = (ends, folder / "prompts.bin", folder / "uncounted.bin")
    sums = token_sum + b"".join(_sum_of(file) for file in others if file.exists())
    record = {
        **tokens,
        "num_documents": ends.stat().st_size // 8,
        "num_examples": examples,
        "num_conversations": conversations,
        "digest": hashlib.sha256(sums).hexdigest(),
    }
    (folder / "shard.json").write_text(json.dumps(record))


def _sum_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()

"""`paxlite preview`: the first rows that a run trains on, as text, with what the loss counts."""

import re

import numpy as np

from paxlite.data.batch import Batch
from paxlite.data.tokenizers import HuggingFace
from paxlite.errors import InputError
from paxlite.jobs.job import Job

OPEN, CLOSE = "⟦", "⟧"
_NEXT_DOCUMENT = "\n---- the next document ----\n"
# A terminal would obey the first, and the marks must stay ours alone.
_ESCAPED = re.compile(f"[\0-\x08\x0b-\x1f\x7f-\x9f{OPEN}{CLOSE}]")


def run(job: Job, count: int) -> str:
    rows, shown = job.training_rows(), [f"The loss counts what is in {OPEN}{CLOSE}."]
    for index in range(count):
        row = rows.row(index)
        if (largest := row.targets.max()) >= job.tokenizer.vocab_size:
            raise InputError(
                f"row {index + 1} has the token {largest}, but the tokenizer has only "
                f"{job.tokenizer.vocab_size}. Set VOCAB_PATH to the one that made the tokens.",
                "VOCAB_PATH",
            )
        documents = [_marked(*each, job.chat.tokenizer) for each in _documents(row)]
        heading = (
            f"==== row {index + 1}: {row.counted.sum()} of {rows.length} positions count, and "
            f"{rows.length - row.real_positions} are padding ===="
        )
        shown.append(f"{heading}\n{_NEXT_DOCUMENT.join(documents)}")
    return "\n\n".join(shown)


def _documents(row: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each one's tokens, and whether each of those is a target that counts."""
    real = row.real_positions
    tokens = np.append(row.tokens[0], row.targets[:real])
    is_counted = np.append(False, row.counted[:real])
    starts = np.flatnonzero(np.diff(row.segment_ids[:real])) + 1
    return list(zip(np.split(tokens, starts), np.split(is_counted, starts), strict=True))


def _marked(tokens: np.ndarray, is_counted: np.ndarray, tokenizer: HuggingFace) -> str:
    """A token's text can depend on those before it, so each run is what it adds to theirs."""
    whole, parts, start = tokenizer.spelt(tokens.tolist()), [], 0
    for stop in [*(np.flatnonzero(np.diff(is_counted)) + 1), len(tokens)]:
        end = len(tokenizer.spelt(tokens[:stop].tolist()))
        text = _ESCAPED.sub(lambda found: ascii(found[0])[1:-1], whole[start:end])
        parts.append(f"{OPEN}{text}{CLOSE}" if is_counted[stop - 1] else text)
        start = end
    return "".join(parts)

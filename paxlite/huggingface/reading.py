"""A published model: the gin file for it, and its tensors as our weights."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paxlite.checkpoints.pieces import Piece, name_of
from paxlite.data import tokenizers
from paxlite.errors import InputError
from paxlite.huggingface import configs, to_gin
from paxlite.huggingface.family import HEAD_TABLE, Tensor
from paxlite.huggingface.fields import Config
from paxlite.storage import hub, paths

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # Constants, not weights.

_FINE_TUNING = """
# Fine-tuning that a laptop can do. Set TRAIN_FILES, and EVAL_FILES.
MAX_SEQ_LEN = {length}  # It was made for {context}.
BATCH_SIZE = 4
NUM_MICROBATCHES = 4
LEARNING_RATE = 5e-5
WEIGHT_DECAY = 0.0
WARMUP_STEPS = 10
DECAY_STEPS = 100
MAX_STEPS = 100
EVAL_INTERVAL_STEPS = 50
EVAL_STEPS = 8
CHECKPOINT_EVERY_N_STEPS = 50
CHECKPOINTS_TO_KEEP = 2"""


class _Stored(NamedTuple):
    file: str
    name: str
    shape: tuple[int, ...]
    dtype: str


def is_published(given: str) -> bool:
    return hub.is_name(given) or os.path.exists(os.path.expanduser(Path(given, CONFIG)))


class Published:
    def __init__(self, given: str, *macros: str) -> None:
        """`given` is a folder or a name. Only its config is read so far."""
        self.given, self._macros = given, macros
        hub.check_exists(given, *macros)
        self.folder = hub.folder(given, [CONFIG, INDEX, GENERATION_CONFIG], *macros)
        whole = self._json(CONFIG)
        try:
            self.family, self.architecture = configs.read(whole)
        except InputError as error:
            raise InputError(f"{self.given}/{CONFIG}: {error}", *macros) from error
        self.config, self._multimodal = configs.of_text(whole), configs.multimodal(whole)

    def as_gin(self) -> str:
        place = self.given if hub.is_name(self.given) else str(self.folder)
        lines = [*to_gin.lines(self.architecture), "", f"INIT_FROM = {place!r}"]
        if tokenizers.file_of(place).exists():
            lines.append(f"VOCAB_PATH = {place!r}")
        else:
            logger.warning("%s has none of %s. Set VOCAB_PATH.", place, ", ".join(tokenizers.FILES))
        context = self.architecture.context
        return "\n".join([*lines, _FINE_TUNING.format(length=min(256, context), context=context)])

    @property
    def generation_config(self) -> Config:
        """Early models keep it in their config."""
        if (self.folder / GENERATION_CONFIG).exists():
            return self._json(GENERATION_CONFIG)
        names = (*configs.GENERATION, *configs.TOKEN_IDS)
        return {name: self.config[name] for name in names if self.config.get(name) is not None}

    @functools.cached_property
    def dtype(self) -> str:
        """That of its tensors, if they share one. They are downloaded and checked."""
        dtypes = {self._stored[self._own_name(t.name)].dtype for t in self._tensors}
        return _DTYPES[dtypes.pop()] if len(dtypes) == 1 else "float32"

    def fill(self, pieces: list[Piece], holders: int = 1) -> None:
        """Reads each piece into its `data`, and no more of the tensor than that."""
        for piece in pieces:
            tensor, part = self._by_weight.get(piece.path, (None, 0))
            if tensor is None or tensor.shape != piece.shape:
                has = f"{tensor.name} of shape {list(tensor.shape)}" if tensor else "nothing"
                raise self._error(
                    f"has {has} for {name_of(piece.path)} {list(piece.shape)}. "
                    "Use the shape that `paxlite import` gives."
                )
            bounds = [w.indices(size)[:2] for w, size in zip(piece.where, piece.shape, strict=True)]
            *rows, (low, high) = bounds
            offset = part * tensor.shape[-1]
            where = (*(slice(*row) for row in rows), slice(offset + low, offset + high))
            found = self._read(
                self._own_name(tensor.name), where[:: -1 if tensor.is_transposed else 1]
            )
            piece.data[...] = found.T if tensor.is_transposed else found

    @functools.cached_property
    def _by_weight(self) -> dict[tuple[str, ...], tuple[Tensor, int]]:
        return {path: (t, part) for t in self._tensors for part, path in enumerate(t.ours)}

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        """Those that the config calls for, once each is known to be there, and nothing else."""
        unused = {name for name in self._stored if not name.endswith(_BUFFERS)}
        tensors = []
        for tensor in self.family.tensors(self.architecture):
            if (name := self._own_name(tensor.name)) not in self._stored:
                raise self._error(f"lacks the tensor {tensor.name}. Fetch it again.")
            _, _, shape, dtype = self._stored[name]
            if shape != tensor.published_shape or dtype not in _DTYPES:
                raise self._error(
                    f"has {name} as {dtype}{list(shape)}, but its config calls for "
                    f"{list(tensor.published_shape)}, as one of {', '.join(_DTYPES)}."
                )
            unused.discard(name)
            tensors.append(tensor)
        if HEAD_TABLE in unused:  # Some files hold a tied table twice.
            both = (HEAD_TABLE, self.family.embedding_table)
            head, table = (self._read(self._own_name(name), slice(8)) for name in both)
            unused -= {HEAD_TABLE} if np.array_equal(head, table) else set()
        if unused:
            raise self._error(f"has the tensor {min(unused)}, which its config has no use for.")
        return tensors

    @functools.cached_property
    def _stored(self) -> dict[str, _Stored]:
        """The language model's tensors, by the names that it gives them when it is alone."""
        files = [WEIGHTS]
        if (self.folder / INDEX).exists() and not (self.folder / WEIGHTS).exists():
            with self._reading(INDEX):
                files = sorted(
                    {Path(file).name for file in self._json(INDEX)["weight_map"].values()}
                )
        self.folder = hub.folder(self.given, files, *self._macros)
        stored = []
        for file in files:
            with self._opened(file) as opened:
                slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                stored += [
                    _Stored(file, name, tuple(s.get_shape()), s.get_dtype())
                    for name, s in slices.items()
                ]
        outer = self._multimodal
        if not outer:
            return {tensor.name: tensor for tensor in stored}
        of_text = [tensor for tensor in stored if not tensor.name.startswith(outer.other_tensors)]
        logger.info(
            "Only the language model of %s is read. Its %d tensors for images are passed over, "
            "and an export will be a %s.",
            *(self.given, len(stored) - len(of_text), self.family.class_name),
        )
        return {outer.text_name(tensor.name): tensor for tensor in of_text}

    def _own_name(self, name: str) -> str:
        """A model that was saved without its head has no prefix. A tied table may be the head's."""
        is_tied = self.architecture.tied and name == self.family.embedding_table
        names = [name, name.removeprefix(self.family.prefix), *[HEAD_TABLE] * is_tied]
        return next((each for each in names if each in self._stored), name)

    def _read(self, name: str, where: Any) -> np.ndarray:
        stored = self._stored[name]
        with self._opened(stored.file) as opened:
            return opened.get_slice(stored.name)[where]

    @contextlib.contextmanager
    def _opened(self, file: str) -> Iterator[Any]:
        import safetensors

        if not (self.folder / file).exists():
            raise self._error(
                f"lacks {file}. Fetch it; pickled weights, such as .bin, are never read."
            )
        with self._reading(file), safetensors.safe_open(self.folder / file, "numpy") as opened:
            yield opened

    def _json(self, file: str) -> dict[str, Any]:
        with self._reading(file):
            return dict(json.loads((self.folder / file).read_bytes()))

    def _reading(self, file: str) -> contextlib.AbstractContextManager[None]:
        advice = "Give a Hugging Face model's name, or its whole folder."
        return paths.storage_errors(f"read {self.given}/{file}", advice, InputError)

    def _error(self, what: str) -> InputError:
        return InputError(f"{self.given} {what}", *self._macros)

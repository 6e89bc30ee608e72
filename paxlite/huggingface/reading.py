"""A published model: the gin file for it, and its tensors as our weights."""

import contextlib
import functools
import json
import logging
import os
import re
from pathlib import Path

import numpy as np

from paxlite.checkpoints.pieces import Index, Piece, name_of
from paxlite.data import tokenizers
from paxlite.errors import InputError
from paxlite.huggingface import configs, quantization, tensor_files, to_gin
from paxlite.huggingface.family import HEAD_TABLE, Tensor
from paxlite.huggingface.fields import Config
from paxlite.huggingface.quantization import SCALES
from paxlite.huggingface.tensor_files import DTYPES, FLOAT8, Stored
from paxlite.storage import hub, paths
from paxlite.storage.json_values import JsonObject

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG, ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"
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
CHECKPOINTS_TO_KEEP = 2
# NUM_EPOCHS = 3  # In place of MAX_STEPS and DECAY_STEPS.
# LORA_RANK = 16  # Adapters take a LEARNING_RATE about ten times as high."""


def is_published(given: str) -> bool:
    files = (os.path.expanduser(Path(given, name)) for name in (CONFIG, ADAPTER_CONFIG))
    return hub.is_name(given) or any(map(os.path.exists, files))


class Published:
    def __init__(self, given: str, *macros: str) -> None:
        """`given` is a folder or a name. Only its config is read so far."""
        self.given, self._macros = given, macros
        hub.check_exists(given, *macros)
        self.folder = hub.folder(given, [CONFIG, INDEX, GENERATION_CONFIG, ADAPTER_CONFIG], *macros)
        if (self.folder / ADAPTER_CONFIG).exists() and not (self.folder / CONFIG).exists():
            raise self._error(
                "holds a `peft` adapter, not a whole model. Give the run that trained it, or a "
                "model with the adapter merged in."
            )
        whole = self._json(CONFIG)
        try:
            self.family, self.architecture = configs.read(whole)
        except InputError as error:
            raise InputError(f"{self.given}/{CONFIG}: {error}", *macros) from error
        self.config, self.multimodal = configs.of_text(whole), configs.multimodal(whole)
        self._blocks = quantization.blocks_of(whole)

    @property
    def place(self) -> str:
        """Its name, or its folder from anywhere."""
        return self.given if hub.is_name(self.given) else str(self.folder)

    @property
    def revision(self) -> str | None:
        """Its commit on the Hub, for which the downloaded folder is named."""
        return self.folder.name if hub.is_name(self.given) else None

    def as_gin(self) -> str:
        place = self.place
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
        names = (name for t in self._tensors if not t.is_float32 for name in t.names)
        dtypes = {self._stored[self._own_name(name)].dtype for name in names}
        if FLOAT8 in dtypes:
            logger.info("The float8 weights of %s are multiplied by their scales.", self.given)
            return "bfloat16"
        return DTYPES[dtypes.pop()] if len(dtypes) == 1 else "float32"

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
            if tensor.is_by_expert:
                for name, data in zip(tensor.names[where[0]], piece.data, strict=True):
                    data[...] = self._as_ours(tensor, name, where[1:])
            else:
                piece.data[...] = self._as_ours(tensor, tensor.name, where)

    def _as_ours(self, tensor: Tensor, name: str, where: Index) -> np.ndarray:
        found = self._read(self._own_name(name), tensor.as_published(where))
        return found.mT if tensor.is_transposed else found

    @functools.cached_property
    def _by_weight(self) -> dict[tuple[str, ...], tuple[Tensor, int]]:
        return {path: (t, part) for t in self._tensors for part, path in enumerate(t.ours)}

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        """Those that the config calls for, once each is known to be there, and nothing else."""
        unused = {name for name in self._stored if not name.endswith(_BUFFERS)}
        unused -= self._prediction_tensors()
        is_joined = any(name.endswith(".experts.gate_up_proj") for name in unused)
        family = self.family.with_joined_experts() if is_joined else self.family
        tensors = []
        for tensor in family.tensors(self.architecture):
            for name in tensor.names:
                unused -= self._checked(name, tensor.published_shape)
            tensors.append(tensor)
        if HEAD_TABLE in unused:  # Some files hold a tied table twice.
            table = self._own_name(self.family.embedding_table)
            names = self._checked(HEAD_TABLE, self._stored[table].shape)
            first_rows = (slice(8), slice(None))
            if np.array_equal(self._read(HEAD_TABLE, first_rows), self._read(table, first_rows)):
                unused -= names
        if unused:
            raise self._error(f"has the tensor {min(unused)}, which its config has no use for.")
        return tensors

    def _checked(self, wanted: str, wanted_shape: tuple[int, ...]) -> set[str]:
        """The names under which that tensor is stored, and its scales if it has any."""
        if (name := self._own_name(wanted)) not in self._stored:
            raise self._error(f"lacks the tensor {wanted}. Fetch it again.")
        _, _, shape, dtype = self._stored[name]
        if self._blocks and dtype == FLOAT8 and shape == wanted_shape and len(shape) == 2:
            return {name} | self._checked(name + SCALES, self._blocks.scales_shape(shape))
        if shape != wanted_shape or dtype not in DTYPES:
            raise self._error(
                f"has {name} as {dtype}{list(shape)}, but its config calls for "
                f"{list(wanted_shape)}, as one of {', '.join(DTYPES)}."
            )
        return {name}

    def _prediction_tensors(self) -> set[str]:
        """Those of the layers that predict later tokens, which are numbered after the others."""
        a, found = self.architecture, set()
        for name in self._stored:
            layer = re.match(r"layers\.(\d+)\.", name.removeprefix(self.family.prefix))
            if layer and 0 <= int(layer[1]) - a.layers < a.prediction_layers:
                found.add(name)
        if found:
            logger.info(
                "The %d tensors of %s for multi-token prediction are passed over, and an export "
                "will not have them.",
                len(found),
                self.given,
            )
        return found

    @functools.cached_property
    def _stored(self) -> dict[str, Stored]:
        """The language model's tensors, by the names that it gives them when it is alone."""
        files = [WEIGHTS]
        if (self.folder / INDEX).exists() and not (self.folder / WEIGHTS).exists():
            with self._reading(INDEX):
                files = sorted(
                    {Path(file).name for file in self._json(INDEX)["weight_map"].values()}
                )
        self.folder = hub.folder(self.given, files, *self._macros)
        stored: dict[str, Stored] = {}
        for file in files:
            if not (self.folder / file).exists():
                raise self._error(
                    f"lacks {file}. Fetch it; pickled weights, such as .bin, are never read."
                )
            with self._reading(file):
                stored |= tensor_files.listed(self.folder / file)
        outer = self.multimodal
        if not outer:
            return stored
        of_text = [name for name in stored if not name.startswith(outer.other_tensors)]
        logger.info(
            "Only the language model of %s is read. Its %d tensors for images are passed over, "
            "and an export will be a %s.",
            self.given,
            len(stored) - len(of_text),
            self.family.class_name,
        )
        return {outer.text_name(name): stored[name] for name in of_text}

    def _own_name(self, name: str) -> str:
        """A model that was saved without its head has no prefix. A tied table may be the head's."""
        is_tied = self.architecture.tied and name == self.family.embedding_table
        names = [name, name.removeprefix(self.family.prefix)]
        if is_tied:
            names.append(HEAD_TABLE)
        return next((each for each in names if each in self._stored), name)

    def _read(self, name: str, where: Index) -> np.ndarray:
        stored = self._stored[name]
        with self._reading(stored.path.name):
            array = stored.mapped()
        if self._blocks and stored.dtype == FLOAT8:
            return self._blocks.restored(array, self._read(name + SCALES, ()), where)
        return array[where]

    def _json(self, file: str) -> JsonObject:
        with self._reading(file):
            return dict(json.loads((self.folder / file).read_bytes()))

    def _reading(self, file: str) -> contextlib.AbstractContextManager[None]:
        advice = "Give a Hugging Face model's name, or its whole folder."
        return paths.storage_errors(f"read {self.given}/{file}", advice, InputError)

    def _error(self, what: str) -> InputError:
        return InputError(f"{self.given} {what}", *self._macros)

"""`paxlite.json`: all that a checkpoint holds besides its arrays."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

from etils import epath

from paxlite.checkpoints import damage, identity
from paxlite.checkpoints.damage import DamagedError
from paxlite.checkpoints.origin import Origin
from paxlite.data.positions import Position
from paxlite.errors import InputError
from paxlite.experiment import Experiment
from paxlite.storage import paths
from paxlite.storage.json_values import JsonObject

FORMAT_VERSION = 2
FILE_NAME = "paxlite.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    config: str
    model: dict[str, str]
    examples: int = 0  # How many rows the run has consumed.
    sources: Sequence[Position] | None = ()  # How many came from where. None in version 1.
    data_fingerprint: str = ""
    tokenizer_as_it_is: bool = False  # As in version 1, and not as `transformers` rebuilds it.
    total_tokens: int | None = None  # As in the metrics. None where they were not counted.
    # As `Optimizer.expressions` gives them.
    expressions: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # By name: each stored array's shape, dtype and checksum.
    arrays: dict[str, JsonObject] = dataclasses.field(default_factory=dict)
    chat_template: str | None = None  # The text of the file that `CHAT_TEMPLATE` named.
    lora_scale: float | None = None  # Of its adapters, if it has any.
    base: Origin | None = None  # What they are for, if that came from `INIT_FROM`.

    @property
    def with_base(self) -> dict[str, JsonObject]:
        """`arrays`, and those that the checkpoint leaves out."""
        return self.arrays | self.base.arrays if self.base else self.arrays

    @classmethod
    def of(cls, step: int, config: str, experiment: Experiment) -> "Manifest":
        """With what a restore checks, and nothing yet of the data."""
        model, lora = identity.describe(experiment.model), experiment.model.lora
        expressions = experiment.optimizer.expressions
        return cls(
            step, config, model, expressions=expressions, lora_scale=lora.scale if lora else None
        )

    def write(self, folder: epath.Path) -> None:
        content = {"version": FORMAT_VERSION} | vars(self)
        content["sources"] = [dataclasses.asdict(position) for position in self.sources or ()]
        content["base"] = self.base and vars(self.base)
        text = json.dumps(content | {"sha256": _digest(content)})
        paths.write_atomically(folder / FILE_NAME, text.encode())

    @classmethod
    def read(cls, folder: epath.Path) -> "Manifest":
        with damage.reading(folder, f"its {FILE_NAME}"):
            stored = (folder / FILE_NAME).read_bytes()
        try:
            content = json.loads(stored)
        except ValueError as error:
            raise DamagedError(f"its {FILE_NAME} is not JSON: {error}.") from error
        if not isinstance(content, dict) or content.pop("sha256", None) != _digest(content):
            raise DamagedError(f"its {FILE_NAME} does not match its checksum.")
        if (version := content.pop("version")) > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {version}, but this paxlite reads up to version "
                f"{FORMAT_VERSION}. Upgrade paxlite."
            )
        if version == 1:
            return cls(**content, sources=None, tokenizer_as_it_is=True)
        sources = [Position(**fields) for fields in content.pop("sources")]
        base = content.pop("base", None)
        return cls(**content, sources=sources, base=base and Origin(**base))


def _digest(content: JsonObject) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

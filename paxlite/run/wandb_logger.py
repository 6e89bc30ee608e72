"""Logs to Weights & Biases, through its own client. That is the `wandb` extra."""

import ast
import dataclasses
import importlib.util
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Literal

from etils import epath

from paxlite.checkpoints import configs
from paxlite.errors import InputError, RunError
from paxlite.experiment import LoggerSpec
from paxlite.run.loggers import CLOSING_SECONDS
from paxlite.storage import paths

logger = logging.getLogger(__name__)

ID_FILE = "wandb_id.txt"


@dataclasses.dataclass
class WandbLogger:
    """A setting that is None is left to the client, and to its `WANDB_*` variables.

    Attributes:
        name: by default, the run folder's.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    tags: tuple[str, ...] | None = None
    mode: Literal["online", "offline", "disabled"] | None = None

    def begin_run(self, folder: epath.Path, config: str) -> None:
        import wandb

        settings = wandb.Settings(
            console="off",  # It would take over the streams that the progress bar draws on.
            silent=True,
            finish_timeout=CLOSING_SECONDS - 5,  # So that its own exit handler has none to await.
            finish_timeout_raises=True,
        )
        defaults = wandb.setup().settings
        is_online = (self.mode or defaults.mode) == "online"
        # `init` would ask for a key on the terminal, from this thread, under the progress bar.
        if is_online and not wandb.run and not wandb.login(prompt=False, verify=False):
            raise RunError("there is no API key; run `wandb login`, or set WANDB_API_KEY")
        has_own_folder = paths.is_remote(folder) or "WANDB_DIR" in os.environ
        self._run = wandb.init(
            project=self.project or defaults.project or "paxlite",
            entity=self.entity,
            name=self.name or defaults.run_name or folder.name,
            tags=self.tags,
            mode=self.mode,
            dir=None if has_own_folder else str(folder),
            id=_run_id(folder, defaults.run_id),
            resume="allow",
            reinit="create_new",  # A script's own run goes on beside this one.
            config=_settings_in(config),
            allow_val_change=True,
            settings=settings,
        )
        # The client's own step only goes up. It would drop the steps that follow a roll-back.
        self._run.define_metric("*", step_metric="step")
        if not self._run.disabled:
            logger.info("Weights & Biases: %s", self._run.url if is_online else "offline.")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


def check_installed(specs: Sequence[LoggerSpec]) -> None:
    """Only training needs the client, so any run's checkpoints can be evaluated and exported."""
    if any(spec.make.func is WandbLogger for spec in specs):
        found = importlib.util.find_spec("wandb")
        if not (found and found.origin):  # Its folder of logs, `wandb/`, is found with no origin.
            raise InputError(
                "LOGGERS has a WandbLogger, but wandb is not installed. Install paxlite with its "
                "extra, as in `pip install '.[wandb]'`, or set LOGGERS = [].",
                "LOGGERS",
            )


def _run_id(folder: epath.Path, wanted: str | None) -> str:
    """That of the folder's earlier attempts, so that they are all one run."""
    file = folder / ID_FILE
    if file.exists() and (stored := file.read_text().strip()):
        return stored
    new = wanted or uuid.uuid4().hex
    paths.write_atomically(file, f"{new}\n".encode())
    return new


def _settings_in(config: str) -> dict[str, object]:
    """Numbers stay numbers, for runs to be sorted by. The wiring of macros is left out."""
    settings: dict[str, object] = {}
    for name, text in configs.bindings(config).items():
        if "." in name and text.startswith("%"):
            continue
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):  # It has a reference or a macro.
            value = text
        settings[name] = value if isinstance(value, int | float | str | None) else text
    return settings

"""The past of a run's weights: its checkpoints, earlier runs, and perhaps a published model."""

import contextlib
import logging
from typing import NamedTuple

from paxlite.checkpoints import configs, store
from paxlite.checkpoints.damage import DamagedError
from paxlite.checkpoints.manifest import Manifest
from paxlite.errors import InputError
from paxlite.huggingface.reading import Published, is_published
from paxlite.run.run_folder import RunFolder
from paxlite.storage import hub, paths

logger = logging.getLogger(__name__)

_MOST_RUNS = 16  # A run may name itself, once it has a checkpoint.


class Ancestry(NamedTuple):
    longest_rows: int  # That any of the runs trained on. 0 if there are none.
    published: Published | None


def trace(init_from: str | None) -> Ancestry:
    longest = 0
    try:
        for _ in range(_MOST_RUNS):
            if not init_from:
                break
            hub.check_exists(init_from)
            if is_published(init_from):
                return Ancestry(longest, Published(init_from))
            config = _config_of(init_from)
            longest = max(longest, _row_length(config))
            earlier = configs.setting(config, "paxlite.Checkpointing.init_from")
            init_from = earlier if isinstance(earlier, str) else None
    except InputError as error:
        logger.warning("The config is written anew, since %s", error)
    return Ancestry(longest, None)


def nearest_manifest(run: str | None, init_from: str | None) -> Manifest | None:
    """That of the run's newest checkpoint, or with none, of the one that it starts from."""
    own = store.newest_manifest(RunFolder(run).checkpoints) if run else None
    if own or not init_from:
        return own
    with contextlib.suppress(DamagedError):  # Then it names a run folder, or a published model.
        return Manifest.read(paths.resolve(init_from))
    return store.newest_manifest(RunFolder(init_from).checkpoints)


def template_text(run: str, step: int | None, file: str) -> str | None:
    """What `file` held at that step, or at the newest, if it was the run's `CHAT_TEMPLATE`."""
    manifest = store.newest_manifest(RunFolder(run).checkpoints, up_to=step)
    if manifest and configs.setting(manifest.config, "paxlite.Data.chat_template") == file:
        return manifest.chat_template
    return None


def longest_rows(run: str, last_step: int) -> int:
    """The greatest `MAX_SEQ_LEN` of the checkpoints that a run still has, up to a step."""
    checkpoints = RunFolder(run).checkpoints
    longest = 0
    for step in store.steps_in(checkpoints):
        if step <= last_step:
            with contextlib.suppress(DamagedError):  # Or removed by now. Its weights are not used.
                longest = max(longest, _row_length(Manifest.read(checkpoints / str(step)).config))
    return longest


def _row_length(config: str) -> int:
    length = configs.setting(config, "paxlite.LanguageModel.max_seq_len")
    return int(length) if isinstance(length, int | float) else 0


def _config_of(run: str) -> str:
    """That of a run folder, or of the run that a checkpoint lies in."""
    path = paths.resolve(run)
    with paths.storage_errors(f"read {run}", "", InputError):
        for file in (path / "config.gin", path.parent.parent / "config.gin"):
            if file.exists():
                return file.read_bytes().decode()
    return ""

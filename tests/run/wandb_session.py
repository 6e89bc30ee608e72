"""Trains with `WandbLogger` in the working folder, and prints what the client wrote, as JSON."""

import json
import struct
from pathlib import Path

from paxlite.cli.main import main
from tests import runs

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, struct.Struct("<IHB")


def records(file):
    """A `.wandb` file is in LevelDB's log format. The client has no reader of it in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), FILE_HEADER, b""
    while at < len(data):
        if (left := BLOCK - at % BLOCK) < CHUNK_HEADER.size:
            at += left
            continue
        _, size, kind = CHUNK_HEADER.unpack_from(data, at)
        at += CHUNK_HEADER.size + size
        record += data[at - size : at]
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(record)
            record = b""


def values(items):
    named = ((item.key or ".".join(item.nested_key), item.value_json) for item in items)
    return {name: json.loads(text) for name, text in named if not name.startswith("_")}


def attempt(file):
    found = {"rows": [], "axes": {}}
    for record in records(file):
        if record.HasField("run"):
            run = record.run
            found |= {"id": run.run_id, "project": run.project, "name": run.display_name}
            found["config"] = values(run.config.update)
        elif record.HasField("metric"):
            found["axes"][record.metric.glob_name] = record.metric.step_metric
        elif record.HasField("history"):
            found["rows"].append(values(record.history.item))
    return found


def train(folder, steps, mode, *more):
    macros = {"LOGGERS": "[@WandbLogger()]", "WandbLogger.project": "mine", "NUM_STAGES": 1}
    macros |= {"WandbLogger.mode": mode, "EVAL_FILES": {"web": str(runs.TEXT)}}
    assert main([*runs.light(folder, MAX_STEPS=steps, **macros), *more]) == 0


if __name__ == "__main__":
    import pytest

    from tests import sharing

    sharing.share_programs(pytest.MonkeyPatch())
    train("run", 3, "offline")
    train("run", 4, "offline", "--checkpoint_step=2")
    train("no_key", 1, "online")
    files = sorted(Path("run/wandb").glob("offline-*/*.wandb"), key=lambda f: f.stat().st_mtime)
    print(json.dumps(list(map(attempt, files))))

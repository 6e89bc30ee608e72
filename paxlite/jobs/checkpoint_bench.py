"""`paxlite checkpoint_bench`: saves and restores through the trainer's code, without training."""

import contextlib
import csv
import dataclasses
import io
import logging
import math
import os
import socket
import statistics
import time
import uuid
import zlib
from collections.abc import Mapping

import jax
import numpy as np
import psutil
from etils import epath

from paxlite.checkpoints import pieces
from paxlite.checkpoints.damage import DamagedError
from paxlite.checkpoints.manifest import Manifest
from paxlite.checkpoints.restore import Restorer
from paxlite.checkpoints.store import Store
from paxlite.errors import InputError, RunError
from paxlite.experiment import Checkpointing
from paxlite.hardware import cluster
from paxlite.jobs.job import Job
from paxlite.storage import paths
from paxlite.storage.json_values import JsonObject

logger = logging.getLogger(__name__)

_TIMES = ("save_blocking_seconds", "save_seconds", "restore_seconds")
COLUMNS = ("checkpoint_id", "rank", "hostname", "bytes", *_TIMES)


@dataclasses.dataclass(frozen=True)
class Options:
    rounds: int
    min_step_seconds: float
    metrics_path: str | None
    node_attributes: Mapping[str, str]


def sized_model(parameters: int) -> list[str]:
    """Bindings for a GPT of about this size, with a depth and a width in the usual proportion."""
    # A layer has 12 * width**2 weights, and there are about width / 128 layers, but at least 4.
    width = min((parameters * 128 / 12) ** (1 / 3), math.sqrt(parameters / 64))
    multiple = 128 if width > 512 else 8
    width = round(width / multiple) * multiple
    layers = max(4, round(parameters / (12 * width**2) / 4) * 4)
    embedded = (256 + 128) * width
    hidden = max(1, round(((parameters - embedded) / layers - 4 * width**2) / (2 * width) / 8)) * 8
    sizes = {"NUM_LAYERS": layers, "MODEL_DIMS": width, "HIDDEN_DIMS": hidden, "VOCAB_SIZE": 256}
    sizes |= {"NUM_HEADS": 8, "NUM_KV_HEADS": 8, "DIMS_PER_HEAD": width // 8, "MAX_SEQ_LEN": 128}
    return [f"{macro} = {size}" for macro, size in sizes.items()]


def run(job: Job, options: Options) -> str:
    """Runs the rounds, and returns the summary."""
    name = cluster.on_leader(lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
    # Training looks only in `checkpoints`, so it never resumes from one of these.
    folder = paths.resolve(job.folder or "runs") / "checkpoint_bench" / name
    hosts = list(cluster.hosts().values())
    cluster.together(lambda: _check_room(job, folder, hosts.count(socket.gethostname())))
    rows: list[JsonObject] = []
    cluster.together(lambda: _write_csv(options, name, rows))

    banks, shapes = job.executor.banks, job.train_step.shapes
    weights = job.experiment.model.num_parameters
    logger.info("Saving %s parameters and their optimizer's state in %s.", f"{weights:,}", folder)
    state = pieces.copy_to_devices(banks, shapes, fill_with_noise)
    only_the_last = Checkpointing(every_n_steps=1, keep=1, keep_every_n_steps=None, init_from=None)
    store = Store(folder, only_the_last, check_lock=lambda: None)
    manifest = Manifest.of(0, job.config, job.experiment)
    try:
        for number in range(1, options.rounds + 1):
            cluster.gather(None)  # All start together.
            started = time.monotonic()
            size = store.save(banks, state, dataclasses.replace(manifest, step=number))
            copied = time.monotonic()
            store.wait()
            saved = time.monotonic()
            state.clear()  # So that restoring needs no room for a second copy.
            state = Restorer(job.train_step, job.config).load(folder / str(number)).state
            seconds = (copied - started, saved - started, time.monotonic() - saved)

            row = {
                "checkpoint_id": number,
                "rank": cluster.rank(),
                "hostname": socket.gethostname(),
            }
            times = dict(zip(_TIMES, (round(s, 6) for s in seconds), strict=True))
            rows.append(row | dict(options.node_attributes) | {"bytes": size} | times)
            cluster.together(lambda: _write_csv(options, name, rows))
            logger.info(
                "Round %d: blocked %.2f s, saved in %.2f s, restored in %.2f s.", number, *seconds
            )
            time.sleep(max(0, started + options.min_step_seconds - time.monotonic()))
    except DamagedError as error:
        raise RunError(f"a checkpoint in {folder} came back damaged: {error}") from error
    finally:
        if cluster.is_leader():
            with contextlib.suppress(OSError):
                paths.remove(folder)
                os.rmdir(folder.parent)
    return _summary(list(cluster.gather(rows).values()), folder)


def fill_with_noise(wanted: list[pieces.Piece], holders: int) -> None:
    for path, _, index, data in wanted:
        # Seeded by the place, so that every process makes the same copy of a replicated shard.
        random = np.random.default_rng(zlib.crc32(repr((path, index)).encode()))
        data[...] = random.random(data.shape, np.float32)


def _check_room(job: Job, folder: epath.Path, processes_on_host: int) -> None:
    leaves = jax.tree.leaves(job.train_step.shapes)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    held = dict.fromkeys(jax.local_devices(), 0)
    for leaf in leaves:
        for device in leaf.sharding.addressable_devices:
            held[device] += math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize

    needs = []
    for device, size in held.items():
        if limit := (device.memory_stats() or {}).get("bytes_limit"):
            needs.append((f"the memory of {device}", size, limit))
    own = sum(held.values())
    on_host = min(own, total) + (own if job.devices[0].platform == "cpu" else 0)
    free = psutil.virtual_memory().available
    needs.append(
        ("this host's memory, with the copy that is saved", on_host * processes_on_host, free)
    )
    if (on_disk := paths.free_bytes(folder)) is not None:
        needs.append((f"the disk of {folder}, for two checkpoints", 2 * total, on_disk))
    if lacking := [need for need in needs if need[1] > need[2]]:
        figures = (
            f"{a / 1e9:,.1f} GB of {where}, of {b / 1e9:,.1f} GB free" for where, a, b in lacking
        )
        raise InputError(
            f"the state is {total / 1e9:,.1f} GB. It needs {'; and '.join(figures)}. "
            "Give fewer --parameters, or more machines."
        )


def _write_csv(options: Options, name: str, rows: list[JsonObject]) -> None:
    if not options.metrics_path:
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, [*COLUMNS[:3], *options.node_attributes, *COLUMNS[3:]])
    writer.writeheader()
    writer.writerows(rows)
    folder = paths.resolve(options.metrics_path)
    kind = RunError if rows else InputError
    with paths.storage_errors(f"write to {folder}", "Give another --metrics_path.", kind):
        if not paths.is_remote(folder):
            folder.mkdir(parents=True, exist_ok=True)
        paths.write_atomically(
            folder / f"{name}-rank{cluster.rank()}.csv", text.getvalue().encode()
        )


def _summary(by_process: list[list[JsonObject]], folder: epath.Path) -> str:
    """A round is as slow as its slowest process."""
    rounds = list(zip(*by_process, strict=True))
    gigabytes = sum(row["bytes"] for row in rounds[0]) / 1e9
    lines = [
        f"{gigabytes:.3g} GB, {len(by_process)} process(es), median of {len(rounds)} round(s):"
    ]
    for label, column in zip(("blocked", "save", "restore"), _TIMES, strict=True):
        seconds = statistics.median(max(row[column] for row in rows) for rows in rounds)
        lines.append(f"  {label:8}{seconds:8.2f} s{gigabytes / seconds:8.2f} GB/s")
    largest_share = max(row["bytes"] for row in rounds[0])
    if not paths.is_remote(folder) and largest_share < psutil.virtual_memory().total:
        lines.append(
            "The checkpoint fits in memory, so a restore may have come from the page cache."
        )
    return "\n".join(lines)

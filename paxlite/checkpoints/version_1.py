"""What a version 1 checkpoint lacks: each source's position, which follows from its config."""

from paxlite.checkpoints import configs
from paxlite.checkpoints.manifest import Manifest
from paxlite.data.mixture import Interleaving, Mixture
from paxlite.data.positions import Position
from paxlite.data.sources import name_of


def positions(manifest: Manifest, present: Mixture) -> list[Position]:
    """Where the sources stood. A setting that a function gave is taken to be as at `present`."""
    config, fingerprints = manifest.config, manifest.data_fingerprint.split()
    length = configs.setting(config, "paxlite.LanguageModel.max_seq_len")
    packed = configs.setting(config, "paxlite.Data.packed")
    length = int(length) if isinstance(length, int | float) else present.length
    packed = packed if isinstance(packed, bool) else present.sources[0].packed

    files = configs.setting(config, "paxlite.Data.train_files")
    written = list(files.items()) if isinstance(files, dict) else [(files, 1)]
    if len(written) != len(fingerprints):
        written = [(..., ...)] * len(fingerprints)
    names, weights = [], []
    for order, (patterns, weight) in enumerate(written):
        now = min(order, len(present.sources) - 1)
        names.append(present.sources[now].name if patterns is ... else name_of(patterns))
        weights.append(present.weights[now] if weight is ... else weight)

    counts = Interleaving(weights).counts(manifest.examples)
    return [
        Position(names[order], order, rows, rows * length, fingerprints[order], length, packed)
        for order, rows in enumerate(counts)
    ]

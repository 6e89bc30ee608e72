"""A path is never a pattern or a URL. `DRAWS=100` draws more names."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from tests import runs

PARTS = ["[1]", "[!a]", "[", "*", "**", "?", "%20", "%s", "%", "#", " ", "{0}", "$HOME", "@2", "'"]
PARTS += [
    '"',
    ",",
    "=",
    ";",
    "|",
    "&",
    "gs:",
    "~",
    "данные",
    "数据",
    "بيانات",
    "e\u0301",
    "😀",
]


def names(seed):
    """Four names, which together have every part. Over four seeds, each part has every use."""
    parts = random.Random(seed // 4).sample(PARTS, len(PARTS))
    return [f"{n}{''.join(parts[(n + seed) % 4 :: 4])}" for n in range(4)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 4))))
def test_any_name_will_do_for_a_run_its_data_its_cache_and_its_export(paxlite, unbroken, seed):
    run, data, cache, export = (f"{name}/{name}" for name in names(seed))
    Path(data).mkdir(parents=True)
    shutil.copy(runs.TEXT, Path(data, "a.txt"))
    given = runs.flags(run)
    given += [f"--gin.TRAIN_FILES={f'{data}/*.txt'!r}", f"--gin.CACHE_DIR={cache!r}"]
    assert paxlite(*given, "--gin.MAX_STEPS=4")[0] == 0
    status, _, log = paxlite(f"--job_log_dir={run}", "--gin.MAX_STEPS=10")
    assert (status, "Restored step 4" in log, "warning" in log) == (0, True, False), log
    assert runs.history(run) == runs.history(unbroken)
    assert runs.steps(run) == [6, 8, 10]
    assert any(Path(cache, "tokens").iterdir())

    assert paxlite("export", f"--job_log_dir={run}", f"--output_dir={export}")[0] == 0
    status, out, log = paxlite("import", export)
    Path("imported.gin").write_text(out)
    scored = [f"--gin.EVAL_FILES={data!r}", "--gin.BATCH_SIZE=8", "--gin.EVAL_STEPS=3"]
    status, out, log = paxlite("eval", "--gin_file=imported.gin", *scored)
    assert status == 0, log
    assert json.loads(out)["loss"] == pytest.approx(runs.history(run)[-1]["eval_loss"], rel=1e-4)
    assert {path.name for path in Path().iterdir()} == {*names(seed), "imported.gin"}


def test_a_backslash_in_a_run_folder_is_refused_before_anything_is_written(paxlite):
    status, _, log = paxlite(*runs.light("a\\b"))
    assert (status, "has a backslash" in log, list(Path().iterdir())) == (2, True, [])

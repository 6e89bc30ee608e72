"""The manual's commands run, its links lead somewhere, and it leaves no name out."""

import re
import shlex
from pathlib import Path

import pytest

from paxlite import config
from paxlite.cli import flags
from paxlite.config import names
from paxlite.data import json_rows, kinds, readers
from tests import runs
from tests.data.test_readers import read

ROOT = runs.TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# Commands with one of these need a download, a cluster, a corpus or minutes. Other tests run their
# like; here only their flags are checked.
NOT_QUICK = re.compile(
    r"SmolLM|tuned|docs\.gin|runs/docs|--distributed|--coordinator|--topology|--exp|--param"
    r"|doctor|--machine|cluster\.gin|runs/chat|/shared/"
)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    """Each `paxlite` line's arguments, and the file that takes its output."""
    script = "".join(blocks(text, "sh")).replace("\\\n", " ").replace("$id &", "0")
    for line in re.findall(
        r"(?m)^ *(?:srun |python -m )?paxlite (.*?)(?:(?<=distributed)')?$", script
    ):
        arguments, _, output = line.partition(" > ")
        yield shlex.split(arguments), output


@pytest.mark.slow
def test_the_quick_commands_and_the_examples_run(paxlite):
    for folder in ("corpus/train", "corpus/valid"):
        Path(folder).mkdir(parents=True)
        Path(folder, "a.txt").write_text(runs.TEXT.read_text())
    Path("mine.gin").write_text("include 'tiny.gin'\nTRAIN_FILES = 'corpus/train'")
    for block in blocks(MANUAL, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
    ran = set()
    for arguments, output in commands(MANUAL):
        command, *_ = flags.parse(arguments)
        if not NOT_QUICK.search(" ".join(arguments)):
            shorter = ["--gin.MAX_STEPS=2", "--gin.EVAL_STEPS=1"] * (command == "train")
            status, out, log = paxlite(*arguments, *shorter)
            assert status == 0, (arguments, log)
            Path(output or "out").write_text(out)
            ran.add(command)
    assert ran == {"train", "config", "plan", "report", "tokenize"}


def test_the_readmes_layers_have_weights_of_their_own():
    (example,) = blocks(PAGES[0].read_text(), "python")
    exec(example, made := {})
    kernels = made["variables"]["params"]["layers"]["kernel"].reshape(6, -1)
    assert len({kernel.tobytes() for kernel in kernels}) == 6


def test_the_gin_examples_load(tmp_path):
    examples = [b for b in blocks(MANUAL, "python") if re.search(r"(?m)^[A-Z_]+ = ", b)]
    assert len(examples) > 5
    for example in examples:
        named = re.match(r"# (\w+\.gin)\n", example)  # A later one may include it.
        file = tmp_path / (named[1] if named else "a.gin")
        file.write_text(example)
        config.load([str(file)], ["NUM_STAGES = 2"]).check()


def test_the_example_of_a_data_format_reads_its_rows(tmp_path, monkeypatch):
    (example,) = (b for b in blocks(MANUAL, "python") if b.startswith("def lines("))
    exec(example, names := dict(vars(json_rows)))
    monkeypatch.setitem(kinds._BY_SUFFIX, ".lines", "lines")
    monkeypatch.setitem(readers._READERS, "lines", names["lines"])
    (tmp_path / "a.lines").write_text("a\nb")
    assert read(tmp_path / "a.lines") == ["a\n", "b"]


def test_every_macro_flag_command_and_bindable_name_is_documented():
    for macro, rest in re.findall(r"(?m)^([A-Z_]+) = (.*)", (ROOT / "gin/base.gin").read_text()):
        assert " # " in rest, macro
        assert f"`{macro}`" in (ROOT / "docs/configuration.md").read_text()
    for flag in flags.parse([])[1]:
        assert re.search(rf"`[^`\n]*--{flag}\b|paxlite .*--{flag}\b", MANUAL), flag
    for command in flags.OF_COMMAND:
        assert f"paxlite {command}" in MANUAL
        assert f"\n  {command} " in flags.USAGE
    for name, _ in names._built_in():
        if name.startswith("paxlite."):
            assert f"{name.removeprefix('paxlite.')}`" in (ROOT / "docs/surface.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]

"""A slip in a local path is told as one, and a file's name is no pattern."""

import fnmatch
from pathlib import Path

import huggingface_hub
import pytest

from paxlite.storage import hub


@pytest.fixture
def asked(monkeypatch):
    """The patterns of each request to the Hub, which has nothing."""
    requests = []

    def download(name, allow_patterns):
        requests.append(allow_patterns)
        raise OSError("404.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return requests


@pytest.mark.parametrize("folder", ["runs", "models", "./a b", "a/b"])
@pytest.mark.parametrize(
    "command",
    [
        ["eval", "--gin_file=tiny.gin", "--gin.INIT_FROM='{}'"],
        ["tokenize", "--gin_file=tiny.gin", "--vocab_path={}"],
        ["import", "{}"],
    ],
    ids=lambda command: command[0],
)
def test_a_mistyped_folder_is_refused_without_the_hub(paxlite, asked, folder, command):
    Path(folder, "first").mkdir(parents=True)
    status, _, log = paxlite(*(word.format(f"{folder}/frist") for word in command))
    assert f"there is no {folder}/frist on the disk: no such folder" in log
    assert (status, "Did you mean first?" in log, "Hub" in log, asked) == (2, True, False, [])


def test_what_may_be_a_name_is_first_said_to_be_no_folder(paxlite, asked):
    log = paxlite("import", "owner/model")[2]
    assert (len(asked), log.index("no such folder") < log.index("Hub")) == (1, True)


def test_a_downloaded_model_is_not_hidden_by_a_folder_of_its_owners_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "cache")
    Path("owner").mkdir()
    Path("cache/models--owner--model").mkdir(parents=True)
    assert (hub.is_name("owner/model"), hub.is_name("owner/other")) == (True, False)


def test_a_files_name_matches_that_file_alone(asked):
    with pytest.raises(ValueError, match="404"):
        hub.folder("owner/model", ["a[1]*.safetensors"])
    ((pattern,),) = asked
    names = ["a[1]*.safetensors", "a1.safetensors", "a[1]b.safetensors"]
    assert fnmatch.filter(names, pattern) == names[:1]

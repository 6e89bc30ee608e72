"""An export says what the run did: its end token, its context and its rotary settings."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paxlite.checkpoints import identity
from paxlite.cli.main import main
from paxlite.data import tokenizers
from paxlite.huggingface import writing
from paxlite.jobs import weights
from tests import plain, runs, sharing
from tests.data.tokenizer_samples import END_OF_TEXT, IM_END, NEXT, byte_level, folder
from tests.huggingface.test_configs import OLD_DEFAULTS

MACROS = {"NUM_LAYERS": 1, "VOCAB_SIZE": NEXT + 1, "TRAIN_FILES": "@RandomTokens()"}
MACROS |= {"MAX_STEPS": 1, "MAX_SEQ_LEN": 8, "Attention.qkv_bias": True, "USE_BIAS": False}
STRETCHED = ["--gin.Rotary.base=5e5", "--gin.Rotary.scaling=@RotaryScaling()"]
STRETCHED += ["--gin.RotaryScaling.factor=4.0", "--gin.RotaryScaling.original_length=8"]


def read(path):
    return json.loads(Path(path).read_text())


def change(path, fields):
    Path(path).write_text(json.dumps(read(path) | fields))


def succeeds(paxlite, *arguments):
    status, _, log = paxlite(*arguments)
    assert status == 0, log
    return log


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a rotary run, and with the Qwen2 model that it was exported as."""
    place = tmp_path_factory.mktemp("made")
    settings = {"tokenizer_class": "Qwen2Tokenizer", "model_max_length": 8}
    files = {"tokenizer.json": byte_level(), "tokenizer_config.json": settings}
    files["special_tokens_map.json"] = {"eos_token": "<|endoftext|>"}
    flags = plain.flags(**MACROS, VOCAB_PATH=folder(place / "tokenizer", files))
    with contextlib.chdir(place), pytest.MonkeyPatch.context() as patch:
        sharing.share_programs(patch)
        assert main(["--gin_file=llama.gin", *flags, "--job_log_dir=run"]) == 0
        assert main(["export", "--job_log_dir=run", "--output_dir=model"]) == 0
    return place


@pytest.fixture
def export(paxlite, made):
    """Exports to `out`, beside copies of `run` and `model` and a `model.gin`. Gives the log."""
    shutil.copytree(made, ".", dirs_exist_ok=True)
    change("model/generation_config.json", {"max_length": 8, "top_k": 1})
    Path("model.gin").write_text(paxlite("import", "model")[1])

    def run(*arguments):
        shutil.rmtree("out", ignore_errors=True)
        return succeeds(paxlite, "export", *arguments, "--output_dir=out")

    return run


def limits():
    return (
        read("out/config.json")["max_position_embeddings"],
        read("out/tokenizer_config.json")["model_max_length"],
        read("out/generation_config.json").get("max_length"),
    )


@pytest.mark.parametrize("source", ["--gin_file=model.gin", "--job_log_dir=run"])
def test_every_file_names_the_end_token(export, source):
    export(source, "--gin.END_TOKEN='<|im_end|>'")
    for name in ("config", "generation_config"):
        assert read(f"out/{name}.json")["eos_token_id"] == IM_END
    for name in ("tokenizer_config", "special_tokens_map"):
        assert read(f"out/{name}.json")["eos_token"] == "<|im_end|>"
    assert tokenizers.load("out").end_token == IM_END


def test_a_list_of_end_tokens_keeps_its_others(export):
    change("model/generation_config.json", {"eos_token_id": [END_OF_TEXT, 7]})
    export("--gin_file=model.gin", "--gin.END_TOKEN='<|im_end|>'")
    expected = {"eos_token_id": [IM_END, END_OF_TEXT, 7], "max_length": 8, "top_k": 1}
    assert read("out/generation_config.json") == expected


@pytest.mark.parametrize(("length", "context"), [(4, 8), (16, 16)])
def test_the_context_is_the_longer_of_the_models_and_the_runs(export, length, context):
    export("--gin_file=model.gin", f"--gin.MAX_SEQ_LEN={length}")
    assert limits() == (context, context, context)


@pytest.mark.slow
def test_the_context_is_the_longest_that_the_weights_have_seen(paxlite, export):
    longer = ["--gin.MAX_SEQ_LEN=16", "--gin.TRAIN_FILES=@RandomTokens()", "--gin.MAX_STEPS=1"]
    succeeds(paxlite, "--gin_file=model.gin", *longer, "--job_log_dir=longer")
    for source in (
        ["--job_log_dir=longer"],
        ["--job_log_dir=longer", "--gin_file=model.gin"],
        ["--gin_file=model.gin", "--gin.INIT_FROM=longer"],
    ):
        export(*source)
        assert limits() == (16, 16, 16)


def test_new_rotary_settings_are_taken_on_resuming_and_exported(paxlite, export):
    log = succeeds(paxlite, "--job_log_dir=run", "--gin.MAX_STEPS=2", *STRETCHED)
    assert "Rotary.base: not set -> 500000.0" in log
    assert "Changed" not in export("--job_log_dir=run")
    config = read("out/config.json")
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (5e5, 4)
    assert limits()[:2] == (32, 32)
    assert "base: 10000.0 -> 500000.0" in export("--job_log_dir=run", "--checkpoint_step=1")


def test_new_rotary_settings_are_taken_on_a_published_model(export):
    change("model/config.json", {"rope_parameters": {"rope_theta": 1e4}, "unsloth_fixed": True})
    assert "-> Rotary(base=500000.0" in export("--gin_file=model.gin", *STRETCHED)
    config = read("out/config.json")
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (5e5, 4)
    assert (config["unsloth_fixed"], "rope_parameters" in config) == (True, False)
    assert limits() == (32, 32, 32)


def test_only_a_rotarys_own_settings_may_change():
    old = {"rope": "Rotary", "rope.base": "1", "mine": "Mine", "mine.base": "1"}
    new = old | {"rope.base": "2", "mine.base": "2"}
    assert identity.model_changes(old, new) == ["mine.base: 1 -> 2"]
    assert identity.rotary_changes(old, new) == ["rope.base: 1 -> 2"]
    assert identity.model_changes(old, {"rope": "None"}) == ["rope: Rotary -> None"]


def test_a_qwen2_with_another_tokenizer_becomes_a_llama(export):
    assert read("model/config.json")["model_type"] == "qwen2"
    other = folder("other", {"tokenizer.json": byte_level()})
    assert "written as a Llama" in export("--gin_file=model.gin", f"--vocab_path={other}")
    assert read("out/config.json")["attention_bias"] is True
    assert tokenizers.load("out").fingerprint == tokenizers.load(other).fingerprint


@pytest.mark.parametrize("name", ["ATTENTION_KERNEL", "PlatformAttention.gpu"])
def test_a_kernel_of_the_users_own_is_warned_of(export, name):
    assert "warning" not in export("--gin_file=model.gin")
    own = [f"--gin_import={runs.TESTS / 'user_code.py'}", f"--gin.{name}=@plain_kernel"]
    assert "warning: ATTENTION_KERNEL is your own" in export("--gin_file=model.gin", *own)


@pytest.mark.parametrize("name", ["a[1]", "*?", "100% #1", "é 東京 'x'"])
def test_a_path_is_no_pattern(paxlite, export, name):
    Path("a1").mkdir()
    succeeds(paxlite, "export", "--gin_file=model.gin", f"--output_dir={name}/{name}")
    Path("again.gin").write_text(paxlite("import", f"{name}/{name}")[1], encoding="utf-8")
    export("--gin_file=again.gin")
    for file in ("model.safetensors", "tokenizer.json", "config.json"):
        assert Path("out", file).read_bytes() == Path("model", file).read_bytes()


def test_weights_that_are_taken_twice_leave_nothing_of_the_first_time(export, monkeypatch):
    def twice(job, take):
        with monkeypatch.context() as patch:
            patch.setattr(writing, "FILE_BYTES", 2000)
            newest(job, take)
        return newest(job, take)

    newest = weights.newest
    monkeypatch.setattr(weights, "newest", twice)
    export("--job_log_dir=run")
    assert sorted(os.listdir("out")) == sorted(os.listdir("model"))


@pytest.mark.parametrize("path", ["model.gin/out", "new/" + "x" * 300, "/proc/new/out"])
def test_a_bad_output_path_is_bad_input(paxlite, export, path):
    before = set(os.listdir())
    status, _, log = paxlite("export", "--gin_file=model.gin", f"--output_dir={path}")
    assert (status, "Give another --output_dir" in log, set(os.listdir())) == (2, True, before)


def test_a_write_that_fails_leaves_nothing(paxlite, export, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writing, "write_json", full)
    before = set(os.listdir())
    status, _, log = paxlite("export", "--gin_file=model.gin", "--output_dir=new/out")
    assert (status, "No space left on device" in log, set(os.listdir())) == (1, True, before)


@pytest.mark.slow
def test_a_disk_that_is_really_full(export):
    Path("disk").mkdir()
    script = (
        "mount -t tmpfs -o size=8k none disk || exit 77; "
        '"$0" -m paxlite export --job_log_dir=run --output_dir=disk/a/out; echo $?; ls -A disk'
    )
    command = [*runs.without_network(), "--mount", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("No small disk can be mounted.")
    assert (done.stdout, "Traceback" in done.stderr) == ("1\n", False)
    assert "No space left on device" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["model", "other"])
def test_transformers_computes_and_stops_as_the_run_does(export, tokenizer):
    transformers = pytest.importorskip("transformers")
    from tests.huggingface.test_transformers import TOKENS, job_of, our_logits, their_logits

    folder("other", {"tokenizer.json": byte_level()})
    change("model/config.json", OLD_DEFAULTS)
    Path("model/generation_config.json").unlink()
    flags = [*STRETCHED, "--gin.END_TOKEN='<|im_end|>'", f"--gin.VOCAB_PATH='{tokenizer}'"]
    export("--gin_file=model.gin", *flags)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")
    job = job_of("model.gin", "NUM_MICROBATCHES = 1", *(f.removeprefix("--gin.") for f in flags))
    plain.assert_close(our_logits(job, TOKENS), their_logits(theirs, TOKENS), 1e-4)
    loaded, text = transformers.AutoTokenizer.from_pretrained("out"), "e\u0301  12<|im_end|>"
    assert theirs.generation_config.eos_token_id == loaded.eos_token_id == IM_END
    assert loaded.encode(text) == tokenizers.load(tokenizer).encode(text).tolist()

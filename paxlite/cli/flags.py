"""Parses the command line, and refuses a flag that would mean nothing to its command."""

import itertools
import math
import os
import re
from collections.abc import Sequence

from absl import flags

from paxlite.errors import InputError, suggestion

USAGE = """\
usage: paxlite [COMMAND] --gin_file=FILE [FLAGS]     try: paxlite --gin_file=tiny.gin

commands:
  train             train, or resume if the run folder has a checkpoint (the default)
  config            print the resolved config, with every macro; touches no device
  eval              score the run's newest checkpoint on EVAL_FILES
  plan              say whether a run fits, and how long a step will take
                    [--search] [--search_mesh] [--margin=0.1]
                    [--topology=h100:8] [--machine=machine.json] [--json]
                    [--plot=FILE.png] [--device_memory=16GiB] [--host_memory=48GB]
  doctor            check and measure this hardware  [--json] [--output=machine.json]
  import MODEL      print a gin file for a Hugging Face model, by name or folder
  export            write the newest checkpoint as a Hugging Face folder
                    --output_dir=DIR [--dtype=bfloat16] [--adapter]
  sample            continue a prompt, or with --chat answer it; temperature 0 is greedy
                    --prompt=TEXT [--max_tokens=64] [--temperature=0.8] [--top_k=K]
  report RUN...     draw runs, and say where their time went  [--output=report.png]
  tokenize          build the token cache ahead of a run, on all cores
  preview           print the first training rows, with what the loss counts  [--rows=3]
  checkpoint_bench  measure saving and restoring, without training
                    [--parameters=500M] [--rounds=N] [--min_step_seconds=S]
                    [--metrics_path=DIR] [--node_attribute=KEY=VALUE]
flags:
  --gin_file=FILE          a config; repeatable, and later ones win
  --gin.NAME=VALUE         set a macro or parameter; also --gin_bindings, --gin_param
  --gin_search_paths=A,B   folders to look for gin files in, before the shipped ones
  --gin_import=MODULE      your module or .py file, for gin files to bind; repeatable
  --mesh_selector=NAME     the cluster's name, matched against MESH_RULES
  --tfds_data_dir=DIR --vocab_path=FILE    data and tokenizer, as Paxml takes them
  --job_log_dir=DIR        the run folder, local or gs://; by default new, in runs/
  --checkpoint_step=N      use that checkpoint; training rolls back to it
  --distributed            one of several processes, under Slurm, MPI or on a TPU pod
  --coordinator_address=HOST:PORT --num_processes=N --process_id=I
                           the same, by hand; [--local_device_ids=0,1]
  --version, --help
"""

_BY_HAND = ("coordinator_address", "num_processes", "process_id")
_CLUSTER = (*_BY_HAND, "distributed", "local_device_ids")
_PAX = ("exp", "tfds_data_dir", "vocab_path", "pmap_use_tensorstore")
_GIN = ("gin_file", "gin_bindings", "gin_search_paths", "gin_import", "mesh_selector", *_PAX)
_CONFIG = (*_GIN, "job_log_dir")
_RUN = (*_CONFIG, "checkpoint_step")
_BENCH = ("parameters", "rounds", "min_step_seconds", "metrics_path", "node_attribute")
_SEARCH = ("search", "search_mesh", "margin")
_PLAN = (*_SEARCH, "topology", "json", "plot", "device_memory", "host_memory", "machine")
OF_COMMAND = {
    # `config`, `plan` and `doctor` can be put before any line that trains.
    "train": (*_RUN, *_CLUSTER),
    "config": (*_RUN, *_CLUSTER),
    "plan": (*_RUN, *_CLUSTER, *_PLAN),
    "doctor": (*_RUN, *_CLUSTER, "json", "output"),
    "eval": (*_RUN, *_CLUSTER),
    "tokenize": _CONFIG,
    "preview": (*_CONFIG, "rows"),
    "checkpoint_bench": (*_CONFIG, *_CLUSTER, *_BENCH),
    "import": (),
    "export": (*_RUN, "output_dir", "dtype", "adapter"),
    "sample": (*_RUN, "prompt", "max_tokens", "temperature", "top_k", "chat"),
    "report": ("output",),
}
_NEEDED = {"export": "output_dir", "sample": "prompt"}
_WORDS = {"import": ("a model's name or folder", 1), "report": ("a run folder, or several", 100)}


def parse(arguments: Sequence[str]) -> tuple[str, flags.FlagValues, list[str]]:
    """The command, its flags, and the words after it."""
    given = _define()
    try:
        _, *words = given(["paxlite", *map(_one_spelling, arguments)])
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(f"--{error.flagname}", [f"--{name}" for name in given])
        raise InputError(f"there is no flag --{error.flagname}.{hint} See --help.") from error
    except flags.Error as error:
        raise InputError(f"{error}. See --help.") from error

    command, *words = words or ["train"]
    wanted, most = _WORDS.get(command, ("", 0))
    if command not in OF_COMMAND or len(words) > most:
        word = words[most] if command in OF_COMMAND else command
        is_file = word.endswith(".gin")
        hint = f" Write --gin_file={word}." if is_file else suggestion(word, OF_COMMAND)
        raise InputError(f"{word!r} is not a command or a flag.{hint} See --help.")
    for name in itertools.chain(*OF_COMMAND.values()):
        if given[name].present and name not in OF_COMMAND[command]:
            raise InputError(f"--{name} means nothing to `paxlite {command}`. See --help.")
    if (wanted and not words) or (command in _NEEDED and not given[_NEEDED[command]].value):
        raise InputError(
            f"`paxlite {command}` needs {wanted or '--' + _NEEDED[command]}. See --help."
        )
    _check_values(command, given)
    _check_cluster(given)
    return command, given, words


def _define() -> flags.FlagValues:
    given = flags.FlagValues()
    for name in ("gin_file", "gin_bindings", "gin_search_paths", "gin_import", "node_attribute"):
        flags.DEFINE_multi_string(name, [], "", flag_values=given)
    switches = "distributed", "pmap_use_tensorstore", "search", "search_mesh", "json"
    for name in (*switches, "adapter", "chat"):
        flags.DEFINE_bool(name, False, "", flag_values=given)
    for name in ("alsologtostderr", "logtostderr"):  # Habits from absl. The log is always there.
        flags.DEFINE_bool(name, True, "", flag_values=given)
    counts = {"checkpoint_step": None, "num_processes": None, "top_k": None, "rounds": 3}
    for name, default in counts.items():
        flags.DEFINE_integer(name, default, "", 1, flag_values=given)
    flags.DEFINE_integer("process_id", None, "", 0, flag_values=given)
    flags.DEFINE_integer("rows", 3, "", 1, 1000, flag_values=given)
    flags.DEFINE_integer("max_tokens", 64, "", 1, 32768, flag_values=given)
    flags.DEFINE_float("min_step_seconds", 0, "", 0, 1e6, flag_values=given)
    flags.DEFINE_float("temperature", 0.8, "", 0, 1e6, flag_values=given)
    flags.DEFINE_float("margin", None, "", flag_values=given)
    flags.DEFINE_list("local_device_ids", None, "", flag_values=given)
    flags.DEFINE_enum("dtype", None, ["float32", "bfloat16", "float16"], "", flag_values=given)
    for name in set(itertools.chain(*OF_COMMAND.values())) - set(given):
        flags.DEFINE_string(name, None, "", flag_values=given)
    return given


def _check_values(command: str, given: flags.FlagValues) -> None:
    if given.checkpoint_step is not None and not given.job_log_dir:
        raise InputError("--checkpoint_step needs the --job_log_dir of the run.")
    if command == "doctor" and given.output is not None:
        folder = os.path.dirname(os.path.expanduser(given.output)) or "."
        if not (
            given.output.lower().endswith(".json") and ("://" in folder or os.path.isdir(folder))
        ):
            raise InputError(
                f"--output is {given.output!r}. Give a .json file, in a folder that exists."
            )
    for name in ("plot", "output") if command != "doctor" else ():
        file = given[name].value
        if file is not None and not re.search(r"(?i).\.(png|svg|pdf)$", file):
            raise InputError(f"--{name} is {file!r}. Give a file ending in .png, .svg or .pdf.")
    if given.margin is not None and not 0 <= given.margin < 1:
        raise InputError(
            f"--margin is {given.margin:g}. Give the share of a device's memory to leave free, "
            "from 0 to under 1, as in 0.1."
        )
    if given.margin is not None and not (given.search or given.search_mesh):
        raise InputError("--margin is what a search leaves free. Add --search or --search_mesh.")
    if math.isnan(given.temperature + given.min_step_seconds):
        raise InputError("--temperature and --min_step_seconds must be numbers.")
    if re.search("[\ud800-\udfff]", given.prompt or ""):
        raise InputError("--prompt has bytes that are not UTF-8. Give it as text.")


def _one_spelling(argument: str) -> str:
    """Makes the three ways to give a binding one flag, which keeps them in order."""
    if argument.startswith("--gin."):
        return f"--gin_bindings={argument.removeprefix('--gin.')}"
    flag, equals, value = argument.partition("=")
    return f"--gin_bindings{equals}{value}" if flag == "--gin_param" else argument


def is_distributed(given: flags.FlagValues) -> bool:
    return given.distributed or any(given[n].present for n in (*_BY_HAND, "local_device_ids"))


def _check_cluster(given: flags.FlagValues) -> None:
    missing = [f"--{name}" for name in _BY_HAND if given[name].value is None]
    if missing and is_distributed(given) and not given.distributed:
        raise InputError(
            f"one process of several also needs {', '.join(missing)}, or --distributed."
        )
    address = given.coordinator_address
    if address is not None and not re.fullmatch(r".+:\d{1,5}", address):
        raise InputError(f"--coordinator_address is {address!r}. Give it as HOST:PORT.")
    if (given.process_id or 0) >= (given.num_processes or math.inf):
        raise InputError(
            f"--process_id is {given.process_id}, but --num_processes is {given.num_processes}. "
            "Count the processes from 0."
        )
    if not all(number.isdecimal() for number in given.local_device_ids or ()):
        raise InputError(
            f"--local_device_ids is {given.local_device_ids}. Give numbers, as in 0,1."
        )


def parameter_count(text: str) -> int:
    """`500M`, `64B` or `1e9` as a number."""
    scales = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
    digits = text.strip().upper().replace(",", "")
    try:
        count = float(digits[:-1]) * scales[digits[-1]] if digits[-1:] in scales else float(digits)
    except ValueError:
        count = math.nan
    if not 1e5 <= count <= 1e14:
        raise InputError(f"--parameters is {text!r}. Give 100K to 100T, as in 500M, 64B or 1e9.")
    return int(count)


def size(given: flags.FlagValues, name: str) -> float | None:
    """A flag such as `16GiB` or `80 GB`, in bytes."""
    if (text := given[name].value) is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([KMGT]?)(I?)B?", text.strip().upper())
    power = " KMGT".index(found[2] or " ") if found else 0
    count = float(found[1]) * (1024 if found[3] else 1000) ** power if found else 0
    if not 1000 <= count <= 1e18:
        raise InputError(f"--{name} is {text!r}. Give a size with its unit, as in 16GiB or 500MB.")
    return count


def node_attributes(pairs: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    attributes: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals) or key in (*taken, *attributes):
            raise InputError(
                f"--node_attribute is {pair!r}. Give KEY=VALUE, where KEY is not a column yet."
            )
        attributes[key] = value
    return attributes

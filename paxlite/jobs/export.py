"""`paxlite export`: a run's weights, config and tokenizer, as a Hugging Face folder."""

import logging
from pathlib import Path

from paxlite.checkpoints import pieces
from paxlite.data import tokenizers
from paxlite.data.tokenizers import Tokenizer
from paxlite.errors import InputError
from paxlite.huggingface import configs, output_folder, vocabularies, writing
from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.fields import Config
from paxlite.huggingface.from_model import architecture_of
from paxlite.huggingface.reading import CONFIG, GENERATION_CONFIG, Published
from paxlite.jobs import ancestry, weights
from paxlite.jobs.job import Job
from paxlite.layers import Experts, kernels

logger = logging.getLogger(__name__)


def run(job: Job, output_dir: str, dtype: str | None) -> Path:
    """The folder appears whole or not at all. Without a `dtype`, the weights keep their own."""
    target, data = output_folder.checked(output_dir), job.experiment.data
    own = architecture_of(job.experiment.model)
    earlier_length, origin = ancestry.trace(job.experiment.checkpointing.init_from)
    if origin and own.differences(origin.architecture.with_rotary_of(own)):
        origin = None
    tokenizer: Tokenizer | None = job.tokenizer
    if origin and not data.vocab_path and not _can_be_of_bytes(origin):
        tokenizer = None
    config = _config(own, origin, tokenizer)
    _warn_of_unknown_kernel(job)
    _warn_of_capacity(job)

    with output_folder.staged(target) as folder:
        step, dtype = _write_weights(job, folder, config, dtype)
        # `transformers` reads the first from version 5, and the second before it.
        config = config | {"dtype": dtype, "torch_dtype": dtype}
        if own.rotaries:
            own_length = ancestry.longest_rows(job.folder, step) if job.folder else 0
            config = configs.with_context(config, max(own.context, own_length, earlier_length))
        _write_settings(folder, config, origin, tokenizer, data.vocab_path)
    return target


def _warn_of_unknown_kernel(job: Job) -> None:
    if not all(kernels.is_ours(kernel) for kernel, _ in job.experiment.model.attention):
        logger.warning(
            "ATTENTION_KERNEL is your own, and an export cannot carry it: `transformers` will "
            "compute plain causal attention. If your kernel does anything else, the logits differ."
        )


def _warn_of_capacity(job: Job) -> None:
    if any(isinstance(part, Experts) and part.capacity for part, _ in job.experiment.model.parts):
        logger.warning(
            "An export cannot carry EXPERT_CAPACITY: `transformers` drops no token. Its logits are "
            "those of this model with EXPERT_CAPACITY = None."
        )


def _can_be_of_bytes(origin: Published) -> bool:
    """A larger vocabulary has a tokenizer of its own, even if this run was not given it."""
    fits = origin.architecture.vocab <= tokenizers.Bytes.vocab_size
    return fits and vocabularies.goes_with(origin.config["model_type"], tokenizers.Bytes())


def _config(own: Architecture, origin: Published | None, tokenizer: Tokenizer | None) -> Config:
    """That of the published model if there is one, since it knows the full context."""
    if origin:
        config = configs.with_rotary_of(configs.of_export(origin.config), own)
    else:
        config = configs.written(own)
    if tokenizer and not vocabularies.goes_with(config["model_type"], tokenizer):
        return _as_llama(configs.read(config)[1])
    return config


def _as_llama(qwen2: Architecture) -> Config:
    reason = "`transformers` would give a Qwen2 model other ids than this tokenizer's"
    try:
        config = configs.written(qwen2.changed(out_bias=True))
    except InputError as error:
        raise InputError(
            f"{reason}, and no other family can express this model. Use a tokenizer of Qwen2's.",
            "VOCAB_PATH",
        ) from error
    logger.info("%s, so the model is written as a Llama, whose further biases are zeros.", reason)
    return config


def _write_weights(job: Job, folder: Path, config: Config, dtype: str | None) -> tuple[int, str]:
    """Returns their step, and the dtype that they were written in."""
    family, published = configs.read(config)
    tensors = list(family.tensors(published))
    present = pieces.stored_arrays(job.executor.banks, job.train_step.shapes)
    dtypes = []

    def write(fill: pieces.Fill, own_dtype: str) -> None:
        """It is called again if a checkpoint fails it, and starts afresh."""
        dtypes.append(dtype or own_dtype)
        writing.write_tensors(folder, tensors, present, fill, dtypes[-1])

    step = weights.newest(job, write).step
    return step, dtypes[-1]


def _write_settings(
    folder: Path,
    config: Config,
    origin: Published | None,
    tokenizer: Tokenizer | None,
    vocab_path: str | None,
) -> None:
    context = configs.read(config)[1].context
    old_context = origin.architecture.context if origin else 0
    generation = origin.generation_config if origin else {}
    generation = configs.with_longer_limits(generation, old_context, context)
    if tokenizer:
        config, generation = _with_ends(config, tokenizer), _with_ends(generation, tokenizer)
    writing.write_json(folder / CONFIG, config)
    if generation:
        writing.write_json(folder / GENERATION_CONFIG, generation)
    if tokenizer:
        vocabularies.write(folder, vocab_path, tokenizer, context if context > old_context else 0)
        vocabularies.check(folder, tokenizer)


def _with_ends(config: Config, tokenizer: Tokenizer) -> Config:
    """A list of tokens that end generation keeps its others."""
    ends: Config = {"eos_token_id": tokenizer.end_token}
    if isinstance(listed := config.get("eos_token_id"), list):
        is_listed = tokenizer.end_token in listed
        ends["eos_token_id"] = listed if is_listed else [tokenizer.end_token, *listed]
    if tokenizer.start:
        ends["bos_token_id"] = tokenizer.start[0]
    return config | ends

"""`paxlite export`: a run's weights, config and tokenizer, as a Hugging Face folder."""

import logging
from pathlib import Path

from paxlite.checkpoints import adapters, pieces
from paxlite.checkpoints.origin import Origin
from paxlite.data import tokenizers
from paxlite.data.chat.template_files import DEFAULT
from paxlite.data.chat.tokenizer import ChatTokenizer
from paxlite.data.tokenizers import Tokenizer
from paxlite.errors import InputError
from paxlite.huggingface import configs, output_folder, peft, vocabularies, writing
from paxlite.huggingface.architecture import Architecture
from paxlite.huggingface.fields import Config
from paxlite.huggingface.from_model import architecture_of
from paxlite.huggingface.reading import CONFIG, GENERATION_CONFIG, Published
from paxlite.jobs import ancestry, weights
from paxlite.jobs.job import Job
from paxlite.layers import Experts, kernels

logger = logging.getLogger(__name__)


def run(job: Job, output_dir: str, dtype: str | None, adapter: bool = False) -> Path:
    """The folder appears whole or not at all. Without a `dtype`, the weights keep their own.

    Adapters are merged into the weights, unless `adapter` asks for them alone.
    """
    target, data = output_folder.checked(output_dir), job.experiment.data
    if adapter and not job.experiment.model.lora:
        raise InputError("--adapter is for a run with LORA_RANK. Leave it out.")
    own = architecture_of(job.experiment.model)
    earlier_length, origin = ancestry.trace(job.experiment.checkpointing.init_from)
    if origin and own.differences(origin.architecture.with_rotary_of(own)):
        origin = None
    chat: ChatTokenizer | None = job.chat_as_trained
    if origin and not data.vocab_path and not _can_be_of_bytes(origin):
        chat = None
    config = _config(own, origin, chat.plain if chat else None)
    _warn_of_unknown_kernel(job)
    _warn_of_capacity(job)

    with output_folder.staged(target) as folder:
        if adapter:
            _write_adapter(job, folder, config, dtype, origin)
        else:
            step, dtype = _write_weights(job, folder, config, dtype)
            # `transformers` reads the first from version 5, and the second before it.
            config = config | {"dtype": dtype, "torch_dtype": dtype}
            if own.rotaries:
                own_length = ancestry.longest_rows(job.folder, step) if job.folder else 0
                config = configs.with_context(config, max(own.context, own_length, earlier_length))
            writing.write_json(folder / CONFIG, _with_ends(config, chat.plain) if chat else config)
        _write_settings(folder, config, origin, chat, data.vocab_path)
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
        if lora := job.experiment.model.lora:
            shapes = {pieces.name_of(path): share.shape for path, share in present.items()}
            fill = adapters.merged(fill, shapes, lora.scale)
        writing.write_tensors(folder, tensors, present, fill, dtypes[-1])

    step = weights.newest(job, write).step
    return step, dtypes[-1]


def _write_adapter(
    job: Job, folder: Path, config: Config, dtype: str | None, origin: Published | None
) -> None:
    (family, own), lora = configs.read(config), job.experiment.model.lora
    assert lora
    if origin and origin.multimodal:  # The adapter is for the model as it was published.
        family = family._replace(prefix=origin.multimodal.prefix)
    tensors = list(family.tensors(own))
    present = pieces.stored_arrays(job.executor.banks, job.train_step.shapes)

    def write(fill: pieces.Fill, own_dtype: str) -> None:
        peft.write_weights(folder, tensors, present, fill, dtype or "float32")

    base = _published_base(job, weights.newest(job, write, with_base=False).base, origin)
    if origin and origin.architecture.rotaries != own.rotaries:
        logger.warning("An adapter cannot carry this run's rotary settings. Merged weights do.")
    named = {"base_model_name_or_path": base and base.place, "revision": base and base.revision}
    peft.write_config(folder, tensors, present, family, lora, named)


def _published_base(job: Job, recorded: Origin | None, origin: Published | None) -> Origin | None:
    """Where the adapter's base lies now. One that has moved is checked before it is named."""
    if not recorded or recorded.step is not None:
        logger.warning(
            "The adapter's base is no published model. To have one to load it onto, export the "
            "weights that this run started from."
        )
        return None
    base = recorded.now(job.experiment.checkpointing.init_from)
    if base.place == recorded.place:
        return base
    if not origin:
        raise InputError(
            f"the adapter is for the base that was at {recorded.place}, but {base.place} is "
            "another model. Set INIT_FROM to that base, or to a copy of it.",
            "INIT_FROM",
        )
    if base.is_left_out:  # Only then are its checksums kept.
        weights.check(job)
    return base


def _write_settings(
    folder: Path,
    config: Config,
    origin: Published | None,
    chat: ChatTokenizer | None,
    vocab_path: str | None,
) -> None:
    """Those for generation, and the tokenizer."""
    context = configs.read(config)[1].context
    old_context = origin.architecture.context if origin else 0
    generation = origin.generation_config if origin else {}
    generation = configs.with_longer_limits(generation, old_context, context)
    if chat:
        generation = _with_end_of_turn(_with_ends(generation, chat.plain), chat.end_of_turn)
    if generation:
        writing.write_json(folder / GENERATION_CONFIG, generation)
    if chat:
        tokenizer = chat.tokenizer if chat.chosen else chat.plain
        template = chat.sources[DEFAULT] if chat.chosen else None
        length = context if context > old_context else 0
        vocabularies.write(folder, vocab_path, tokenizer, length, template)
        vocabularies.check(folder, tokenizer)


def _with_end_of_turn(generation: Config, token: int | None) -> Config:
    ends = generation["eos_token_id"]
    listed = ends if isinstance(ends, list) else [ends]
    if token is None or token in listed:
        return generation
    return generation | {"eos_token_id": [*listed, token]}


def _with_ends(config: Config, tokenizer: Tokenizer) -> Config:
    """A list of tokens that end generation keeps its others."""
    ends: Config = {"eos_token_id": tokenizer.end_token}
    if isinstance(listed := config.get("eos_token_id"), list):
        is_listed = tokenizer.end_token in listed
        ends["eos_token_id"] = listed if is_listed else [tokenizer.end_token, *listed]
    if tokenizer.start:
        ends["bos_token_id"] = tokenizer.start[0]
    return config | ends

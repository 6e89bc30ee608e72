"""Our layers and files against `transformers`, an implementation that we did not write."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy

from paxlite import config
from paxlite.data import tokenizers
from paxlite.data.batch import Batch
from paxlite.huggingface import writing
from paxlite.jobs import sampling, weights
from paxlite.jobs.job import Job
from paxlite.stages.trainee import HEAD
from tests import plain, runs
from tests.data.tokenizer_samples import SIZE, folder, gemma_files
from tests.huggingface.test_families import (
    DEEPSEEK,
    GEMMA,
    LINEAR,
    MIXTRAL,
    OTHER_DEEPSEEK,
    QWEN3_MOE,
    WINDOWS,
    YARN,
)
from tests.layers.test_latent_attention import BINDINGS as LATENT

pytestmark = pytest.mark.slow

SIZES = {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 256}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GPT2 = {"n_layer": 4, "n_embd": 32, "n_head": 4, "vocab_size": 256, "n_positions": 64}
CAPS = {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0}
GEMMA3 = GEMMA | {"head_dim": 8, "sliding_window_pattern": 3, "rope_scaling": LINEAR}
TINY = {
    "gpt2": ("gpt2", GPT2),
    "gpt2, untied": ("gpt2", GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False}),
    "llama 2": ("llama", SIZES | {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}),
    "llama 3": ("llama", SIZES | {"rope_parameters": LLAMA3, "head_dim": 16, "mlp_bias": True}),
    "mistral": ("mistral", SIZES | {"sliding_window": 5}),
    "qwen2": ("qwen2", SIZES | {"tie_word_embeddings": True}),
    "qwen3": (
        "qwen3",
        SIZES | WINDOWS | {"head_dim": 8, "max_window_layers": 2, "rope_parameters": dict(YARN)},
    ),
    "gemma2": ("gemma2", SIZES | GEMMA | CAPS | {"head_dim": 8}),
    "gemma3": ("gemma3_text", SIZES | GEMMA3),
    "mixtral": ("mixtral", SIZES | MIXTRAL | {"num_hidden_layers": 2}),
    "qwen3 moe": ("qwen3_moe", SIZES | QWEN3_MOE | WINDOWS | {"head_dim": 8}),
    "deepseek": ("deepseek_v3", SIZES | DEEPSEEK | {"num_hidden_layers": 3}),
    "deepseek, no dense layer": ("deepseek_v3", SIZES | OTHER_DEEPSEEK | {"num_hidden_layers": 2}),
}
# It has no bias in its router, and is given zeros.
LIKE_DEEPSEEK = ["--gin_file=llama.gin", "--gin_file=moe.gin", "--gin.USE_BIAS=False"]
LIKE_DEEPSEEK += [f"--gin.{name}={value}" for name, value in LATENT.items()]
LIKE_DEEPSEEK += ["--gin.Experts.scoring='sigmoid'", "--gin.Experts.shared_experts=1"]
TOKENS = np.random.default_rng(0).integers(255, size=(1, 24), dtype=np.int32)


def their_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(tokens).long()).logits.numpy()


def their_sample(model, tokens, count):
    import torch

    given = torch.tensor([tokens])
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(given, attention_mask=given * 0 + 1, **options)[0].tolist()


def job_of(file, *bindings, folder=None):
    loaded = config.load([str(file)], bindings)
    devices = jax.devices()[: loaded.experiment.mesh_shape().total.size]
    return Job(loaded.experiment, loaded.text, devices, folder)


def our_logits(job, tokens):
    executor, positions = job.executor, np.indices(tokens.shape, np.int32)[1]
    working = executor.prepare(weights.newest(job).weights)
    inputs = executor.place(Batch(tokens, tokens, tokens < 0, tokens * 0 + 1, positions))
    x = executor.last_layer(working, inputs, np.int32(0))
    return np.asarray(jax.jit(executor.model.logits)(*working[HEAD], x[0]))


def our_sample(job, tokens, count):
    model, by_bank = job.experiment.model, weights.newest(job).weights
    decoder = sampling.Decoder(model, job.executor.banks, by_bank, len(tokens) + count)
    for _ in range(count):
        tokens = [*tokens, int(decoder.logits(tokens).argmax())]
    return tokens


def tensors_in(folder):
    from safetensors.numpy import load_file

    tensors = {k: v for f in Path(folder).glob("*.safetensors") for k, v in load_file(f).items()}
    weights = {name: v for name, v in tensors.items() if not name.endswith(".attn.bias")}
    return {name: (v.dtype, v.shape, v.tobytes()) for name, v in weights.items()}


def tiny_random_model(transformers, name):
    import torch

    torch.manual_seed(0)
    kind, settings = copy.deepcopy(TINY[name])
    ends = {"bos_token_id": 255, "eos_token_id": 255}
    theirs = transformers.AutoConfig.for_model(kind, **settings, **ends)
    theirs = transformers.AutoModelForCausalLM.from_config(theirs)
    router_biases = (bias for name, bias in theirs.named_buffers() if name.endswith("_bias"))
    for weight in (*theirs.parameters(), *router_biases):  # Or biases would be zero, and norms one.
        weight.data += 0.2 * torch.randn(weight.shape)
    return theirs


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_random_model_of_each_family(name, transformers, paxlite, caplog, monkeypatch):
    theirs = tiny_random_model(transformers, name)
    theirs.save_pretrained("model", max_shard_size="50KB")
    Path("model.gin").write_text(paxlite("import", "model")[1])

    small = ["NUM_MICROBATCHES = 1", "BlockwiseAttention.block_size = 4"]
    split = ["NUM_STAGES = 2", f"LAYER_SPLIT = [1, {theirs.config.num_hidden_layers - 1}]"]
    layouts = [[], [*split, "ICI_MESH_SHAPE = [2, 1, 1, 2]", "FUSED_QKV = True"]]
    tokens = TOKENS
    if "NUM_EXPERTS" in Path("model.gin").read_text():
        layouts = [[*split, "ICI_MESH_SHAPE = {'stage': 2, 'expert': 2, 'model': 2}"]]
        tokens = TOKENS.reshape(2, -1)
    for more in layouts:
        ours = our_logits(job_of("model.gin", *small, *more), tokens)
        np.testing.assert_allclose(ours, their_logits(theirs, tokens), rtol=0, atol=1e-4)
    prompt = TOKENS[0, :7].tolist()
    assert our_sample(job_of("model.gin"), prompt, 9) == their_sample(theirs, prompt, 9)

    monkeypatch.setattr(writing, "FILE_BYTES", 40_000)
    assert paxlite("export", "--gin_file=model.gin", "--output_dir=out")[0] == 0
    assert tensors_in("out") == tensors_in("model")
    caplog.clear()
    again = transformers.AutoModelForCausalLM.from_pretrained("out")
    np.testing.assert_array_equal(their_logits(again, TOKENS), their_logits(theirs, TOKENS))
    assert not caplog.messages


@pytest.mark.parametrize("name", ["mixtral", "deepseek"])
def test_experts_that_are_saved_joined_are_the_same(name, transformers, paxlite):
    theirs = tiny_random_model(transformers, name)
    theirs.save_pretrained("apart")
    theirs.save_pretrained("joined", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in("joined")
    Path("model.gin").write_text(paxlite("import", "joined")[1])
    assert paxlite("export", "--gin_file=model.gin", "--output_dir=out")[0] == 0
    assert tensors_in("out") == tensors_in("apart")


def tiny_multimodal_gemma(transformers):
    import torch

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    parts = {"text_config": SIZES | GEMMA3 | {"vocab_size": SIZE}, "vision_config": vision}
    whole = transformers.AutoConfig.for_model("gemma3", **parts, mm_tokens_per_image=4)
    whole = transformers.AutoModelForCausalLM.from_config(whole)
    for weight in whole.parameters():
        weight.data += 0.2 * torch.randn(weight.shape)
    return whole


def test_the_language_model_is_taken_out_of_a_multimodal_gemma(transformers, paxlite):
    whole = tiny_multimodal_gemma(transformers)
    # Its tensors have one name in published files, and another in memory.
    for place, as_published in (("published", True), ("renamed", False)):
        whole.save_pretrained(folder(place, gemma_files()), save_original_format=as_published)
        _, text, log = paxlite("import", place)
        assert "tensors for images are passed over" in log
        Path("model.gin").write_text(text)
        assert paxlite("export", "--gin_file=model.gin", f"--output_dir={place}_out")[0] == 0
    assert tensors_in("published").keys() != tensors_in("renamed").keys()
    assert tensors_in("published_out") == tensors_in("renamed_out")

    alone = transformers.AutoModelForCausalLM.from_pretrained("published_out")
    assert type(alone).__name__ == "Gemma3ForCausalLM"
    np.testing.assert_allclose(their_logits(alone, TOKENS), their_logits(whole, TOKENS), atol=1e-6)
    text = "the  café<end_of_turn>"
    ours = tokenizers.load("published").encode(text).tolist()
    for place in ("published", "published_out"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(place)
        assert (tokenizer.encode(text), tokenizer.bos_token_id) == (ours, ours[0])


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gpt2", []),
        ("llama", ["--gin_file=llama.gin", "--gin.NUM_KV_HEADS=1", "--gin.USE_BIAS=True"]),
        ("mistral", ["--gin_file=llama.gin", "--gin.Attention.window=3"]),
        ("deepseek_v3", LIKE_DEEPSEEK),
    ],
)
def test_a_model_from_scratch_loads_with_no_warning(kind, more, transformers, paxlite, caplog):
    assert paxlite(*runs.flags("run", MAX_STEPS=2), *more)[0] == 0
    assert paxlite("export", "--job_log_dir=run", "--output_dir=out")[0] == 0
    caplog.clear()
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (theirs.config.model_type, caplog.messages) == (kind, [])
    tokens = np.array([tokenizer.encode("ça va\n!")], np.int32)
    assert bytes(tokens[0].tolist()) == tokenizer.decode(tokens[0]).encode() == "ça va\n!".encode()
    ours = our_logits(job_of("run/config.gin", "NUM_MICROBATCHES = 1", folder="run"), tokens)
    plain.assert_close(ours, their_logits(theirs, tokens), 1e-4)


@pytest.mark.parametrize(
    ("name", "split"),
    [("distilbert/distilgpt2", [2, 1, 3, 0]), ("HuggingFaceTB/SmolLM2-135M", [9, 5, 12, 4])],
)
def test_a_published_model(name, split, transformers, paxlite):
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-m", "paxlite", "import", name]
    done = subprocess.run(command, env=online, capture_output=True, text=True)
    if "the Hugging Face Hub does not give it" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    Path("model.gin").write_text(done.stdout)
    source = tokenizers.file_of(name).parent
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")

    prompt = "The capital of France is Paris, and the capital of Japan is"
    tokens = tokenizers.load(name).encode(prompt)[None].astype(np.int32)
    expected = their_logits(theirs, tokens)
    for more in ([], ["NUM_STAGES = 4", f"LAYER_SPLIT = {split}"]):
        ours = our_logits(job_of("model.gin", "NUM_MICROBATCHES = 1", *more), tokens)
        p, q = (scipy.special.log_softmax(x.astype(np.float64), -1) for x in (expected, ours))
        error, divergence = np.abs(ours - expected).max(), (np.exp(p) * (p - q)).sum(-1).max()
        assert (error < 1e-3, divergence < 1e-6) == (True, True), (error, divergence)

    assert paxlite("export", "--gin_file=model.gin", "--output_dir=out")[0] == 0
    assert tensors_in("out") == tensors_in(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    greedy = ["--gin_file=model.gin", f"--prompt={prompt}", "--temperature=0", "--max_tokens=12"]
    continued = tokenizer.decode(their_sample(theirs, tokenizer.encode(prompt), 12))
    assert paxlite("sample", *greedy)[1] == continued + "\n"

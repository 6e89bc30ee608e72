"""Checks a step and a checkpoint of a tiny model, on the run's mesh, schedule and storage."""

import contextlib
import dataclasses
import functools
import math
import os
import uuid

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from flax import traverse_util

from paxlite import trees
from paxlite.checkpoints import pieces
from paxlite.checkpoints.manifest import DamagedError, Manifest
from paxlite.checkpoints.restore import Restorer
from paxlite.checkpoints.store import SAVE_ADVICE, Store, without_base
from paxlite.data.batch import Batch
from paxlite.errors import RunError
from paxlite.experiment import Checkpointing
from paxlite.hardware import cluster
from paxlite.hardware.compiler_options import for_platform
from paxlite.jobs import attention_check, checkpoint_bench, experts_check
from paxlite.jobs.job import Job
from paxlite.jobs.kernel_check import Check
from paxlite.layers import Attention, DecoderBlock, Experts, FeedForward, Rotary, kernels
from paxlite.layers.blockwise import BlockwiseAttention
from paxlite.layers.choosing import AcceleratorKernel, AnyKernel
from paxlite.layers.embedding import TABLE
from paxlite.layers.experts.grouped import GroupedKernel
from paxlite.layers.experts.kernels import TileLoop
from paxlite.layers.language_model import LanguageModel
from paxlite.stages.train_step import BankState, weights_of
from paxlite.stages.trainee import EMBEDDING, HEAD
from paxlite.storage import paths
from paxlite.trees import Tree, Weights


class SmallRun:
    def __init__(self, real: Job) -> None:
        self._real = real

    @functools.cached_property
    def job(self) -> Job:
        """Its kernels are the portable ones, until the run's own have been checked."""
        return self._with(BlockwiseAttention(), TileLoop())

    def pipeline(self) -> str:
        job = self._with(
            self._checked_kernel(attention_check.CHECK) or BlockwiseAttention(),
            self._checked_kernel(experts_check.CHECK) or TileLoop(),
        )
        model, step = job.experiment.model, job.train_step
        batch = Batch.random(job.batch_size, model.max_seq_len, model.vocab_size, documents=2)
        cluster.together(lambda: step.compile(job.batch_size, with_init=True))
        state, inputs = step.init(), job.executor.place(batch, step.seed)
        by_bank, sums = job.executor.gradients(weights_of(state), inputs)
        as_state = {name: BankState(own, None) for name, own in by_bank.items()}
        gradients = pieces.copy_to_host(job.executor.banks, as_state)
        _, summary = step.update(state, by_bank, sums, inputs)

        plain = dataclasses.replace(self.job.experiment.model, dtype=np.dtype("float32"))
        loss, expected = _plain_loss_and_gradients(plain, step.seed, batch, job.local_device)
        errors = {"the loss": abs(float(summary["loss"]) / loss - 1)}
        for path, share in gradients.items():
            wanted = expected[path]
            for piece in share.pieces:
                missed = np.linalg.norm(piece.data / batch.counted.sum() - wanted[piece.where])
                name = f"the gradient of {'/'.join(path[1:])}"
                errors[name] = max(float(missed / np.linalg.norm(wanted)), errors.get(name, 0))
        worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
        is_exact = model.dtype == jnp.float32 and job.local_device.platform == "cpu"
        if not errors[worst] < (1e-3 if is_exact else 0.1):
            raise RunError(
                f"{worst} is {errors[worst]:.2%} off a plain model's. To find the cause, try "
                "again with SAVE_EVERYTHING, then with '1f1b', then with no COMPILER_OPTIONS."
            )
        return (
            f"A step of {model.num_layers} tiny layers on the run's layout gives a plain model's "
            f"loss and gradients, within {errors[worst]:.0e}."
        )

    def checkpoint(self) -> str:
        """In a new folder inside the run's, which is removed again."""
        home = paths.resolve(self._real.folder or "runs")
        folder = home / cluster.on_leader(lambda: f"doctor-{uuid.uuid4().hex[:8]}")
        absent = [] if paths.is_remote(home) else [p for p in folder.parents if not p.exists()]
        try:
            self._save_and_restore(folder)
        except (RunError, DamagedError) as error:
            raise RunError(
                f"{str(error).removesuffix(SAVE_ADVICE)}\nMake room in {home}, or give a "
                "--job_log_dir that every process can write to and see."
            ) from error
        finally:
            cluster.gather(None)  # None is still reading.
            if cluster.is_leader():
                with contextlib.suppress(OSError):
                    paths.remove(folder)
                    for made in absent:
                        os.rmdir(made)
        return f"One was written to {home} and read back.{self._room(home)}"

    def _save_and_restore(self, folder: epath.Path) -> None:
        job, banks = self.job, self.job.executor.banks
        state = pieces.copy_to_devices(
            banks, job.train_step.shapes, checkpoint_bench.fill_with_noise
        )
        store = Store(folder, Checkpointing(1, None, None, None), check_lock=lambda: None)
        store.save(banks, state, Manifest.of(1, job.config, job.experiment))
        store.wait()
        Restorer(job.train_step, job.config).load(folder / "1")  # It checks every checksum.

    def _room(self, home: epath.Path) -> str:
        experiment, free = self._real.experiment, paths.free_bytes(home)
        if free is None or not experiment.checkpointing.every_n_steps:
            return ""
        shapes, saving = self._real.train_step.shapes, experiment.checkpointing
        if experiment.model.lora and saving.init_from and not saving.with_base:
            shapes = without_base(shapes)
        leaves = jax.tree.leaves(shapes)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        figures = f"The run's own take about {size / 1e9:.3g} GB each, of {free / 1e9:.3g} GB free."
        if free < 2 * size:
            raise RunError(
                f"{home} has no room for one checkpoint to be written beside the last. {figures} "
                "Make room there, or give another --job_log_dir."
            )
        return f" {figures}"

    def _checked_kernel(self, check: Check) -> AnyKernel:
        """The accelerator's kernel that the run would use, if there is one."""
        for kernel, problem in check.asked(self._real):
            choice = check.choose(kernel, problem, self._real.abstract_device)
            if isinstance(choice.kernel, AcceleratorKernel):
                return choice.kernel
        return None

    def _with(self, kernel: kernels.Kernel, grouped_kernel: GroupedKernel) -> Job:
        """The run's job, with one tiny layer in each chunk and one row on each device."""
        real, mesh = self._real.experiment, self._real.shape
        stages, replicas, data, ways = mesh.stage, mesh.replica, mesh.batch_ways, mesh.model
        is_cpu = self._real.local_device.platform == "cpu"
        length, width, side = (16, 8, 32) if is_cpu else (256, 128, 128)
        feed_forward = self._like_the_runs(FeedForward(side * ways, init_std=0.1), grouped_kernel)
        heads = math.lcm(2, mesh.context) * ways
        attention = Attention(heads, ways, width, init_std=0.1, rotary=Rotary(), kernel=kernel)
        model = LanguageModel(
            block=DecoderBlock(nn.RMSNorm(), attention, feed_forward),
            num_layers=len(real.pipelining.route),
            model_dims=math.lcm(side, mesh.fsdp_ways),
            vocab_size=64 * ways,
            max_seq_len=math.lcm(length, mesh.context),
            norm=nn.RMSNorm(),
            tie_embeddings=real.model.tie_embeddings,
            init_std=0.1,
            dtype=real.model.dtype,
        )
        microbatches = real.pipelining.num_microbatches
        if not callable(real.pipelining.schedule):  # The user's own may need its count.
            microbatches = min(microbatches, 2 * stages)
        pipelining = dataclasses.replace(
            real.pipelining, num_microbatches=microbatches, layer_split=(1,) * model.num_layers
        )
        return self._real.resized(model, pipelining, rows=microbatches * replicas * data)

    def _like_the_runs(self, dense: FeedForward, kernel: GroupedKernel) -> nn.Module:
        """Experts, if the run has any. A token takes all, so rounding cannot change its choice."""
        for part, _ in self._real.experiment.model.parts:
            if isinstance(part, Experts):
                count = max(2, self._real.shape.expert)
                # With a capacity, tokens travel in another way. This one drops none.
                capacity = None if part.capacity is None else 1.0
                return Experts(dense, count, count, capacity=capacity, kernel=kernel)
        return dense


def _plain_loss_and_gradients(
    model: LanguageModel, seed: int, batch: Batch, device: jax.Device
) -> tuple[float, dict[trees.Path, np.ndarray]]:
    """From `jax.grad` on one device, with the gradients by their paths in a checkpoint."""

    def init(key: jax.Array) -> Weights:
        init_layer = functools.partial(model.traced_at(0).init, model.layers_key(key))
        layers = jax.vmap(init_layer)(jnp.arange(model.num_layers))
        ends = {EMBEDDING: model.init_embedding(key), HEAD: model.init_head(key)}
        return nn.meta.unbox(ends | {"layers": layers})

    def loss(weights: Weights, batch: Batch) -> jax.Array:
        def layer(x: jax.Array, own: Weights) -> tuple[Tree, None]:
            given = x, batch.segment_ids, batch.positions
            return model.block_at(0).apply({"params": own}, *given), None

        x, _ = jax.lax.scan(layer, model.embed(weights[EMBEDDING], batch), weights["layers"])
        logits = model.logits({TABLE: weights[EMBEDDING][TABLE]} | weights[HEAD], x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()

    jit = functools.partial(jax.jit, compiler_options=dict(for_platform(device.platform, {})))
    # So many at a time. On a large mesh, all would not fit a device.
    rows = math.gcd(len(batch.tokens), 16)
    parts = [Batch(*(x[at : at + rows] for x in batch)) for at in range(0, len(batch.tokens), rows)]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        weights, both = jit(init)(jax.random.key(seed)), jit(jax.value_and_grad(loss))
        each = [jax.device_get(both(weights, part)) for part in parts]
    value, gradients = jax.tree.map(lambda *of_parts: np.mean(of_parts, axis=0), *each)
    stacked = gradients.pop("layers")
    layers = (jax.tree.map(lambda g, i=i: g[i], stacked) for i in range(model.num_layers))
    gradients["layers"] = {str(index): layer for index, layer in enumerate(layers)}
    return float(value), traverse_util.flatten_dict({"weights": gradients})

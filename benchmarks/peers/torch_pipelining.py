"""One rank of the benchmark's model in `torch.distributed.pipelining`. `speed.py` starts it.

Embeddings are untied, which spares PyTorch the exchange that paxlite makes for a tied table. Its
experts have no balance loss, and count no loads.
"""

import itertools
import json
import os
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn import functional

from paxlite.hardware.host import keep_freed_memory

settings = SimpleNamespace(**json.loads(sys.argv[1]))
WIDTH, LENGTH, HEADS = settings.width, settings.length, settings.heads
Norm = nn.RMSNorm if settings.llama else lambda width: nn.LayerNorm(width, bias=False)
HALF = WIDTH // HEADS // 2
ANGLES = torch.outer(torch.arange(LENGTH), 10_000 ** (-torch.arange(HALF) / HALF))
SIN, COS = ANGLES.sin(), ANGLES.cos()


def rotate(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * COS - second * SIN, second * COS + first * SIN], dim=-1)


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, settings.hidden, bias=False)
        self.gate = nn.Linear(WIDTH, settings.hidden, bias=False) if settings.llama else None
        self.down = nn.Linear(settings.hidden, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate:
            return self.down(functional.silu(self.gate(x)) * self.up(x))
        return self.down(functional.gelu(self.up(x)))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        matrices = lambda *shape: nn.Parameter(0.02 * torch.randn(settings.experts, *shape))
        self.router = nn.Linear(WIDTH, settings.experts, bias=False)
        self.up, self.down = matrices(WIDTH, settings.hidden), matrices(settings.hidden, WIDTH)
        self.gate = matrices(WIDTH, settings.hidden) if settings.llama else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, experts = self.router(tokens).softmax(-1).topk(settings.choices)
        weights, order = weights / weights.sum(-1, keepdim=True), experts.flatten().argsort()
        ends = experts.flatten().bincount(minlength=settings.experts).cumsum(0, dtype=torch.int32)
        token_of_row = order // settings.choices
        rows = tokens.index_select(0, token_of_row)
        hidden = torch._grouped_mm(rows, self.up, ends)
        if self.gate is None:
            hidden = functional.gelu(hidden)
        else:
            hidden = functional.silu(torch._grouped_mm(rows, self.gate, ends)) * hidden
        results = torch._grouped_mm(hidden, self.down, ends) * weights.flatten()[order, None]
        return torch.zeros_like(tokens).index_add_(0, token_of_row, results).view(x.shape)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = Norm(WIDTH), Norm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward = Experts() if settings.experts else FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(len(x), LENGTH, 3, HEADS, -1)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        if settings.llama:
            q, k = rotate(q), rotate(k)
        context = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(context.transpose(1, 2).reshape(x.shape))
        return x + self.feed_forward(self.feed_forward_norm(x))


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(settings.vocab, WIDTH)
        self.positions = 0 if settings.llama else nn.Parameter(torch.zeros(LENGTH, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table(tokens) + self.positions


def chunk(index: int) -> nn.Module:
    parts: list[nn.Module] = [Embedding()] if index == 0 else []
    parts += [Block() for _ in range(settings.split[index])]
    if index == len(settings.split) - 1:
        parts += [Norm(WIDTH), nn.Linear(WIDTH, settings.vocab, bias=False)]
    return nn.Sequential(*parts)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{settings.folder}/meet", rank=settings.rank, world_size=2
    )
    count, is_v = len(settings.split), len(settings.split) == 4
    own = [settings.rank, count - 1 - settings.rank] if is_v else [settings.rank]
    stages = [pipelining.PipelineStage(chunk(i), i, count, torch.device("cpu")) for i in own]
    if is_v:
        schedule = pipelining.ScheduleZBVZeroBubble(stages, settings.microbatches, cross_entropy)
    else:
        schedule = pipelining.Schedule1F1B(stages[0], settings.microbatches, cross_entropy)
    weights = list(itertools.chain(*(stage.submod.parameters() for stage in stages)))
    optimizer = torch.optim.AdamW(weights, lr=3e-4, fused=True)
    profile = torch.profiler.profile() if settings.profiles else None
    for step in range(1, settings.steps + 1):
        if profile and step == settings.steps:
            profile.start()
        started = time.monotonic()
        tokens = torch.randint(settings.vocab, (settings.rows, LENGTH + 1))
        inputs = [tokens[:, :-1].contiguous()] if 0 in own else []
        targets = tokens[:, 1:].contiguous() if count - 1 in own else None
        schedule.step(*inputs, target=targets, return_outputs=False)
        squared_norm = nn.utils.get_total_norm([weight.grad for weight in weights]) ** 2
        dist.all_reduce(squared_norm)
        nn.utils.clip_grads_with_norm_(weights, 1.0, squared_norm.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        if settings.rank == 0:
            with open(f"{settings.folder}/metrics.jsonl", "a") as metrics:
                print(json.dumps({"step_seconds": time.monotonic() - started}), file=metrics)
    if profile:
        profile.stop()
        microseconds = {each.key: each.self_cpu_time_total for each in profile.key_averages()}
        with open(f"{settings.folder}/profile_{settings.rank}.json", "w") as file:
            json.dump(microseconds, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

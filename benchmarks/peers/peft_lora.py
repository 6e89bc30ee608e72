"""LoRA with `peft`, on the batches that `benchmarks/fine_tuning.py` has saved."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def main(model: str, folder: str, batches: str, rank: int, microbatches: int) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    adapters = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    adapted = peft.get_peft_model(base, adapters).train()
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=0, fused=True)
    stored = np.load(batches)
    for step in zip(*(torch.tensor(stored[name]).long() for name in stored), strict=True):
        started, total, count = time.monotonic(), 0.0, (step[-1] >= 0).sum()
        for tokens, positions, labels in zip(*(x.chunk(microbatches) for x in step), strict=True):
            # Without a cache, it keeps documents apart by where their positions start again.
            logits = adapted(input_ids=tokens, position_ids=positions, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), labels.flatten(), reduction="sum"
            )
            (loss / count).backward()
            total += float(loss.detach() / count)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with Path(folder, "metrics.jsonl").open("a") as log:
            print(json.dumps({"loss": total, "step_seconds": time.monotonic() - started}), file=log)
    saved = Path(folder, "checkpoints", "last")
    adapted.save_pretrained(saved)
    torch.save(optimizer.state_dict(), saved / "optimizer.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

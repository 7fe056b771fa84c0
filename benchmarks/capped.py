"""Trains a Llama of 8 B parameters with everything offloaded, on at most 24 GB of a GPU."""

import argparse
import time
from typing import Any

import torch
import transformers

import thalweg
from benchmarks.timing import describe_machine, print_table
from benchmarks.under_trainer import SIZES

CAP = 24 << 30
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capped", description=__doc__)
    parser.add_argument("--model", choices=["8b", "tiny"], default="8b")
    is_tiny = parser.parse_args().model == "tiny"
    print(describe_machine("cuda"))
    if not is_tiny:
        torch.cuda.set_per_process_memory_fraction(min(CAP / torch.cuda.mem_get_info()[1], 1.0))
    with torch.device("cuda"):
        build: Any = transformers.AutoModelForCausalLM.from_config
        config = transformers.LlamaConfig(**(SIZES["tiny"].config if is_tiny else LLAMA_8B))
        model = build(config, dtype=torch.bfloat16).train()
        batch = torch.arange(16 if is_tiny else 1024)[None] % 256
    if not is_tiny:
        model.gradient_checkpointing_enable()
    optimizer = thalweg.optim.AdamW(
        model.parameters(), 1e-4, max_grad_norm=1.0, state_bits=8, grad_bits=8, offload="all"
    )

    def row(step: int) -> list[object]:
        start = time.perf_counter()
        for _ in range(2):
            (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return [
            step,
            float(loss.detach()),
            time.perf_counter() - start,
            torch.cuda.max_memory_allocated() / 1e9,
        ]

    print_table("Two micro-batches a step", ["Step", "Loss", "Seconds", "Peak GB"], map(row, range(1, 4)))


if __name__ == "__main__":
    main()

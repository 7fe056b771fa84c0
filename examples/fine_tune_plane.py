"""Fine-tune a language model with an EMA under Hugging Face's Trainer, and draw the run's loss landscape.

    python -m examples.fine_tune_plane

It trains distilgpt2 on Python's language reference, and writes 8 GB of checkpoints to out/fine-tune/.
"""

import argparse
import pydoc_data.topics
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import thalweg
from thalweg.integrations.transformers import attach

LENGTH, HELD_OUT, MEASURED = 64, 64, 12


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.fine_tune_plane", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--grid", type=int, default=13)
    parser.add_argument("--out", type=Path, default=Path("out/fine-tune"))
    arguments = parser.parse_args()
    out = arguments.out
    if any(out.glob("checkpoint-*")):
        parser.error(f"{out} holds another run's checkpoints: delete it, or choose another --out")

    torch.manual_seed(0)
    text = re.sub(" +", " ", "\n".join(dict.fromkeys(pydoc_data.topics.topics.values())))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    held_out, train = rows[torch.randperm(len(rows))].tensor_split([HELD_OUT])

    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
    optimizer = thalweg.optim.AdamW(model.parameters(), lr=3e-4, state_bits=8)
    settings = TrainingArguments(
        str(out),
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        lr_scheduler_type="constant",
        save_steps=max(arguments.steps // 8, 1),
        dataloader_pin_memory=False,
        save_only_model=True,
        report_to=[],
    )
    examples: Any = [{"input_ids": row, "labels": row} for row in train]
    trainer = Trainer(model, settings, train_dataset=examples, optimizers=(optimizer, None))
    attach(trainer, thalweg.EMA(model, decay=0.99))
    trainer.train()
    trainer.save_model(str(out / "average"))

    @torch.no_grad()
    def loss(model: Any, rows: torch.Tensor = held_out[:MEASURED]) -> float:
        batches = rows.to(model.device).split(4)
        return sum(float(model(batch, labels=batch).loss) for batch in batches) / len(batches)

    plane = thalweg.Plane.fit(out.glob("checkpoint-*"))
    surface = plane.evaluate(
        model,
        lambda model: {"held-out loss": loss(model)},
        arguments.grid,
        points={"average": out / "average"},
    )
    for suffix in ("png", "html", "json"):
        surface.save(out / f"plane.{suffix}", title=f"Fine-tuning {arguments.model}")

    print(f"Held-out loss on {held_out.numel():,} tokens:")
    last = out / f"checkpoint-{arguments.steps}"
    for label, folder in {
        "pretrained": arguments.model,
        "last checkpoint": last,
        "average": out / "average",
    }.items():
        print(f"{label:>16}  {loss(AutoModelForCausalLM.from_pretrained(folder), held_out):.3f}")
    print(f"The pictures are {out}/plane.png and plane.html.")


if __name__ == "__main__":
    main()

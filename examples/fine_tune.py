"""Fine-tunes a language model on a text file with float32 weights, bf16 weights, and 8-bit state."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.precision import MODES, Mode, Stored, bytes_per_parameter

LENGTH = 64
BATCH = 2
HELD_OUT = 16
MEASUREMENTS = 6


def run(mode: Mode, arguments: argparse.Namespace, rows: Tensor) -> tuple[dict[int, float], float]:
    """The held-out loss by step, and the bytes held for each parameter. Dropout is off, so runs compare."""
    model = Stored(AutoModelForCausalLM.from_pretrained(arguments.model), mode.dtype).to(rows.device).eval()
    optimizer = mode.adamw(model.parameters(), lr=arguments.lr, **mode.options)
    held_out, train = rows[:HELD_OUT], rows[HELD_OUT:]
    losses = {}
    for step in track(range(arguments.steps + 1), mode.name):
        if step > 0:
            batch = train[torch.arange(step * BATCH, (step + 1) * BATCH) % len(train)]
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        if step == arguments.steps or step % max(arguments.steps // MEASUREMENTS, 1) == 0:
            with torch.no_grad():
                losses[step] = model(held_out, labels=held_out).loss.item()
    return losses, bytes_per_parameter(optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out"))
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < (least := (HELD_OUT + BATCH) * LENGTH):
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens; it needs {least} or more")
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(arguments.device)
    results = {mode.name: run(mode, arguments, rows) for mode in MODES}

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    panel = figure.subplots()
    styles = [("black", "-", 3), ("#D55E00", "-", 1.5), ("#56B4E9", "--", 1.5), ("#F0E442", ":", 2)]
    reference = results[MODES[0].name][0][arguments.steps]
    print("| Mode | Bytes a parameter | Held-out loss | Against float32 |\n|---|---|---|---|")
    for (name, (losses, held)), (colour, dashes, width) in zip(results.items(), styles, strict=True):
        panel.plot(
            list(losses), list(losses.values()), color=colour, linestyle=dashes, linewidth=width, label=name
        )
        last = losses[arguments.steps]
        print(f"| {name} | {held:.2f} | {last:.4f} | {last / reference - 1:+.2%} |")
    panel.set(xlabel="step", ylabel="held-out loss")
    panel.legend()
    arguments.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out / "fine-tune.png", dpi=110)
    print(f"The loss curves are in {arguments.out / 'fine-tune.png'}")


if __name__ == "__main__":
    main()

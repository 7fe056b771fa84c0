"""Average two differently perturbed copies of a language model, and run the result with transformers.

    python -m examples.soup

The noise stands in for two fine-tuning runs. distilgpt2 ties its output layer to its embedding. One copy is
saved as a sharded folder, which holds that weight once, and the other as a .pt file, which holds both names.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from thalweg.checkpoints import average_checkpoints

TEXT = (
    "A river finds the lowest line through its valley. Boats follow that line because the water is deepest "
    "there, and countries often draw their borders along it. After a flood the line may move, and then the "
    "maps have to be drawn again."
)


@torch.no_grad()
def perturbed(name: str, noise: float, seed: int) -> Any:
    """The model, with noise of `noise` times each matrix's standard deviation added to it."""
    model = AutoModelForCausalLM.from_pretrained(name)
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        if param.dim() > 1:
            param.add_(noise * param.std() * torch.randn(param.shape, generator=generator))
    return model


@torch.no_grad()
def report(label: str, model: Any, tokenizer: Any) -> None:
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    perplexity = model(tokens, labels=tokens).loss.exp()
    prompt = tokenizer("The river runs", return_tensors="pt")
    words = model.generate(**prompt, max_new_tokens=10, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(f"{label:<9} perplexity {perplexity:6.1f}  {tokenizer.decode(words[0])!r}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--noise", type=float, default=0.1)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    report("original", AutoModelForCausalLM.from_pretrained(arguments.model), tokenizer)
    first, second = (perturbed(arguments.model, arguments.noise, seed) for seed in (1, 2))
    report("copy 1", first, tokenizer)
    report("copy 2", second, tokenizer)

    with tempfile.TemporaryDirectory() as name:
        folder, file, output = Path(name, "first"), Path(name, "second.pt"), Path(name, "soup")
        first.save_pretrained(folder, max_shard_size="200MB")
        tokenizer.save_pretrained(folder)
        torch.save({"model": second.state_dict(), "step": 1000}, file)

        average_checkpoints([folder, file], output)

        soup = AutoModelForCausalLM.from_pretrained(output)
        report("average", soup, AutoTokenizer.from_pretrained(output))
        ones, others = first.state_dict(), second.state_dict()
        error = max((w - (ones[key] + others[key]) / 2).abs().max() for key, w in soup.state_dict().items())
        tied = soup.get_output_embeddings().weight is soup.get_input_embeddings().weight
        print(f"largest difference from the mean in memory: {error:g}; still tied: {tied}")


if __name__ == "__main__":
    main()

"""Peak memory of a whole run with each AdamW, and what stepping in backward holds and costs."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import thalweg
from benchmarks.fine_tune import MODES, Mode, megabytes
from benchmarks.shapes import SHAPES
from benchmarks.timing import describe_machine, interleaved, print_table
from thalweg.integrations.transformers import attach

STEPS = 4
TOKENS = 32


def _train(model: Any, optimizer: torch.optim.Optimizer, tokens: int = TOKENS) -> None:
    batch = torch.arange(tokens, device=model.device)[None]
    model(batch, labels=batch, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _start(mode: Mode, source: str | Path) -> tuple[Any, torch.optim.Optimizer]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=mode.dtype).train()
    optimizer = getattr(importlib.import_module(mode.module), mode.name)(model.parameters(), **mode.options)
    if mode.in_backward:
        thalweg.step_in_backward(model, optimizer)
    return model, optimizer


def _under_trainer(mode: Mode, source: str | Path, folder: Path) -> None:
    """With its clipping, and 8 micro-batches a step."""
    model, optimizer = _start(mode, source)
    examples: Any = [{"input_ids": row, "labels": row} for row in torch.arange(TOKENS).expand(8, -1)]
    options: Any = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        str(folder / "run"), max_steps=2, save_steps=2, use_cpu=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, optimizers=(optimizer, None))
    trainer.remove_callback(transformers.PrinterCallback)
    attach(trainer)
    trainer.train()


def peak_of_run(mode: Mode, name: str, folder: Path, way: str) -> float:
    """Load, train and save, in MB over what imports take. A tiny model of the same kind does those first."""
    config = AutoConfig.from_pretrained(
        name, num_hidden_layers=1, vocab_size=TOKENS, bos_token_id=0, eos_token_id=0
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "tiny")
    _under_trainer(mode, folder / "tiny", folder) if way == "trainer" else _train(
        *_start(mode, folder / "tiny")
    )
    at_start = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    if way == "trainer":
        _under_trainer(mode, name, folder)
        return megabytes("VmHWM") - at_start

    resumes = way == "resume"
    model, optimizer = _start(mode, folder / "first" if resumes else name)
    if resumes:
        optimizer.load_state_dict(torch.load(folder / "first/optimizer.pt"))
    for _ in range(STEPS):
        _train(model, optimizer)
    out = folder / ("second" if resumes else "first")
    model.save_pretrained(out)
    torch.save(optimizer.state_dict(), out / "optimizer.pt")
    return megabytes("VmHWM") - at_start


def peaks(name: str, modes: list[str], ways: dict[str, str]) -> None:
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:

        def both(mode: Mode) -> list[float]:
            with tempfile.TemporaryDirectory() as folder:
                return [pool.submit(peak_of_run, mode, name, Path(folder), way).result() for way in ways]

        found = {key: both(MODES[key]) for key in dict.fromkeys(["float32", *modes])}
    rows = ([MODES[key].label, *own, f"{max(own) / max(found['float32']):.0%}"] for key, own in found.items())
    print_table(
        f"Peak resident MB of {name}",
        ["AdamW", *ways.values(), "Of float32's"],
        rows,
    )


def gradients_alive() -> None:
    params = nn.ParameterList(torch.zeros(shape, dtype=torch.bfloat16) for shape in SHAPES["gpt2-large"])
    optimizer = thalweg.optim.SGD(params.parameters(), master_weights=False)
    listed, alive = list(params), []
    for param in listed:
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.nbytes for p in listed if type(p.grad) is torch.Tensor))
        )
    with thalweg.step_in_backward(params, optimizer):
        loss = torch.zeros(())
        for param in listed:
            loss = loss + (param.sum() * 2).float()
        loss.backward()
        optimizer.step()
    sizes = [param.nbytes / 1e6 for param in listed]
    print_table(
        "Gradients of `gpt2-large` in bf16, MB",
        ["All", "The largest", "Most alive in backward"],
        [[sum(sizes), max(sizes), max(alive) / 1e6]],
    )


def iterations(name: str, rounds: int) -> None:
    def row(label: str, mode: Mode, tokens: int) -> list[object]:
        twins = [_start(dataclasses.replace(mode, in_backward=on), name) for on in (False, True)]
        for twin in twins:
            _train(*twin, tokens)
        torch.testing.assert_close(twins[0][0].state_dict(), twins[1][0].state_dict(), rtol=0, atol=0)
        model, optimizer = twins[0]
        del twins, twin

        with contextlib.ExitStack() as handle:

            def switch(way: str) -> None:
                """One model serves both ways. An untimed iteration leaves the heap as that way does."""
                handle.close()
                if way == "in backward":
                    handle.enter_context(thalweg.step_in_backward(model, optimizer))
                _train(model, optimizer, tokens)

            ways = dict.fromkeys(["ordinary", "in backward"], lambda: _train(model, optimizer, tokens))
            ordinary, in_backward = interleaved(ways, rounds=rounds, before=switch).values()
        return [label, tokens, ordinary, in_backward, in_backward / ordinary]

    wide = dataclasses.replace(MODES["bf16"], dtype=torch.float32)
    cases = {"float32": wide, "bf16": MODES["bf16"], "bf16, 8-bit, no master weights": MODES["no-master"]}
    rows = (row(label, mode, tokens) for label, mode in cases.items() for tokens in (TOKENS, 256))
    print_table(f"An iteration of {name}, ms", ["AdamW", "Tokens", "Ordinary", "In backward", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    sections = ["peaks", "trainer", "gradients", "time"]
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print(describe_machine("cpu"))
    if "peaks" in arguments.only:
        peaks(
            arguments.model, arguments.modes, {"start": "Load, train, save", "resume": "Resume, train, save"}
        )
    if "trainer" in arguments.only:
        modes = [name for name in arguments.modes if not MODES[name].in_backward]
        peaks(arguments.model, modes, {"trainer": "Under `Trainer`"})
    if "gradients" in arguments.only:
        gradients_alive()
    if "time" in arguments.only:
        iterations(arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()

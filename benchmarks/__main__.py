"""Runs the benchmarks and prints the tables of docs/benchmarks.md."""

import argparse
from collections.abc import Callable

from benchmarks import calls, files, gradients, more_rules, pieces, planes, record, shards, steps
from benchmarks.shapes import SHAPES
from benchmarks.timing import describe_machine

SECTIONS: dict[str, Callable[[steps.Bench], None]] = {
    "rules": steps.rules,
    "sums": more_rules.with_sums,
    "muon": more_rules.muon,
    "custom": pieces.custom,
    "scaling": pieces.scaling,
    "host": steps.host,
    "fusion": steps.fusion,
    "formats": steps.formats,
    "layouts": steps.layouts,
    "gradients": gradients.gradients,
    "offload": gradients.offload,
    "record": record.record,
    "shards": shards.shards,
    "calls": calls.calls,
    "files": lambda _: files.averaging(),
    "planes": lambda _: planes.planes(),
}


QUICK = {
    "formats": ["gpt2"],
    "layouts": ["resnet50"],
    "rules": ["lora", "resnet50"],
    "fusion": ["lora", "resnet50"],
    "host": [],
}
"""What runs on the CPU with no options: each section, and its shapes."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--all", action="store_true", help="every section, on every shape")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--rules", nargs="+", choices=steps.RULES, default=list(steps.RULES))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--in-a-row", type=int, help="steps to time between waits; by default 1, or 10 on a GPU"
    )
    parser.add_argument("--compiled", action="store_true", help="on a GPU, also time torch.compile's steps")
    parser.add_argument("--tiny", action="store_true", help="shrink the shapes, only to see that all runs")
    arguments = parser.parse_args()
    usual = ["lora", "resnet50", "gpt2"] if arguments.device == "cpu" else ["lora", "gpt2", "gpt2-large"]
    quick = arguments.device == "cpu" and not (arguments.only or arguments.all)
    print(describe_machine(arguments.device))
    for name in QUICK if quick else arguments.only or SECTIONS:
        shapes = arguments.shapes or (QUICK[name] if quick else usual)
        SECTIONS[name](
            steps.Bench(
                arguments.device,
                shapes,
                arguments.rules,
                arguments.rounds,
                arguments.in_a_row or (10 if arguments.device == "cuda" else 1),
                arguments.compiled,
                arguments.tiny,
            )
        )


if __name__ == "__main__":
    main()

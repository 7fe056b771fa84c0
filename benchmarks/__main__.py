"""Runs the benchmarks and prints the tables of docs/benchmarks.md."""

import argparse

from benchmarks import steps
from benchmarks.shapes import SHAPES
from benchmarks.timing import describe_machine

SECTIONS = {section.__name__: section for section in (steps.rules, steps.host, steps.fusion, steps.formats)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--rules", nargs="+", choices=steps.RULES, default=list(steps.RULES))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    usual = ["lora", "resnet50", "gpt2"] if arguments.device == "cpu" else ["lora", "gpt2", "gpt2-large"]
    bench = steps.Bench(arguments.device, arguments.shapes or usual, arguments.rules, arguments.rounds)
    print(describe_machine(bench.device))
    for name in arguments.only:
        SECTIONS[name](bench)


if __name__ == "__main__":
    main()

"""Reads the machine code that NVRTC makes of the GPU's kernels, which needs no GPU.

    python -m benchmarks.machine_code            AdamW's registers and instructions on sm_90
    python -m benchmarks.machine_code --check    Also compile every kernel; fail on a spill or a missed limit

It needs `thalweg_compile` from the C++ benchmarks, and `cuobjdump` and `nvdisasm` on PATH.
THALWEG_NVRTC chooses the compiler.
"""

import argparse
import dataclasses
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import print_table

COMPILER = "build/cpp/benchmarks/cpp/thalweg_compile"
CHECKED = {75: "all", 90: "all", 80: "adamw", 100: "adamw", 120: "adamw"}
ELEMENTS_A_THREAD = 8192 // 256
"""A chunk, over a thread block."""


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    conditional: bool
    target: int | None
    """The address that it branches to."""


def _output(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def compiled(capability: int, which: str, folder: Path) -> tuple[str, dict[Path, float]]:
    """Return NVRTC's version, and each kernel's file of machine code with the seconds that it took."""
    folder.mkdir()
    version, *lines = _output(COMPILER, folder, capability, which).splitlines()
    return version, {folder / f"{name}.cubin": float(seconds) for name, seconds in map(str.split, lines)}


def resources(cubin: Path) -> dict[str, int]:
    """REG, STACK, SHARED and LOCAL, for the greediest function."""
    found = re.findall(
        r"(REG|STACK|SHARED|LOCAL):(\d+)", _output("cuobjdump", "--dump-resource-usage", cubin)
    )
    return {name: max(int(value) for key, value in found if key == name) for name, _ in found}


def disassembled(cubin: Path) -> dict[int, Instruction]:
    """By address."""
    code = {}
    line = r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+)([^;]*);"
    for address, guard, name, operands in re.findall(line, _output("cuobjdump", "--dump-sass", cubin)):
        target = int(operands.split()[-1], 16) if name.startswith("BRA") else None
        conditional = bool(guard) or (target is not None and "," in operands)
        code[int(address, 16)] = Instruction(name, conditional, target)
    return code


def common_path(code: dict[int, Instruction], start: int, end: int) -> list[str]:
    """The shortest way between two addresses that makes all its loads and stores and calls nothing.

    Calls are the slow cases of division and square root. An instruction that is predicated off still counts,
    since it is still issued.
    """
    best = {start: [code[start].name]}

    def cost(path: list[str]) -> tuple[int, int]:
        return -sum(name.startswith(("LDG", "STG")) for name in path), len(path)

    for address in range(start, end, 16):
        here = code[address]
        if address not in best or (here.name.startswith("CALL") and not here.conditional):
            continue
        leaves = here.name.startswith(("BRA", "EXIT")) and not here.conditional
        for following in [] if leaves else [address + 16], [here.target] if here.target else []:
            for to in following:
                if address < to <= end:
                    path = [*best[address], code[to].name]
                    best[to] = min(best.get(to, path), path, key=cost)
    return best[end]


def instructions(cubin: Path, width: int) -> tuple[float, float]:
    """For each element: the main loop's, and those that a thread runs before it."""
    code = disassembled(cubin)
    last_exit = max(address for address, one in code.items() if one.name == "EXIT")
    loops = [(one.target, at) for at, one in code.items() if one.target and one.target < at <= last_exit + 16]
    start, end = max(loops, key=lambda loop: loop[1] - loop[0])
    return len(common_path(code, start, end)) / width, len(common_path(code, 0, start)) / ELEMENTS_A_THREAD


def report(capability: int, folder: Path) -> Iterator[str]:
    """Print AdamW's figures, and yield each limit that they miss."""
    version, cubins = compiled(capability, "headline", folder)
    rows = {}
    for cubin, seconds in cubins.items():
        dtype, bits, layout, width = cubin.stem.split("_")
        loop, before = instructions(cubin, int(width))
        rows[dtype, bits, layout] = resources(cubin)["REG"], loop + before, seconds
    print_table(
        f"AdamW's machine code for sm_{capability}, from NVRTC {version}",
        ["Weights", "State bits", "Layout", "Registers", "Instructions an element", "Seconds to compile"],
        [[*key, *figures] for key, figures in rows.items()],
    )
    plain, turned = rows["bfloat16", "8", "contiguous"], rows["bfloat16", "8", "channels-last"]
    if max(plain[0], turned[0]) > 64:
        yield "bf16 and 8-bit takes over 64 registers"
    if plain[1] > 110:
        yield "bf16 and 8-bit takes over 110 instructions an element"
    if turned[1] > 1.3 * plain[1]:
        yield "channels-last takes over 1.3 times the instructions of contiguous"


def spills(folder: Path, capability: int) -> list[str]:
    version, cubins = compiled(capability, CHECKED[capability], folder / str(capability))
    print(f"NVRTC {version} compiled {len(cubins)} kernels for sm_{capability}", flush=True)
    used = {cubin.stem: resources(cubin) for cubin in cubins}
    return [f"{name} spills on sm_{capability}" for name, one in used.items() if one["STACK"] or one["LOCAL"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machine_code", description=__doc__)
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        faults = list(report(arguments.capability, Path(folder, "headline")))
        if arguments.check:
            for more in pool.map(functools.partial(spills, Path(folder)), CHECKED):
                faults += more
            sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

"""Reads the machine code that NVRTC makes of the GPU's kernels, which needs no GPU.

    python -m benchmarks.machine_code            AdamW's pass and the sums, on sm_90
    python -m benchmarks.machine_code --check    Also compile every kernel; fail on a spill or a missed limit

With `--share K N`, it compiles only one of N shares of those kernels for each GPU.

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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import print_table

COMPILER = "build/cpp/benchmarks/cpp/thalweg_compile"
CHECKED = {75: "all", 90: "all", 80: "adamw", 100: "adamw", 120: "adamw"}
ELEMENTS_A_THREAD = 8192 // 256
"""A chunk, over a thread block."""
SUMS = {
    "lines": "Adafactor: rows and columns",
    "updates": "Adafactor: updates and weights",
    "absolute": "Adafactor, absolute: updates",
    "distances": "Prodigy",
}
LEAST_IN_FLIGHT = 32_000
"""On a multiprocessor. An H100's 132 need 18 KB each, to move 3.35 TB/s with 700 ns of latency."""
MOST_FLOAT64 = 1.0
"""For an element. An RTX 4090 does 1.3 in the time that it reads a bf16 one."""


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    conditional: bool
    target: int | None
    """The address that it branches to."""
    operands: str

    @property
    def bytes_loaded(self) -> int:
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.name)
        return 0 if not self.name.startswith("LDG") else int(bits[1]) // 8 if bits else 4

    @property
    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


def _output(*command: object) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def compiled(capability: int, which: str, folder: Path, *share: int) -> tuple[str, dict[Path, float]]:
    """Return NVRTC's version, and each kernel's file of machine code with the seconds that it took."""
    folder.mkdir()
    version, *lines = _output(COMPILER, folder, capability, which, *share).splitlines()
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
        code[int(address, 16)] = Instruction(name, conditional, target, operands)
    return code


def _moves_memory(one: Instruction) -> bool:
    return one.name.startswith(("LDG", "STG"))


def common_path(
    code: dict[int, Instruction],
    start: int,
    end: int,
    is_wanted: Callable[[Instruction], bool] = _moves_memory,
) -> list[Instruction]:
    """The shortest way between two addresses that makes all its loads and stores and calls nothing.

    Calls are the slow cases of division and square root. An instruction that is predicated off still counts,
    since it is still issued.
    """
    best = {start: [code[start]]}

    def cost(path: list[Instruction]) -> tuple[int, int]:
        return -sum(map(is_wanted, path)), len(path)

    for address in range(start, end, 16):
        here = code[address]
        if address not in best or (here.name.startswith("CALL") and not here.conditional):
            continue
        leaves = here.name.startswith(("BRA", "EXIT")) and not here.conditional
        for following in [] if leaves else [address + 16], [here.target] if here.target else []:
            for to in following:
                if address < to <= end:
                    path = [*best[address], code[to]]
                    best[to] = min(best.get(to, path), path, key=cost)
    return best[end]


def main_loop(code: dict[int, Instruction]) -> tuple[int, int]:
    """The longest."""
    last_exit = max(address for address, one in code.items() if one.name == "EXIT")
    loops = [(one.target, at) for at, one in code.items() if one.target and one.target < at <= last_exit + 16]
    return max(loops, key=lambda loop: loop[1] - loop[0])


def instructions(cubin: Path, width: int) -> tuple[float, float]:
    """For each element: the main loop's, and those that a thread runs before it."""
    code = disassembled(cubin)
    start, end = main_loop(code)
    return len(common_path(code, start, end)) / width, len(common_path(code, 0, start)) / ELEMENTS_A_THREAD


def bytes_in_flight(path: list[Instruction]) -> int:
    """The most that a thread has asked for and not yet used. It waits for a load only when it uses one."""
    waiting: dict[range, int] = {}
    most = 0
    for one in path:
        if one.bytes_loaded:
            first = one.registers[0]
            waiting[range(first, first + max(one.bytes_loaded // 4, 1))] = one.bytes_loaded
            most = max(most, sum(waiting.values()))
        elif any(register in loaded for register in one.registers[1:] for loaded in waiting):
            waiting.clear()
    return most


def report_sums(capability: int, folder: Path) -> Iterator[str]:
    """Print the figures of the kernels that only add up, and yield each limit that they miss."""
    version, cubins = compiled(capability, "sums", folder)
    rows = []
    for cubin in sorted(cubins, key=lambda cubin: list(SUMS).index(cubin.stem.partition("_")[0])):
        kind, dtype, elements = cubin.stem.split("_")
        code = disassembled(cubin)
        path = common_path(code, *main_loop(code))
        smallest = min(one.bytes_loaded for one in path if one.bytes_loaded)
        in_flight, registers = bytes_in_flight(path), resources(cubin)["REG"]
        threads = min(65536 // (-(registers // -8) * 8) // 256, 8) * 256
        rows.append(
            [SUMS[kind], dtype, registers, len(path) / int(elements), in_flight, in_flight * threads // 1000]
        )
        if sum(one.bytes_loaded for one in path if one.bytes_loaded == 16) < in_flight - smallest:
            yield f"{cubin.stem} has loads of under 16 bytes"
        if in_flight * threads < LEAST_IN_FLIGHT:
            yield f"{cubin.stem} has too few bytes in flight"
    print_table(
        f"Adafactor's and Prodigy's sums for sm_{capability}, from NVRTC {version}",
        [
            "Sum",
            "Dtype",
            "Registers",
            "Instructions an element",
            "Bytes in flight a thread",
            "KB a multiprocessor",
        ],
        rows,
    )


def report_norm(capability: int, folder: Path) -> Iterator[str]:
    (cubin,) = compiled(capability, "norm", folder)[1]
    code = disassembled(cubin)
    last = max(address for address, one in code.items() if one.name.startswith("STG"))
    path = common_path(code, 0, last, lambda one: one.bytes_loaded == 16)
    wide = sum(one.name.startswith(("DADD", "DMUL", "DFMA")) or "F64" in one.name for one in path)
    print(
        f"\nThe float32 norm takes {len(path) / ELEMENTS_A_THREAD:.0f} instructions an element, of which "
        f"{wide / ELEMENTS_A_THREAD:.2f} are float64, and has {bytes_in_flight(path)} bytes in flight."
    )
    if wide > MOST_FLOAT64 * ELEMENTS_A_THREAD:
        yield "the norm has too many float64 instructions for a GeForce card"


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


def spills(folder: Path, share: Sequence[int], capability: int) -> list[str]:
    own = (share[0] + (capability == 90)) % share[1], share[1]
    version, cubins = compiled(capability, CHECKED[capability], folder / str(capability), *own)
    print(f"NVRTC {version} compiled {len(cubins)} kernels for sm_{capability}", flush=True)
    used = {cubin.stem: resources(cubin) for cubin in cubins}
    return [f"{name} spills on sm_{capability}" for name, one in used.items() if one["STACK"] or one["LOCAL"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machine_code", description=__doc__)
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--share", type=int, nargs=2, default=[0, 1], metavar=("K", "N"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        faults = list(report(arguments.capability, Path(folder, "headline")))
        faults += report_sums(arguments.capability, Path(folder, "sums"))
        faults += report_norm(arguments.capability, Path(folder, "norm"))
        if arguments.check:
            for more in pool.map(functools.partial(spills, Path(folder), arguments.share), CHECKED):
                faults += more
            sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

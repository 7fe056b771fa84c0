"""`thalweg info`."""

import torch

from thalweg import _core


def info() -> None:
    """Show the version, instruction set, threads and GPUs, and what is missing for a GPU step."""
    nvrtc, driver, gpus = _core.cuda_info()
    lines = {
        "thalweg": _core.version(),
        "PyTorch": torch.__version__,
        "instruction set": f"{_core.instruction_set()} (of {', '.join(_core.instruction_sets())})",
        "threads": torch.get_num_threads(),
        "NVRTC": nvrtc,
        "CUDA driver": driver,
        "CUDA devices": len(gpus),
    }
    for index, (name, capability, problem) in enumerate(gpus):
        lines[f"cuda:{index}"] = f"{name}, sm_{capability}" + (
            f"; cannot be used: {problem}" if problem else ""
        )
    for name, value in lines.items():
        print(f"{name:<17}{value}")

"""`thalweg info`."""

import torch

from thalweg import _core


def info() -> None:
    """Show the version, instruction set, threads and CUDA support of this build."""
    architectures = ", ".join(f"sm_{name}" for name in _core.cuda_architectures().split())
    lines = {
        "thalweg": _core.version(),
        "PyTorch": torch.__version__,
        "instruction set": f"{_core.instruction_set()} (of {', '.join(_core.instruction_sets())})",
        "threads": torch.get_num_threads(),
        "CUDA kernels": architectures or "none: built without CUDA",
        "CUDA devices": _core.cuda_device_count(),
    }
    for name, value in lines.items():
        print(f"{name:<17}{value}")

"""What a user reads when a part of CUDA is missing or does not fit. Each case needs a process of its own."""

from pathlib import Path

import pytest
import torch

from processes import run_program

pytestmark = [pytest.mark.mock_gpu, pytest.mark.usefixtures("gpu")]

PROGRAM = """
import torch, mock_gpu, thalweg
from thalweg.cli.info import info

with mock_gpu.gpu():
    info()
    param = torch.ones(3, device="cuda")
    param.grad = torch.ones_like(param)
    try:
        thalweg.optim.SGD([param], lr=1).step()
    except RuntimeError as error:
        print("raised:", error)
    print("weights:", param.tolist())
"""


def run(folder, **settings):
    return run_program(PROGRAM, folder, **settings)


def test_a_step_works_beside_files_that_are_named_as_headers(tmp_path):
    (tmp_path / "thalweg").mkdir()
    for name in ("array", "cstdint", "thalweg/rule.hpp"):
        (tmp_path / name).write_text("#error the user's own file")
    printed = run(tmp_path)
    assert "CUDA devices     2" in printed
    assert "cuda:1           Mock GPU, sm_99\n" in printed
    assert "weights: [0.0, 0.0, 0.0]" in printed


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"MOCK_DRIVER_VERSION": "11080"}, "serves only CUDA 11.8", "install NVIDIA's driver, release 525"),
        (
            {"MOCK_DRIVER_CAPABILITY": "30"},
            "no longer compiles for sm_30",
            "pip install nvidia-cuda-nvrtc-cu12",
        ),
        ({"THALWEG_NVRTC": "libm.so.6"}, "THALWEG_NVRTC is libm.so.6", "which is not NVRTC"),
    ],
)
def test_a_gpu_that_cannot_be_served_says_why_and_is_left_alone(tmp_path, settings, cause, remedy):
    described, error = run(tmp_path, **settings).split("raised:")
    assert cause in described
    assert cause in error
    assert remedy in error
    assert "weights: [1.0, 1.0, 1.0]" in error


@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13"), reason="needs nvrtc13 in PyTorch")
def test_an_nvrtc_that_is_too_new_for_the_driver_is_not_used(tmp_path):
    maps = Path("/proc/self/maps").read_text().split()
    nvrtc = next(word for word in maps if "libnvrtc.so.13" in word)
    error = run(tmp_path, MOCK_DRIVER_VERSION="12040", THALWEG_NVRTC=nvrtc).split("raised:")[1]
    assert "too new for the driver, which serves CUDA 12.4" in error
    assert "for CUDA 12" in error

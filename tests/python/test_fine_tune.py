"""The main job, from end to end on the CUDA path."""

import json

import pytest

from processes import run_program

PROGRAM = """
import contextlib, json, pydoc_data.topics, torch, mock_gpu
from benchmarks.under_trainer import SIZES, run

for device in ("cpu", "cuda"):
    with mock_gpu.gpu(is_announced=True) if device == "cuda" else contextlib.nullcontext():
        result = run(SIZES["tiny"], device, pydoc_data.topics.topics["for"], ours=True)
        passes = mock_gpu.driver().mock_driver_counts().passes
    print(json.dumps([result.losses, result.average_loss, passes]))
    __import__("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)
"""


@pytest.mark.mock_gpu
def test_a_tiny_model_under_the_trainer_gives_the_cpus_losses(gpu, tmp_path):
    pytest.importorskip("transformers")
    (*on_cpu, none), (*on_gpu, passes) = map(json.loads, run_program(PROGRAM, tmp_path).splitlines())
    assert on_gpu == on_cpu
    assert (none, passes) == (0, 2 * len(on_gpu[0]))  # One for the matrices, and one for the vectors.

import os

import hypothesis
import pytest
import torch

import stand_in
from thalweg import _core

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture
def gpu(request):
    """Makes `cuda` work: with a real GPU if there is one, and otherwise with the stand-in."""
    if torch.cuda.is_available():
        yield
        return
    if marker := request.node.get_closest_marker("not_on_the_stand_in"):
        pytest.skip(*marker.args)
    if not stand_in.LIBRARY.exists():
        pytest.skip("no GPU, and `make test` has not built the stand-in")
    with stand_in.gpu():
        if _core.cuda_info()[0].startswith("none"):
            pytest.skip("no NVRTC")
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return torch.device(request.param)


@pytest.fixture(params=_core.instruction_sets())
def instruction_set(request):
    before = _core.instruction_set()
    _core.set_instruction_set(request.param)
    yield request.param
    _core.set_instruction_set(before)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)

import contextlib
import gc
import os

# Several processes share the cores, and an OpenMP thread that spins holds up the one that it is waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import hypothesis
import pytest
import torch

import mock_gpu
import warm_steps
from processes import Ranks
from thalweg import _core

pytest_plugins = ["selection"]

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk through all the libraries that tests import.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def gpu():
    """Makes `cuda` work. It gives None with a real GPU, and otherwise the mock's state."""
    with contextlib.ExitStack() as stack:
        mock = None
        if not torch.cuda.is_available():
            if not mock_gpu.LIBRARY.exists():
                pytest.skip("no GPU, and `make test` has not built the mock driver")
            mock = stack.enter_context(mock_gpu.gpu())
            if _core.cuda_info()[0].startswith("none"):
                pytest.skip("no NVRTC")
        stack.enter_context(warm_steps.checked())
        yield mock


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


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with contextlib.closing(Ranks(tmp_path_factory)) as pool:
        yield pool


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)

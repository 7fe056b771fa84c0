"""Which cases run where, and which may be skipped. `-m gpu` selects all that use the GPU."""

import os
import re

import pytest
import torch

from thalweg import _core

# The C++ tests cross the mock with every rule and storage, and each pair has a kernel to compile. These have
# one state and two, and one of them is in every list of rules that a test takes.
RULES_ON_THE_MOCK = ("momentum", "adamw")
IN_CPP = ("Adafactor", "AdamWScheduleFree", "Prodigy")  # These take float32, and one form of each bf16.


def pytest_addoption(parser):
    parser.addoption(
        "--may-lack",
        metavar="A,B",
        default="" if os.environ.get("CI") else None,
        help="fail a skipped test, unless it lacks one of these packages; in CI the default is none",
    )


def _is_repeat(item, on_the_mock):
    """Whether a GPU case shows nothing that another does not."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("instruction_set", _core.instruction_set()) != _core.instruction_set():
        return True
    if not on_the_mock or item.get_closest_marker("every_rule_on_the_mock"):
        return False
    if "peer" in params and params["peer"].ours.__name__ in IN_CPP:
        dtype = params.get("dtype", torch.float32)
        return dtype == torch.float16 or (
            dtype == torch.bfloat16 and params["peer"].name.startswith("absolute")
        )
    return "form" in params and params["form"].name not in RULES_ON_THE_MOCK


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    on_the_mock, kept, dropped = not torch.cuda.is_available(), [], []
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        uses_gpu = "gpu" in item.fixturenames or params.get("device") == "cuda"
        is_for_the_other = item.get_closest_marker("real_gpu" if on_the_mock else "mock_gpu")
        if uses_gpu:
            item.add_marker("gpu")
        # Each group stays in one process, which compiles each kernel, or starts the ranks, once.
        if (uses_gpu and on_the_mock) or "ranks" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("mock" if uses_gpu else "ranks"))
        (dropped if uses_gpu and (is_for_the_other or _is_repeat(item, on_the_mock)) else kept).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def _fail_if_skipped(report, config):
    if report.skipped and (may_lack := config.getoption("may_lack")) is not None:
        reason = report.longrepr[2]
        lacking = re.search(r"(?:could not import '|needs )(\w+)", reason)
        if not (lacking and lacking[1] in may_lack.split(",")):
            report.outcome, report.longrepr = "failed", f"unexpectedly skipped. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)

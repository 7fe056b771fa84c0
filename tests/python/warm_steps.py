"""Holds the steps of all GPU tests to what docs/cuda.md promises: a warm one neither waits nor allocates."""

import contextlib
import weakref
from unittest import mock

import torch

import mock_gpu
from thalweg.optim._base import Optimizer


def _driver_waits():
    """Since the last call. Only the mock can count those of the library's own calls to the driver."""
    counts = None if torch.cuda.is_available() else mock_gpu.driver().mock_driver_counts()
    return counts and counts.waits + counts.copies


@contextlib.contextmanager
def no_waits(*, may_allocate=False):
    _driver_waits()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not _driver_waits()
    made = torch.cuda.memory_stats()["allocation.all.allocated"] - before
    assert may_allocate or made == 0, f"a warm step made {made} allocations"


def _situation(optimizer):
    """A step is warm if it finds this as the last one left it. None is for steps with no such promise."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    grads = [param.grad for param in params if param.grad is not None]
    averages = [one._average._sampling for one in optimizer._stepper.followers]
    tensors = [*params, *grads, *(param for average in averages for param in average.params)]
    if not grads or {tensor.device for tensor in tensors} != {torch.device("cuda", 0)}:
        return None
    if any(tensor.is_sparse or tensor.is_conj() or tensor.is_neg() for tensor in tensors):
        return None  # PyTorch steps those.
    holders = [
        {"report": optimizer._stepper.report},
        *(optimizer.state.get(param, {}) for param in params),
        *(dict(enumerate(average.accumulators)) for average in averages),
    ]
    return (
        [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors],
        [[(id(value), getattr(value, "device", None)) for value in holder.values()] for holder in holders],
        [
            [group.get(key) for key in ("state_bits", "max_grad_norm", "momentum", "amsgrad")]
            + [id(group.get("k"))]
            for group in optimizer.param_groups
        ],
        [param.grad is None for param in params],
        [hasattr(optimizer, name) for name in ("grad_scale", "found_inf")],
    )


@contextlib.contextmanager
def checked():
    update, left = Optimizer._take_step, weakref.WeakKeyDictionary()

    def checked_update(optimizer):
        now = _situation(optimizer)
        is_warm = now is not None and now == left.pop(optimizer, None)
        stepper = optimizer._stepper
        if stepper.in_backward and (stepper.steps_in_backward + 1).bit_count() == 1:
            is_warm = False  # As docs/memory.md says, these steps wait.
        runs_tensor_code = optimizer._rule_of(optimizer.defaults).name is None or stepper.in_backward
        with (
            no_waits(may_allocate=runs_tensor_code or stepper.recorder)
            if is_warm
            else contextlib.nullcontext()
        ):
            update(optimizer)
        left[optimizer] = _situation(optimizer)

    with mock.patch.object(Optimizer, "_take_step", checked_update):
        yield

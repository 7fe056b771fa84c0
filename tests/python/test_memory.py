"""Weights with no master copy, and state that is never held twice."""

import copy
import weakref

import pytest
import torch

from forms import assert_identical, every_form, parameter, snapshot, step
from thalweg import optim

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@sixteen_bits
@pytest.mark.parametrize("start", [1.0, -3e-5, 0.0])
def test_updates_far_below_a_rounding_step_add_up(dtype, start, instruction_set):
    param = parameter(torch.full((20_000,), start), dtype=dtype)
    start, size = param[0].item(), max(abs(start), 2**-14) * torch.finfo(dtype).eps / 40
    optimizer = optim.SGD([param], lr=size, master_weights=False)
    for _ in range(400):
        step(optimizer, 1.0)
    assert (start - param.double().mean().item()) / (400 * size) == pytest.approx(1, abs=0.15)
    assert list(optimizer.state[param]) == ["step"]


@every_form
@sixteen_bits
@pytest.mark.parametrize("bits", [32, 8])
def test_each_weight_is_a_neighbour_of_the_float32_one(form, dtype, bits):
    start, grad = torch.randn(2, 64, 130).to(dtype)
    narrow, wide = parameter(start), parameter(start.float())
    step(form.make([narrow], master_weights=False, state_bits=bits), grad)
    step(form.make([wide], state_bits=bits), grad)
    below, above = (torch.nextafter(narrow, torch.full_like(narrow, end)) for end in (-9e3, 9e3))
    assert ((below < wide) & (wide < above)).all()
    assert abs((narrow - wide).mean()) < 0.03 * torch.finfo(dtype).eps


@sixteen_bits
@pytest.mark.parametrize("bits", [32, 8])
def test_replicas_layouts_and_resumed_runs_agree(dtype, bits, device):
    start, *grads = torch.randn(4, 40, 24, 3, 3)
    results = []
    for seed, (where, layout) in enumerate(
        [("cpu", torch.contiguous_format), (device, torch.channels_last), (device, torch.contiguous_format)]
    ):
        torch.manual_seed(seed)
        param = parameter(start.contiguous(memory_format=layout), where, dtype)
        optimizer = optim.AdamW([param], state_bits=bits, master_weights=False)
        for grad in grads:
            step(optimizer, grad)
            if seed == 2:
                saved, optimizer = optimizer.state_dict(), optim.AdamW([param])
                optimizer.load_state_dict(saved)
        results.append(snapshot(optimizer))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0, check_device=False)


def test_bytes_held_and_switching_the_option():
    param = parameter(torch.randn(128, 128), dtype=torch.bfloat16)
    optimizer = optim.AdamW([param], state_bits=8)
    assert "master_weights" not in optimizer.state_dict()["param_groups"][0]
    for master, expected in ((True, 7.06), (False, 6.06), (True, 7.06)):
        optimizer.param_groups[0]["master_weights"] = master
        step(optimizer, 1.0)
        held = 2 * param.nbytes + sum(value.nbytes for value in optimizer.state[param].values())
        assert held / param.numel() == pytest.approx(expected, abs=0.005)
    with pytest.raises(ValueError, match="master_weights is 0"):
        optim.SGD([param], master_weights=0)


def trained(count=4, **options):
    optimizer = optim.AdamW(
        [parameter(torch.randn(64, 64), dtype=torch.bfloat16) for _ in range(count)], **options
    )
    step(optimizer, *torch.randn(count, 64, 64))
    return optimizer


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    """The most bytes of watched and of new storage that were alive together."""

    def __init__(self, tensors):
        super().__init__()
        self._alive = weakref.WeakValueDictionary({t.data_ptr(): t.untyped_storage() for t in tensors})
        self.start = self.peak = self.now()

    def now(self):
        return sum(storage.nbytes() for storage in self._alive.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self._alive[result.data_ptr()] = result.untyped_storage()
            self.peak = max(self.peak, self.now())
        return result


def tensors_in(state):
    return [value for entry in state.values() for value in entry.values()]


ONE_PARAMETER = 64 * 64 * 10 + 100


def test_resuming_holds_the_state_once():
    source = trained(12)
    saved = copy.deepcopy(source.state_dict())
    optimizer = optim.AdamW(source.param_groups[0]["params"])
    with Watch(tensors_in(saved["state"])) as watch:
        optimizer.load_state_dict(saved)
        del saved
        optimizer.step()
        optimizer.state_dict()
    assert watch.peak <= watch.start + 64 * 64 * 4


@pytest.mark.parametrize("bits", [(32, 8), (8, 32)])
def test_a_change_of_state_bits_holds_one_parameters_state_twice(bits):
    optimizer = trained(12, state_bits=bits[0])
    optimizer.param_groups[0]["state_bits"] = bits[1]
    with Watch(tensors_in(optimizer.state)) as watch:
        optimizer.step()
    assert watch.peak <= max(watch.start, watch.now()) + ONE_PARAMETER


def test_loading_another_format_over_live_state_holds_one_parameters_state_twice():
    saved, optimizer = trained(12).state_dict(), trained(12, state_bits=8)
    with Watch(tensors_in(optimizer.state)) as watch:
        optimizer.load_state_dict(saved)
    assert watch.peak <= watch.start + ONE_PARAMETER


@pytest.mark.parametrize("make", [optim.AdamW, torch.optim.AdamW])
def test_loaded_state_is_its_own_whoever_steps_first(make):
    source, target = (kind([parameter([1.0])]) for kind in (make, optim.AdamW))
    step(source, 1.0)
    saved = source.state_dict()
    before = copy.deepcopy(saved["state"][0]["exp_avg"])
    target.load_state_dict(saved)
    step(source, 5.0)
    assert_identical(snapshot(target)[0]["exp_avg"], before)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_step_leaves_the_checkpoint_and_its_file_behind(mmap, tmp_path):
    optimizer, twin = (trained(1) for _ in range(2))
    torch.save(twin.state_dict(), tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", mmap=mmap)
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert_identical(saved["state"], twin.state_dict()["state"])
    after = snapshot(optimizer)
    (tmp_path / "state.pt").write_bytes(b"")
    assert_identical(snapshot(optimizer), after)

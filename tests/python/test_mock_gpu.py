"""The mock refuses what PyTorch would. All but the last tests also run on a real GPU, which checks them."""

import pytest
import torch

import thalweg
from forms import parameter, step
from warm_steps import no_waits

pytestmark = pytest.mark.usefixtures("gpu")

WAITS = {
    "float": lambda x: float(x[0]),
    "if": lambda x: bool(x[0] > 0),
    "list": lambda x: x.tolist(),
    "mask": lambda x: x[x > 0],
    "to-the-host": lambda x: x.cpu(),
    "from-the-host": lambda x: x.copy_(torch.ones(3)),
    "new": lambda x: torch.tensor([1.0], device="cuda"),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_seen(wait):
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="synchronizing"), no_waits():
        wait(values)


def test_an_allocation_is_seen_and_a_view_is_not():
    values = torch.ones(3, device="cuda")
    with no_waits():
        values[1:].mul_(2)
    with pytest.raises(AssertionError, match="made 2 allocations"), no_waits():
        values.double() + 1


def test_a_graph_replays_pytorchs_operations_in_order_with_ours():
    weights, factor = parameter([1.0], "cuda"), torch.tensor(2.0)
    optimizer = thalweg.optim.SGD([weights], lr=1)
    step(optimizer, 0.0)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        weights.grad.add_(weights * factor)
        optimizer.step()
        doubled = weights * 2
    factor += 1  # The graph has its old value.
    assert weights.item() == 1
    seen = [graph.replay() or doubled.item() for _ in range(2)]
    assert seen == [-2, -2]
    assert weights.grad.item() == 0


@pytest.mark.mock_gpu
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_spoils_a_capture(wait):
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(values)


@pytest.mark.mock_gpu
def test_the_host_sees_the_gpus_work_only_after_a_wait():
    model = torch.nn.ParameterList([parameter([1.0], "cuda")])
    average = thalweg.SWA(model, device="cpu", params=model)
    pinned = average.state_dict()["weights"]["0"]
    average.update()
    copied = model[0].detach().to("cpu", non_blocking=True)
    assert copied.isnan()
    with pytest.raises(RuntimeError, match="still be writing"):
        pinned.clone()
    torch.cuda.synchronize()
    assert copied == pinned == 1

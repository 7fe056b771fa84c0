"""Rounding noise is new for each optimizer, and the same for replicas and resumed runs."""

from pathlib import Path

import pytest
import torch

from forms import assert_identical, parameter, snapshot, step
from thalweg import optim


def test_it_does_not_repeat_when_the_optimizer_is_made_again():
    weights = parameter(torch.full((4096,), 1.5), dtype=torch.bfloat16)
    weights.grad = torch.ones_like(weights)
    for _ in range(400):
        optimizer = optim.SGD([weights], lr=1e-4, master_weights=False)
        for _ in range(5):
            optimizer.step()
    assert weights.float().mean().item() == pytest.approx(1.3, abs=0.01)
    assert weights.float().std() < 0.08


def test_a_round_that_moves_nothing_is_not_repeated():
    weights = parameter(torch.full((8,), 1.5), dtype=torch.bfloat16)
    for _ in range(1000):
        step(optim.SGD([weights], lr=2e-4, master_weights=False), torch.ones(8))
    assert weights.float().mean().item() == pytest.approx(1.3, abs=0.05)


def test_an_optimizer_for_each_parameter_has_its_own():
    moves = []
    for _ in range(2):
        weights = parameter(1 + torch.rand(4096) / 2, dtype=torch.bfloat16)
        before = weights.detach().clone()
        step(optim.SGD([weights], lr=2**-8, master_weights=False), torch.ones(4096))
        moves.append((before - weights.detach()).float())
    assert torch.corrcoef(torch.stack(moves))[0, 1].abs() < 0.2


def test_random_seeds_do_not_change_it():
    start, results = torch.randn(64, 128), []
    for seed in (1, 2):
        torch.manual_seed(seed)
        optimizer = optim.AdamW([parameter(start, dtype=torch.bfloat16)], state_bits=8, master_weights=False)
        step(optimizer, start)
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_format_3_resumes_with_its_seed():
    """The fixture is from after three steps whose gradients were the weights. `next` is after a fourth."""
    file = torch.load(Path(__file__).parents[1] / "fixtures/optimizer-3.pt", weights_only=True)
    optimizer = optim.AdamW([weights := parameter(file["weights"])])
    optimizer.load_state_dict(file["state_dict"])
    step(optimizer, weights.detach())
    assert optimizer.param_groups[0]["thalweg_format"][0] == 3
    assert_identical(weights.detach(), file["next"])

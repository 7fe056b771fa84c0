"""The rules that are more than element-wise, each beside the package that it must match."""

import dataclasses
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from forms import parameter
from thalweg import optim

_manual = {"__name__": __name__}
exec(
    (Path(__file__).parents[2] / "docs/custom.md").read_text().split("```")[1].removeprefix("python"), _manual
)
LAMB = _manual["LAMB"]


class FlatAdamW(optim.Custom):
    default_options: ClassVar = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    eight_bit: ClassVar = {"exp_avg": "bf16", "exp_avg_sq": "positive"}
    elementwise = True

    def init_state(self, weight, group):
        return {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}

    def update(self, weight, grad, state, group):
        (beta1, beta2), count = group["betas"], state["step"]
        state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * grad
        squares = state["exp_avg_sq"].mul_(beta2).add_(grad.square_() * (1 - beta2)) / (1 - beta2**count)
        adam = state["exp_avg"] / (1 - beta1**count) / (squares.sqrt() + group["eps"])
        return adam + group["weight_decay"] * weight


def by_singular_values(matrix, coefficients=((3.4445, -4.7750, 2.0315),) * 5):
    """Muon's iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


class PlainNorMuon(torch.optim.Optimizer):
    """Algorithm 1 of Li et al. 2025, with dion's scaling and defaults, in float64."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            state = self.state[param]
            state["m"] = 0.95 * state.get("m", 0) + param.grad.double()
            orthogonal = by_singular_values(state["m"])
            state["v"] = 0.95 * state.get("v", 0) + 0.05 * orthogonal.square().mean(1, keepdim=True)
            update = orthogonal / (state["v"].sqrt() + 1e-8)
            update *= orthogonal.norm() / update.norm() * math.sqrt(param.shape[0] / param.shape[1])
            param.copy_(param - 0.01 * (update + 0.01 * param))


SHAPES = [(67, 150), (300, 70), (3, 5, 40), (6, 4, 3, 3), (7, 2, 1, 1), (130,), ()]
MATRICES = [(67, 150), (300, 70), (67, 150), (9, 9)]


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    ours: Callable
    theirs: str
    options: dict
    shapes: list = dataclasses.field(default_factory=lambda: SHAPES)
    only_theirs: dict = dataclasses.field(default_factory=dict)
    only_ours: dict = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-4
    """On the distance between two runs, as a share of the distance moved."""

    def make(self, params, **more):
        optimizer = self.ours(params, **(self.options | self.only_ours | more))
        getattr(optimizer, "train", bool)()
        return optimizer

    def make_theirs(self, params, **more):
        module, name = self.theirs.rsplit(".", 1)
        pytest.importorskip(module.split(".")[0])
        optimizer = getattr(importlib.import_module(module), name)(
            params, **(self.options | self.only_theirs | more)
        )
        getattr(optimizer, "train", bool)()
        return optimizer

    def params(self, device="cpu", dtype=torch.float32):
        """They are exact in 16 bits."""
        generator = torch.Generator().manual_seed(1)
        return [
            parameter((torch.randn(shape, generator=generator) / 10).bfloat16().half(), device, dtype)
            for shape in self.shapes
        ]


ABSOLUTE = {"lr": 1e-3, "scale_parameter": False, "relative_step": False}
TRANSFORMERS = "transformers.optimization.Adafactor"
SCHEDULE_FREE = "schedulefree.AdamWScheduleFree"
PRODIGY = "prodigyopt.Prodigy"

PEERS = [
    Peer("adafactor", optim.Adafactor, "torch.optim.Adafactor", {"weight_decay": 0.1}),
    Peer(
        "adafactor-clamped",
        optim.Adafactor,
        "torch.optim.Adafactor",
        {"lr": 0.5, "eps": (0.05, 0.2), "d": 1.1, "maximize": True},
    ),
    Peer("absolute", optim.Adafactor, TRANSFORMERS, ABSOLUTE | {"weight_decay": 0.1}),
    Peer(
        "absolute-momentum",
        optim.Adafactor,
        TRANSFORMERS,
        ABSOLUTE | {"beta1": 0.9, "clip_threshold": 0.5, "decay_rate": -0.6},
    ),
    Peer("schedule-free", optim.AdamWScheduleFree, SCHEDULE_FREE, {}),
    Peer(
        "schedule-free-warm",
        optim.AdamWScheduleFree,
        SCHEDULE_FREE,
        {"warmup_steps": 5, "r": 0.5, "weight_lr_power": 1, "weight_decay": 0.1},
    ),
    Peer("prodigy", optim.Prodigy, PRODIGY, {"d0": 1e-4, "weight_decay": 0.1}, tolerance=2e-3),
    Peer(
        "prodigy-sliced",
        optim.Prodigy,
        PRODIGY,
        {
            "d0": 1e-3,
            "slice_p": 11,
            "use_bias_correction": True,
            "safeguard_warmup": True,
            "beta3": 0.9,
            "d_coef": 2,
        },
        tolerance=2e-3,
    ),
    Peer(
        "prodigy-coupled",
        optim.Prodigy,
        PRODIGY,
        {"d0": 1e-4, "betas": (0, 0.99), "decouple": False, "weight_decay": 0.1, "growth_rate": 1.2},
        tolerance=2e-3,
    ),
    Peer("muon", optim.Muon, "torch.optim.Muon", {"lr": 0.02}, MATRICES, tolerance=0.03),
    Peer(
        "muon-plain",
        optim.Muon,
        "torch.optim.Muon",
        {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"},
        MATRICES,
        tolerance=0.03,
    ),
    Peer(
        "normuon",
        optim.NorMuon,
        "peers.PlainNorMuon",
        {},
        MATRICES,
        only_ours={"ns_dtype": "float32"},
        tolerance=1e-3,
    ),
    Peer("elementwise", FlatAdamW, "torch.optim.AdamW", {}),
    Peer("lamb", LAMB, "timm.optim.Lamb", {"lr": 0.01}, only_theirs={"max_grad_norm": None}),
]
MAIN = (
    "adafactor",
    "absolute-momentum",
    "schedule-free-warm",
    "prodigy",
    "muon",
    "normuon",
    "lamb",
    "elementwise",
)


def for_peers(keep=lambda peer: peer.name in MAIN):
    return pytest.mark.parametrize("peer", [peer for peer in PEERS if keep(peer)], ids=lambda peer: peer.name)


def gradient(shape, number, index):
    """Noise about a fixed direction, on scales that differ by row. It is exact in 16 bits."""
    fixed, noise = (
        torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        for seed in (index, 100 * number + 50 + index)
    )
    scale = torch.logspace(-2, 0, shape[0]).view(-1, *[1] * (len(shape) - 1)) if shape else 1
    return ((fixed + noise) * scale).bfloat16().half()


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, *, first=0, before=lambda params: None, absent=lambda number, index: False):
    params = params_of(optimizer)
    for number in range(first, first + steps):
        for index, param in enumerate(params):
            grad = torch.empty_like(param).copy_(gradient(param.shape, number, index))
            param.grad = None if absent(number, index) else grad
        before(params)
        optimizer.step()


def assert_on_path(actual, expected, starts, tolerance):
    for index, tensors in enumerate(zip(actual, expected, starts, strict=True)):
        ours, theirs, start = (tensor.detach().cpu().double() for tensor in tensors)
        off, moved = float((ours - theirs).norm()), float((theirs - start).norm())
        assert 0 < moved < math.inf
        assert off <= tolerance * moved, f"parameter {index} is off by {off / moved:.2g} of its path"

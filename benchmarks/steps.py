"""The whole Python `step()`, beside PyTorch's paths and beside the limit. Results are checked first."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import thalweg
from benchmarks.limit import limit
from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import interleaved, print_table

Row = Sequence[object]

RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "NAG, difference": ("NAG", {"form": "difference"}),
    "Adagrad": ("Adagrad", {}),
    "RMSprop": ("RMSprop", {}),
    "Adadelta": ("Adadelta", {}),
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {}),
    "AMSGrad": ("Adam", {"amsgrad": True}),
    "Adamax": ("Adamax", {}),
    "NAdam": ("NAdam", {}),
    "RAdam": ("RAdam", {"betas": (0.9, 0.9)}),
    "Lion": ("Lion", {}),
}


@dataclasses.dataclass
class Bench:
    device: str
    shapes: Sequence[str]
    rules: Sequence[str]
    rounds: int
    in_a_row: int = 1

    def params(self, shapes: Sequence[Shape], dtype: torch.dtype = torch.float32) -> nn.ParameterList:
        """The same weights and gradients each time, exact in both 16-bit dtypes."""
        generator = torch.Generator(self.device).manual_seed(0)
        params = nn.ParameterList()
        for shape in shapes:
            weight, grad = (
                torch.empty(shape, device=self.device)
                .uniform_(-scale, scale, generator=generator)
                .bfloat16()
                .half()
                .to(dtype)
                for scale in (0.1, 0.01)
            )
            params.append(nn.Parameter(weight))
            params[-1].grad = grad
        return params

    def time(self, contenders: dict[str, Callable[[], object]], shape: str) -> dict[str, float]:
        quick = shape == "lora" or self.device == "cuda"
        rounds = self.rounds * (5 if quick else 1)
        return interleaved(contenders, rounds=rounds, device=self.device, in_a_row=self.in_a_row)

    def large(self) -> list[str]:
        return [shape for shape in self.shapes if shape != "lora"]


def _arrays(optimizer: torch.optim.Optimizer) -> list[list[Tensor]]:
    """What a step touches, but for counts and block scales: the gradient, then all that it writes."""
    return [
        [param.grad, param, *(value for value in entry.values() if value.shape == param.shape)]  # type: ignore[list-item]
        for param, entry in optimizer.state.items()
    ]


def _check(ours: Sequence[Tensor], theirs: Sequence[Tensor], **tolerance: float) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.float(), other, **({"rtol": 1e-4, "atol": 1e-6} | tolerance))  # type: ignore[arg-type]


def _check_rule(name: str, options: dict[str, Any], ours: Any, params: Any, reference: Any) -> None:
    """Take two steps. PyTorch lacks NAG, which is the same method as its Nesterov, and Lion."""
    twin = {"NAG": ("SGD", RULES["Nesterov"][1]), "Lion": ("SGD", {"lr": 1e-4})}.get(name, (name, options))
    for param in reference if name == "Lion" else ():
        param.grad.sign_()  # Under a constant gradient, Lion steps along its sign.
    stock = getattr(torch.optim, twin[0])(reference, **twin[1], foreach=False)
    for _ in range(2):
        ours.step()
        stock.step()
    _check(list(params), list(reference))


def _has_fused(name: str, device: str) -> bool:
    param = torch.zeros(1, device=device)
    param.grad = torch.zeros_like(param)
    try:
        getattr(torch.optim, name)([param], fused=True).step()
    except (TypeError, RuntimeError):
        return False
    return True


def _rule_row(bench: Bench, shape: str, rule: str, *, groups: bool = False) -> Row:
    name, options = RULES[rule]

    def make(module: Any, params: nn.ParameterList, **more: bool) -> Any:
        return getattr(module, name)(
            [{"params": [p]} for p in params] if groups else params, **options, **more
        )

    params, reference = bench.params(SHAPES[shape]), bench.params(SHAPES[shape])
    ours = make(thalweg.optim, params)
    _check_rule(name, options, ours, params, reference)
    del reference

    # All step the same weights, since where memory lies changes its speed by several percent.
    contenders = {"ours": ours.step, "limit": limit(_arrays(ours))}
    if hasattr(torch.optim, name):
        contenders["foreach"] = make(torch.optim, params, foreach=True).step
        if _has_fused(name, bench.device):
            contenders["fused"] = make(torch.optim, params, fused=True).step
        if bench.device == "cpu":
            contenders["other"] = make(torch.optim, params).step
        elif not groups:
            torch.compiler.reset()  # All optimizers share one wrapper, which Dynamo compiles only 8 times.
            contenders["other"] = torch.compile(make(torch.optim, params, foreach=True).step)
    ms = bench.time(contenders, shape)
    fastest = min((time for key, time in ms.items() if key not in ("ours", "limit")), default=None)
    times = [ms.get(key) for key in ("ours", "limit", "other", "foreach", "fused")]
    label = f"{rule}, a group for each tensor" if groups else rule
    return [
        f"`{shape}`",
        label,
        *times,
        f"{ms['limit'] / ms['ours']:.0%}",
        fastest and f"{fastest / ms['ours']:.2f}",
    ]


def rules(bench: Bench) -> None:
    """Every rule in float32."""

    def rows() -> Iterator[Row]:
        for shape in bench.shapes:
            for rule in bench.rules if shape != "lora" else ["AdamW"]:
                yield _rule_row(bench, shape, rule)
            if shape == "lora":
                yield _rule_row(bench, shape, "AdamW", groups=True)

    other = "Default" if bench.device == "cpu" else "Compiled"
    columns = ["Shapes", "Rule", "Thalweg", "Limit", other, "Foreach", "Fused", "Of the limit", "Speed-up"]
    print_table("Steps in float32, ms", columns, rows())


def host(bench: Bench) -> None:
    """What AdamW costs for each tensor and each group, on tensors too small for arithmetic to count."""
    count = 1000
    params = list(bench.params([(4,)] * (count + 1)))
    layouts = {"one": params[:1], "tensors": params, "groups": [{"params": [param]} for param in params]}
    rows = []
    for label, make in (("Thalweg", thalweg.optim.AdamW), ("PyTorch, fused", torch.optim.AdamW)):
        ms = bench.time({key: make(layout, fused=True).step for key, layout in layouts.items()}, "lora")
        each = [(ms["tensors"] - ms["one"]) * 1e3 / count, (ms["groups"] - ms["tensors"]) * 1e3 / count]
        rows.append([label, ms["one"] * 1e3, *each])
    print_table("Host cost of AdamW, µs", ["", "A step", "A tensor", "A group"], rows)


def _stock_step(
    params: nn.ParameterList, *, clip: bool, ema: bool
) -> tuple[Callable[[], None], list[Tensor]]:
    weights = list(params)
    optimizer = torch.optim.AdamW(weights, fused=True)
    averages = [weight.detach().clone() for weight in weights] if ema else []

    @torch.no_grad()
    def step() -> None:
        if clip:
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        if ema:
            torch._foreach_lerp_(averages, weights, 0.001)

    return step, averages


def _whole_row(bench: Bench, shape: str, dtype: torch.dtype, bits: int, *, clip: bool, ema: bool) -> Row:
    params, reference = bench.params(SHAPES[shape], dtype), bench.params(SHAPES[shape])
    ours = thalweg.optim.AdamW(params, max_grad_norm=1.0 if clip else None, state_bits=bits)
    average = thalweg.EMA(params, ours) if ema else None
    if average is not None:
        average.update()
    theirs, their_averages = _stock_step(reference, clip=clip, ema=ema)
    ours.step()
    theirs()
    _check(list(params), list(reference), **({} if dtype == torch.float32 else {"rtol": 2**-7}))

    arrays = _arrays(ours)
    if average is not None:
        accumulators = list(average.state_dict()["weights"].values())
        _check(accumulators, their_averages)
        arrays = [[*own, accumulator] for own, accumulator in zip(arrays, accumulators, strict=True)]
    passes = [limit([own[:1] for own in arrays])] * clip + [limit(arrays)]
    contenders: dict[str, Callable[[], object]] = {
        "ours": ours.step,
        "limit": lambda: [one() for one in passes],
        "theirs": theirs,
    }
    ms = bench.time(contenders, shape)
    held = sum(t.nbytes for p in params for t in (p, p.grad, *ours.state[p].values())) / sum(
        p.numel() for p in params
    )
    work = " + ".join(["clip"] * clip + ["AdamW"] + ["EMA"] * ema)
    storage = {torch.float32: "float32", torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype] + ", 8-bit" * (
        bits == 8
    )
    ratios = f"{ms['limit'] / ms['ours']:.0%}", f"{ms['theirs'] / ms['ours']:.2f}"
    return [f"`{shape}`", work, storage, f"{held:.2f}", ms["ours"], ms["limit"], ms["theirs"], *ratios]


_WHOLE_COLUMNS = [
    "Shapes",
    "Work",
    "Storage",
    "Bytes held",
    "Thalweg",
    "Limit",
    "PyTorch",
    "Of the limit",
    "Speed-up",
]


def fusion(bench: Bench) -> None:
    """Clipping and EMA inside the step, beside `clip_grad_norm_`, fused AdamW and a foreach lerp."""
    rows = (
        _whole_row(bench, shape, torch.float32, 32, clip=True, ema=ema)
        for shape in bench.shapes
        for ema in (False, True)
    )
    print_table("Clipping and averaging, ms", _WHOLE_COLUMNS, rows)


def formats(bench: Bench) -> None:
    """16-bit weights and 8-bit state, beside PyTorch's fused float32 AdamW."""
    cases = [(torch.bfloat16, 32, False), (torch.float16, 32, False), (torch.float32, 8, False)]
    cases += [(torch.bfloat16, 8, False), (torch.bfloat16, 8, True)]
    rows = (
        _whole_row(bench, shape, dtype, bits, clip=extras, ema=extras)
        for shape in bench.large()
        for dtype, bits, extras in cases
    )
    print_table("Narrow storage beside PyTorch in float32, ms", _WHOLE_COLUMNS, rows)
    if bench.device == "cuda" and importlib.util.find_spec("flashoptim"):
        print_table("8-bit AdamW on bf16, ms", ["Shapes", "Thalweg", "flashoptim"], _flash_rows(bench))


def _flash_rows(bench: Bench) -> Iterator[Row]:
    for shape in bench.large():
        params = bench.params(SHAPES[shape], torch.bfloat16)
        theirs = importlib.import_module("flashoptim").FlashAdamW(params.parameters(), lr=1e-3)
        ms = bench.time(
            {"ours": thalweg.optim.AdamW(params, state_bits=8).step, "theirs": theirs.step}, shape
        )
        yield [f"`{shape}`", ms["ours"], ms["theirs"]]

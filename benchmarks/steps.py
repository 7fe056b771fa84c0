"""The whole Python `step()`, beside PyTorch's paths and beside the limit. Results are checked first."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import thalweg
from benchmarks.limit import limit
from benchmarks.shapes import SHAPES, Shape
from benchmarks.tensors import Model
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
    "AdEMAMix": ("AdEMAMix", {}),
    "AdamW, cautious": ("AdamW", {"cautious_weight_decay": True}),
}


@dataclasses.dataclass
class Bench:
    device: str
    shapes: Sequence[str]
    rules: Sequence[str]
    rounds: int
    in_a_row: int = 1
    compiled: bool = False
    tiny: bool = False

    def tensors(self, shape: str) -> list[Shape]:
        if not self.tiny:
            return SHAPES[shape]
        return [(min(own[0], 64), *(min(length, 128) for length in own[1:])) for own in SHAPES[shape][:3]]

    def model(self, shape: str, dtype: torch.dtype = torch.float32, *, channels_last: bool = False) -> Model:
        return Model(self.tensors(shape), self.device, dtype, channels_last=channels_last)

    def time(
        self,
        contenders: dict[str, tuple[Model, Callable[[], object]]],
        shape: str,
        also_rans: Collection[str] = (),
    ) -> dict[str, float]:
        quick = (shape == "lora" or self.device == "cuda") and not self.tiny
        return interleaved(
            {name: step for name, (_, step) in contenders.items()},
            rounds=self.rounds * (5 if quick else 1),
            device=self.device,
            in_a_row=self.in_a_row,
            before=lambda name: contenders[name][0].backward(name),
            also_rans=also_rans,
        )

    def large(self) -> list[str]:
        return [shape for shape in self.shapes if shape != "lora"]


Contenders = dict[str, tuple[Model, Callable[[], object]]]

CHECKED = slice(1, None, 7)
"""The tensors whose results are compared with PyTorch's."""


def _arrays(model: Model, optimizer: torch.optim.Optimizer) -> list[list[Tensor]]:
    """What a step touches, but for counts and block scales: the gradient, then all that it writes."""
    return [
        [
            grad,
            param,
            *(value for value in optimizer.state.get(param, {}).values() if value.shape == param.shape),
        ]
        for param, grad in zip(model.weights, model.gradients(), strict=True)
    ]


def _check(ours: Sequence[Tensor], theirs: Sequence[Tensor], **tolerance: float) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.float(), other, **({"rtol": 1e-4, "atol": 1e-6} | tolerance))  # type: ignore[arg-type]


def _check_rule(name: str, options: dict[str, Any], ours: Any, model: Model, reference: Model) -> None:
    """Take two steps. Where PyTorch lacks a rule, it has one that gives nearly the same so far."""
    twins = {
        "NAG": ("SGD", RULES["Nesterov"][1]),
        "Lion": ("SGD", {"lr": 1e-4}),
        "AdEMAMix": ("AdamW", {"lr": 1.00075e-3}),
    }
    twin = twins.get(name, (name, _stock_options(options)))
    for param in reference.params if name == "Lion" else ():
        param.grad.sign_()  # Under a constant gradient, Lion steps along its sign.
    stock = getattr(torch.optim, twin[0])(reference.weights, **twin[1], foreach=False)
    for _ in range(2):
        ours.step()
        stock.step()
    _check(
        model.weights[CHECKED], reference.weights, atol=1e-6 if _stock_options(options) == options else 3e-6
    )


def _stock_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != "cautious_weight_decay"}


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

    model = bench.model(shape)
    their_state: dict[str, Any] = {}

    def make(module: Any, **more: bool) -> Any:
        params = [{"params": [p]} for p in model.weights] if groups else model.weights
        return getattr(module, name)(
            params, **(_stock_options(options) if module is torch.optim else options), **more
        )

    def stock(**more: bool) -> Any:
        optimizer = make(torch.optim, **more)
        # On the CPU all paths keep the same state, and making it takes longer than a step.
        if bench.device == "cpu":
            optimizer.state = their_state.setdefault("state", optimizer.state)
        return optimizer.step

    ours = make(thalweg.optim)
    _check_rule(name, options, ours, model, Model(bench.tensors(shape)[CHECKED], bench.device))

    # All step the same weights, since where memory lies changes its speed by several percent.
    theirs = {}
    if hasattr(torch.optim, name):
        theirs["foreach"] = stock(foreach=True)
        if _has_fused(name, bench.device):
            theirs["fused"] = stock(fused=True)
        if bench.device == "cpu":
            theirs["other"] = stock()
        elif bench.compiled and not groups:
            torch.compiler.reset()  # All optimizers share one wrapper, which Dynamo compiles only 8 times.
            theirs["other"] = torch.compile(stock(foreach=True))
    steps = {"ours": ours.step, "limit": limit(_arrays(model, ours))} | theirs
    ms = bench.time({key: (model, step) for key, step in steps.items()}, shape, also_rans=theirs)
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
    count = 3 if bench.tiny else 1000
    model = Model([(4,)] * (count + 1), bench.device)
    params = model.weights
    layouts: dict[str, Any] = {
        "one": params[:1],
        "tensors": params,
        "groups": [{"params": [param]} for param in params],
    }
    rows = []
    for label, make in (("Thalweg", thalweg.optim.AdamW), ("PyTorch, fused", torch.optim.AdamW)):
        ms = bench.time(
            {key: (model, make(layout, fused=True).step) for key, layout in layouts.items()}, "lora"
        )
        each = [(ms["tensors"] - ms["one"]) * 1e3 / count, (ms["groups"] - ms["tensors"]) * 1e3 / count]
        rows.append([label, ms["one"] * 1e3, *each])
    print_table("Host cost of AdamW, µs", ["", "A step", "A tensor", "A group"], rows)


def _stock_step(weights: list[Tensor], *, clip: bool, ema: bool) -> tuple[Callable[[], None], list[Tensor]]:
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
    model, reference = bench.model(shape, dtype), bench.model(shape)
    params = model.weights
    ours = thalweg.optim.AdamW(params, max_grad_norm=1.0 if clip else None, state_bits=bits)
    average = thalweg.EMA(model.params, ours, warmup=False) if ema else None
    if average is not None:
        average.update()
    theirs, their_averages = _stock_step(reference.weights, clip=clip, ema=ema)
    ours.step()
    theirs()
    _check(params[CHECKED], reference.weights[CHECKED], **({} if dtype == torch.float32 else {"rtol": 2**-7}))

    arrays = _arrays(model, ours)
    if average is not None:
        accumulators = list(average.state_dict()["weights"].values())
        _check(accumulators[CHECKED], their_averages[CHECKED])
        arrays = [[*own, accumulator] for own, accumulator in zip(arrays, accumulators, strict=True)]
    passes = [limit([own[:1] for own in arrays])] * clip + [limit(arrays)]
    contenders: Contenders = {
        "ours": (model, ours.step),
        "limit": (model, lambda: [one() for one in passes]),
        "theirs": (reference, theirs),
    }
    ms = bench.time(contenders, shape)
    held = sum(t.nbytes for p in params for t in (p, p, *ours.state[p].values())) / sum(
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
        model = bench.model(shape, torch.bfloat16)
        theirs = importlib.import_module("flashoptim").FlashAdamW(model.weights, lr=1e-3)
        ours = thalweg.optim.AdamW(model.weights, state_bits=8)
        ms = bench.time({"ours": (model, ours.step), "theirs": (model, theirs.step)}, shape)
        yield [f"`{shape}`", ms["ours"], ms["theirs"]]


def layouts(bench: Bench) -> None:
    """8-bit AdamW on bf16 over contiguous and channels-last filters, on each instruction set."""
    models = [bench.model("resnet50", torch.bfloat16, channels_last=last) for last in (False, True)]
    optimizers = [thalweg.optim.AdamW(model.weights, state_bits=8) for model in models]
    contenders: Contenders = {str(i): (models[i], optimizers[i].step) for i in range(2)}
    chosen, rows = thalweg._core.instruction_set(), []
    for name in thalweg._core.instruction_sets() if bench.device == "cpu" else [chosen]:
        thalweg._core.set_instruction_set(name)
        ms = bench.time(contenders, "resnet50")
        _check(models[1].weights, [weight.float() for weight in models[0].weights], rtol=0, atol=0)
        rows.append([name if bench.device == "cpu" else "CUDA", ms["0"], ms["1"], f"{ms['1'] / ms['0']:.2f}"])
    thalweg._core.set_instruction_set(chosen)
    print_table(
        "8-bit AdamW on `resnet50` in bf16, ms",
        ["Instructions", "Contiguous", "Channels-last", "Ratio"],
        rows,
    )
    side = 64 if bench.tiny else 2048
    shapes = {
        "Rows of 100": (side * side // 100, 100),
        "Rows of 1,001": (side * side // 1001, 1001),
        "Transposed": (side, side),
        "Transposed, rows of 1,001": (side * side // 1001, 1001),
    }
    more = (_matrix_row(bench, label, shape, (side, side)) for label, shape in shapes.items())
    print_table("The same on matrices, ms", ["Layout", "Thalweg", "Plain matrices", "Speed-up"], more)


def _matrix_row(bench: Bench, label: str, shape: Shape, plain: Shape) -> Row:
    """Both have as many elements."""
    models = [
        Model([own] * (1 if bench.tiny else 6), bench.device, torch.bfloat16, transposed=transposed)
        for own, transposed in ((shape, "Transposed" in label), (plain, False), (shape, False))
    ]
    optimizers = [thalweg.optim.AdamW(model.weights, state_bits=8) for model in models]
    for optimizer in optimizers:
        optimizer.step()
    _check(models[0].weights, [weight.float() for weight in models[2].weights], rtol=0, atol=0)
    ms = bench.time({str(i): (models[i], optimizers[i].step) for i in range(2)}, "")
    return [label, ms["0"], ms["1"], f"{ms['1'] / ms['0']:.2f}"]

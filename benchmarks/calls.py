"""Every public call beside its nearest peer, on a small and a large input, with the worst ratios first."""

import copy
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import swa_utils

import thalweg
from benchmarks.steps import Bench
from benchmarks.timing import interleaved, print_table
from thalweg import optim
from thalweg.checkpoints import average_checkpoints, open_checkpoint

Call = tuple[str, Callable[[], object], str, Callable[[], object]]
"""Ours and the peer, each after its name."""
State = dict[str, Tensor]


def _optimizers(bench: Bench, shape: str) -> Iterator[Call]:
    model = bench.model(shape)
    makers = (
        functools.partial(optim.AdamW, model.weights),
        functools.partial(torch.optim.AdamW, model.weights, fused=True),
    )
    stock = "PyTorch's fused AdamW"
    yield "`AdamW()` and its first step", lambda: makers[0]().step(), stock, lambda: makers[1]().step()
    ours, theirs = makers[0](), makers[1]()
    yield "`step`", ours.step, stock, theirs.step
    yield "`state_dict`", ours.state_dict, stock, theirs.state_dict
    yield "`stock_state_dict`", ours.stock_state_dict, stock, theirs.state_dict
    saved = copy.deepcopy(ours.state_dict()), copy.deepcopy(theirs.state_dict())
    yield (
        "`load_state_dict`",
        lambda: ours.load_state_dict(saved[0]),
        stock,
        lambda: theirs.load_state_dict(saved[1]),
    )
    yield "`zero_grad(False)`", lambda: ours.zero_grad(False), stock, lambda: theirs.zero_grad(False)

    def recorded() -> None:
        with ours.record():
            ours.step()

    @torch.no_grad()
    def by_hand() -> None:
        before = _cloned(model.params)
        theirs.step()
        for old, new in zip(before.values(), model.weights, strict=True):
            torch.stack([one.norm() for one in (new, new.grad, old.sub_(new))]).tolist()  # type: ignore[union-attr]

    yield "`record`", recorded, "copies and norms around a step", by_hand

    narrow = bench.model(shape, torch.bfloat16)
    lean = optim.AdamW(narrow.weights)
    lean.step()
    widened = lambda: {name: value.float() for name, value in narrow.params.state_dict().items()}  # noqa: E731
    yield "`master_state_dict`", lambda: lean.master_state_dict(narrow.params), "casting the weights", widened

    early, hooked = bench.model(shape), bench.model(shape)
    in_backward = optim.AdamW(early.weights)
    thalweg.step_in_backward(early.params, in_backward)
    each = {weight: torch.optim.AdamW([weight], fused=True) for weight in hooked.weights}
    for weight in hooked.weights:
        weight.register_post_accumulate_grad_hook(lambda own: (each[own].step(), each[own].zero_grad())[1])

    def iteration() -> None:
        early.backward()
        in_backward.step()

    yield "`step_in_backward`", iteration, "an optimizer in each tensor's hook", hooked.backward


def _cloned(model: nn.Module) -> State:
    return {name: value.clone() for name, value in model.state_dict().items()}


def _averages(bench: Bench, shape: str) -> Iterator[Call]:
    model, stock = bench.model(shape).params, "`AveragedModel`"
    averaged = functools.partial(
        swa_utils.AveragedModel, model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn()
    )
    yield (
        "`EMA()` and its first update",
        lambda: thalweg.EMA(model).update(),
        stock,
        lambda: averaged().update_parameters(model),
    )
    ours, theirs = thalweg.EMA(model), averaged()
    yield "`EMA.update`", ours.update, stock, lambda: theirs.update_parameters(model)
    yield "`model_state_dict`", ours.model_state_dict, "cloning the state dict", lambda: _cloned(model)
    yield "`EMA.state_dict`", ours.state_dict, stock, theirs.state_dict
    saved = copy.deepcopy(ours.state_dict()), copy.deepcopy(theirs.state_dict())
    yield (
        "`EMA.load_state_dict`",
        lambda: ours.load_state_dict(saved[0]),
        stock,
        lambda: theirs.load_state_dict(saved[1]),
    )

    def applied() -> None:
        with ours.applied():
            pass

    def swapped() -> None:
        live = _cloned(model)
        model.load_state_dict(theirs.module.state_dict())
        model.load_state_dict(live)

    yield "`applied`", applied, "store, copy and restore", swapped
    groups = [{"params": [param]} for param in model]
    sawtooth = thalweg.SawtoothLR(optim.SGD(copy.deepcopy(groups)), 0.1, 0.01, 10)
    cyclic = torch.optim.lr_scheduler.CyclicLR(torch.optim.SGD(groups), 0.01, 0.1, cycle_momentum=False)
    sawtooth.optimizer.step()
    cyclic.optimizer.step()
    yield "`SawtoothLR.step`", sawtooth.step, "`CyclicLR`", cyclic.step


def _moved(model: nn.Module) -> State:
    return {
        name: value + torch.rand_like(value) / 99 if value.is_floating_point() else value
        for name, value in _cloned(model).items()
    }


def _mixed(states: list[State], shares: list[float]) -> State:
    pairs = list(zip(shares, states, strict=True))
    return {
        name: functools.reduce(torch.add, (share * state[name] for share, state in pairs))
        for name in states[0]
    }


def _models(bench: Bench, shape: str, folder: Path) -> Iterator[Call]:
    """These need a model that runs: eight layers with batch norm."""
    width = 32 if bench.tiny or shape == "lora" else 1024
    model = nn.Sequential(
        *(one for _ in range(8) for one in (nn.Linear(width, width), nn.BatchNorm1d(width)))
    )
    batches, states = list(torch.randn(4, 32, width)), [_moved(model) for _ in range(3)]
    yield (
        "`update_bn`",
        lambda: thalweg.update_bn(batches, model),
        "PyTorch's",
        lambda: swa_utils.update_bn(batches, model),
    )

    def measure(model: nn.Module) -> float:
        return float(model(batches[0]).square().mean())

    @torch.no_grad()
    def by_hand(points: int, anchors: int) -> None:
        for _ in range(points):
            model.load_state_dict(_mixed(states[:anchors], [1 / anchors] * anchors))
            swa_utils.update_bn(batches, model)
            measure(model.eval())

    options: dict[str, Any] = {"grid": 5, "bn_loader": batches, "progress": False}
    plane, line, loop = thalweg.Plane(*states), thalweg.Line(*states[:2]), "a loop over the same points"
    yield "`Plane.evaluate`", lambda: plane.evaluate(model, measure, **options), loop, lambda: by_hand(28, 3)
    yield "`Line.evaluate`", lambda: line.evaluate(model, measure, **options), loop, lambda: by_hand(5, 2)

    surface = plane.evaluate(model, measure, **options)

    def contours() -> None:
        from matplotlib.figure import Figure

        axes = (figure := Figure(layout="constrained")).subplots()
        figure.colorbar(axes.contourf(surface.x, surface.y, surface.values["loss"]))
        figure.savefig(folder / "theirs.png", dpi=300)

    yield "`Surface.save` to PNG", lambda: surface.save(folder / "ours.png"), "a bare `contourf`", contours


def _flat(state: State) -> Tensor:
    return torch.cat([value.flatten() for value in state.values()]).double()


def _gram(states: list[State]) -> Tensor:
    origin, *others = map(_flat, states)
    offsets = torch.stack(others).sub_(origin)
    return offsets @ offsets.T


def _weights(bench: Bench, shape: str, folder: Path) -> Iterator[Call]:
    model = bench.model(shape)
    states, paths = (
        [_moved(model.params) for _ in range(4)],
        [folder / f"step-{n}.safetensors" for n in range(4)],
    )
    for state, path in zip(states, paths, strict=True):
        save_file(state, path)
    plane, gram = thalweg.Plane(*states[:3]), "a float64 Gram matrix"
    yield "`Plane()`", lambda: thalweg.Plane(*states[:3]), gram, lambda: _gram(states[:3])
    yield "`Plane.fit`", lambda: thalweg.Plane.fit(states), gram, lambda: _gram(states)
    origin, axes = _flat(states[0]), torch.stack([_flat(one) for one in states[1:3]])
    yield (
        "`Plane.project`",
        lambda: plane.project(states[3]),
        "float64 dot products",
        lambda: axes @ (_flat(states[3]) - origin),
    )
    yield (
        "`Plane.point`",
        lambda: plane.point(0.1, 0.1),
        "a weighted sum",
        lambda: _mixed(states[:3], [0.2, 0.3, 0.5]),
    )

    def read() -> State:
        checkpoint = open_checkpoint(paths[0])
        return {name: checkpoint.read(name) for name in checkpoint.entries}

    yield (
        "`open_checkpoint` and `read`",
        read,
        "`load_file` and a copy",
        lambda: {k: v.clone() for k, v in load_file(paths[0]).items()},
    )
    out = folder / "out.safetensors"
    averaged = functools.partial(
        average_checkpoints, paths, out, elementwise=True, force=True, progress=False
    )

    def save(state: State) -> None:
        save_file(state, out)
        with out.open("rb") as file:
            os.fsync(file.fileno())

    yield (
        "`average_checkpoints`",
        averaged,
        "loading them all",
        lambda: save(_mixed(list(map(load_file, paths)), [0.25] * 4)),
    )

    def score(state: State) -> float:
        """It reads the weights, as loading them into a model would, and accepts every input."""
        model.params.load_state_dict(state)
        return 0

    def greedy() -> None:
        loaded = list(map(load_file, paths))
        soups = (_mixed(loaded[:count], [1 / count] * count) for count in (2, 3, 4))
        for state in itertools.chain(loaded, soups):
            score(state)
        save(state)

    yield "A greedy soup", lambda: averaged(score=score), "loading them all", greedy

    (lean := optim.AdamW8bit(model.weights)).step()
    torch.save(lean.state_dict(), stored := folder / "optimizer.pt")
    load = f"import torch, safetensors.torch as st; s = [st.load_file(p) for p in {list(map(str, paths))}]; "
    commands: dict[str, tuple[Sequence[object], str]] = {
        "average": (
            [*paths, "-o", out, "--elementwise", "--force"],
            f"{load}st.save_file({{k: sum(x[k] for x in s) / 4 for k in s[0]}}, '{out}')",
        ),
        "project": (
            paths,
            f"{load}d = torch.stack([torch.cat([v.flatten() for v in x.values()]) for x in s]).double()"
            "; d @ d.T",
        ),
        "convert": (
            [stored, "-o", folder / "stock.pt", "--force"],
            f"import torch; torch.save(torch.load('{stored}'), '{folder}/copy.pt')",
        ),
        "info": ([], "import torch; torch.cuda.is_available()"),
    }
    for name, (arguments, script) in commands.items():
        yield (
            f"`thalweg {name}`",
            _program("-m", "thalweg", name, *arguments),
            "a short script",
            _program("-c", script),
        )


def _program(*arguments: Any) -> Callable[[], object]:
    return functools.partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def _in_cpp(bench: Bench) -> Iterator[tuple[str, str, str, float, float]]:
    program = os.environ.get("THALWEG_BUILD", "build/cpp") + "/benchmarks/cpp/thalweg_calls"
    for size, elements in (("small", 1024), ("large", 1 << 20))[: 1 if bench.tiny else 2]:
        with tempfile.TemporaryDirectory() as folder:
            lines = subprocess.check_output(
                [program, str(elements), f"{folder}/state"], text=True
            ).splitlines()
        for name, peer, ours, theirs in (line.split("\t") for line in lines):
            yield f"C++ `{name}`", size, peer, float(ours), float(theirs)


def calls(bench: Bench) -> None:
    """It runs on the CPU. The small input is `lora`, and the large one `resnet50`."""
    rows = list(_in_cpp(bench))
    for size, shape in (("small", "lora"), ("large", "resnet50"))[: 1 if bench.tiny else 2]:
        with tempfile.TemporaryDirectory() as folder:
            kinds = (
                _optimizers(bench, shape),
                _averages(bench, shape),
                _models(bench, shape, Path(folder)),
                _weights(bench, shape, Path(folder)),
            )
            for name, ours, peer, theirs in (call for kind in kinds for call in kind):
                rounds = min(bench.rounds, 3) if name.startswith("`thalweg") else bench.rounds
                ms = interleaved({"ours": ours, "theirs": theirs}, rounds=rounds)
                rows.append((name, size, peer, ms["ours"], ms["theirs"]))
    rows.sort(key=lambda row: row[4] / row[3])
    columns = ["Call", "Input", "Peer", "Thalweg", "Peer's", "Speed-up"]
    print_table("Every call, ms", columns, ([*row, f"{row[4] / row[3]:.2f}"] for row in rows))

"""`thalweg plane`."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

from thalweg import _core
from thalweg.cli import _plane_arguments as arguments
from thalweg.cli._errors import printable
from thalweg.plane import Plane, Surface
from thalweg.plane._borrow import layers_to_recount

_EVAL = "A Python file that defines build_model(), measure(model) and, for batch norm, bn_loader()."


def plane(
    checkpoints: arguments.Checkpoints,
    script: Annotated[Path, typer.Option("--eval", help=_EVAL)],
    output: Annotated[list[Path], arguments.OUTPUT],
    grid: Annotated[int, typer.Option(min=2, max=_core.MAX_GRID, help="Cells along each axis.")] = 21,
    margin: Annotated[float, typer.Option(help="Room around the points, as a share of their extent.")] = 0.2,
    bn_batches: Annotated[int | None, typer.Option(help="Use only this many batches for batch norm.")] = None,
    recompute_bn: Annotated[
        bool | None,
        typer.Option(help="By default, where the anchors' statistics differ.", show_default=False),
    ] = None,
    seed: Annotated[int, typer.Option(help="Gives the random state that every point starts from.")] = 0,
    exclude: arguments.Exclude = None,
    key: arguments.Key = None,
    join: arguments.Join = True,
    maximize: arguments.Maximize = None,
    title: arguments.Title = None,
    force: arguments.Force = False,
) -> None:
    """Measure a model over the plane through three checkpoints. If interrupted, run it again to go on."""
    arguments.check_outputs(output, force)
    anchors, points, trajectories = arguments.split_checkpoints(checkpoints, join)
    through = Plane(*anchors, exclude=exclude or (), key=key)
    journal = output[0].with_name(f"{output[0].name}.progress")
    with _joined() as rank:
        torch.manual_seed(seed)
        functions = _functions_of(script)
        model = functions["build_model"]()
        if not isinstance(model, torch.nn.Module):
            raise ValueError(f"{script}: build_model() returned a {type(model).__name__}, not a module")
        needs_loader = bool(layers_to_recount(model, through._anchors, recompute_bn))
        if needs_loader and "bn_loader" not in functions:
            raise ValueError(
                f"{script}: the model has batch norm, whose statistics must be recomputed at every point. "
                "Define bn_loader() to return training batches or, to mix the anchors' statistics, "
                "pass --no-recompute-bn"
            )
        surface = through.evaluate(
            model,
            functions["measure"],
            grid,
            margin=margin,
            points=points,
            trajectories=trajectories,
            bn_loader=functions["bn_loader"]() if needs_loader else None,
            bn_batches=bn_batches,
            bn_forward=functions.get("bn_forward"),
            recompute_bn=recompute_bn,
            maximize=maximize or (),
            seed=seed,
            resume=journal,
        )
    if rank == 0:
        for path in output:
            surface.save(path, title=title)
        journal.unlink()
        _summarise(surface)


@contextlib.contextmanager
def _joined() -> Iterator[int]:
    """Under torchrun, join the other ranks, and make this one's GPU the current one. Yields the rank."""
    if not dist.is_torchelastic_launched():
        yield 0
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def _functions_of(script: Path) -> dict[str, Callable[..., Any]]:
    """Run the file as a module, with its folder and the current one importable."""
    source = script.read_bytes()
    module = sys.modules["thalweg_eval"] = types.ModuleType("thalweg_eval")
    module.__file__ = str(script.absolute())
    sys.path[:0] = [str(script.absolute().parent), str(Path.cwd())]
    _with_traceback(script, lambda: exec(compile(source, script, "exec", dont_inherit=True), vars(module)))()
    functions = {}
    for name in ("build_model", "measure", "bn_loader", "bn_forward"):
        if callable(function := getattr(module, name, None)):
            functions[name] = _with_traceback(script, function)
        elif function is not None or not name.startswith("bn_"):
            raise ValueError(f"{script} must define {name}() as a function; see docs/plane.md")
    return functions


def _with_traceback(script: Path, function: Callable[..., Any]) -> Callable[..., Any]:
    """A fault in the user's code needs its traceback, which Thalweg's own errors do without."""

    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except (ValueError, OSError) as error:
            raise RuntimeError(f"{script} raised {error!r}") from error

    return call


def _summarise(surface: Surface) -> None:
    for marker in surface.markers:
        if marker.trajectory is None:
            values = ", ".join(f"{name} {value:.4g}" for name, value in marker.values.items())
            print(printable(f"{marker.label}: {values}"))
    for name, count in surface.masked.items():
        if count:
            print(printable(f"{name} is not finite in {count} of {surface.values[name].size} cells"))

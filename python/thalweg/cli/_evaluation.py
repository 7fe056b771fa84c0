"""What the commands that measure a model share: the user's file, the ranks and the record of progress."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from thalweg.checkpoints import Score
from thalweg.plane import Line, Plane, Profile, Surface
from thalweg.plane.commands import Options, load_into, needs_bn_loader

Result = TypeVar("Result", Surface, Profile)


def evaluate_and_save(
    evaluate: Callable[..., Result],
    between: Plane | Line,
    script: Path,
    outputs: Sequence[Path],
    title: str | None,
    options: Options,
) -> Result | None:
    """Ranks other than the first write nothing, and return None."""
    journal = outputs[0].with_name(f"{outputs[0].name}.progress")
    with _joined() as rank:
        torch.manual_seed(options["seed"])
        functions = _functions_of(script)
        model = _model_of(script, functions)
        needs_loader = needs_bn_loader(between, model, options["recompute_bn"])
        if needs_loader and "bn_loader" not in functions:
            raise ValueError(
                f"{script}: the model has batch norm, whose statistics must be recomputed at every point. "
                "Define bn_loader() to return training batches or, to use the checkpoints' statistics, "
                "pass --no-recompute-bn"
            )
        result = evaluate(
            model,
            functions["measure"],
            bn_loader=functions["bn_loader"]() if needs_loader else None,
            bn_forward=functions.get("bn_forward"),
            resume=journal,
            **options,
        )
    if rank != 0:
        return None
    for path in outputs:
        result.save(path, title=title)
    journal.unlink()
    return result


def _model_of(script: Path, functions: dict[str, Callable[..., Any]]) -> torch.nn.Module:
    if not isinstance(model := functions["build_model"](), torch.nn.Module):
        raise ValueError(f"{script}: build_model() returned a {type(model).__name__}, not a module")
    return model


def score_by(script: Path, metric: str | None, *, maximize: bool) -> Score:
    """Measures a state dict with the same file's `build_model` and `measure`."""
    functions = _functions_of(script)
    model = _model_of(script, functions)

    def score(state: dict[str, torch.Tensor]) -> float:
        load_into(model.train(), state)
        torch.manual_seed(0)
        with torch.no_grad():
            result = functions["measure"](model.eval())
        values = dict(result) if isinstance(result, Mapping) else {metric or "loss": result}
        if (name := next(iter(values)) if metric is None and len(values) == 1 else metric) not in values:
            raise ValueError(
                f"{script}: measure() gives {', '.join(map(str, values))}; choose one with --metric"
            )
        return float(values[name]) * (1 if maximize else -1)

    return score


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

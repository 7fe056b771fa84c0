"""The average of checkpoint files."""

import operator
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from thalweg._progress import progress_bar
from thalweg.checkpoints._greedy import Score, greedy
from thalweg.checkpoints._output import Output, check_output, is_folder, is_torch_file
from thalweg.checkpoints._plan import Plan, open_sets, twins_of, without
from thalweg.checkpoints._recipe import Input, Recipe, make_recipe
from thalweg.checkpoints._report import AverageSummary, summary_of
from thalweg.checkpoints.formats.settings import check_folders

_DTYPES = {
    "float64": torch.float64,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def average_checkpoints(
    inputs: Iterable[Input],
    output: str | os.PathLike[str],
    *,
    weights: Sequence[float] | None = None,
    normalize: bool = True,
    ema: float | None = None,
    sigma_rel: float | None = None,
    score: Score | None = None,
    last: int | None = None,
    keep_order: bool = False,
    key: str | None = None,
    exclude: Sequence[str] = (),
    dtype: torch.dtype | str | None = None,
    rank: int | None = None,
    elementwise: bool = False,
    force: bool = False,
    progress: bool = True,
) -> AverageSummary:
    """Write the average of checkpoints, summed in float64 and rounded once. No code in them runs.

    Args:
        inputs: safetensors files, `torch.save` files, Hugging Face folders and
            `torch.distributed.checkpoint` folders, in any mix. State dicts and modules will do too.
        output: A `.safetensors` file; a `.pt` or `.ckpt` file, which is the last such input with the average
            for its weights; or a folder for `from_pretrained`.
        weights: One number of any sign for each input. By default all count the same.
        normalize: Divide `weights` by their sum.
        ema: Use the coefficients of an exponential moving average with this decay.
        sigma_rel: Build the EMA of this length from saved states of `thalweg.EMA(sigma_rel=...)`.
        score: Make a greedy soup. This takes a state dict and returns its score, of which more is better.
            It is called twice for each input.
        last: Use only this many of the newest inputs.
        keep_order: For `ema` and `last`, take the inputs as oldest first, and do not sort them by name.
        key: Where in a nested `torch.save` file the weights are, if there are several candidates.
        exclude: Shell-style patterns for the names of tensors to leave out.
        dtype: That of the output's floating-point tensors. By default, the inputs'.
        rank: For LoRA adapters, truncate their mean to this rank. By default it is exact.
        elementwise: Average an adapter's tensors one by one, as an EMA does. That suits nearby checkpoints
            of one run.
        force: Replace an existing output.
        progress: Show a bar on stderr, if that is a terminal.

    Raises:
        CheckpointError: An input cannot be read, does not fit the others or holds a NaN.
        ValueError: An argument is out of range, or the output would replace an input.
        OSError: An input is missing, or the output exists or cannot be written.

    After any error or interruption the output is as it was.

    Example:
        >>> for step in (1, 2):
        ...     torch.save(torch.nn.Linear(4, 2).state_dict(), f"step-{step}.pt")
        >>> thalweg.checkpoints.average_checkpoints(["step-1.pt", "step-2.pt"], "mean.pt").coefficients
        (0.5, 0.5)
    """
    if score is not None and (weights, ema, sigma_rel) != (None, None, None):
        raise ValueError("a greedy soup is a plain mean, and takes no weights, ema or sigma_rel")
    recipe = make_recipe(
        inputs,
        weights=weights,
        normalize=normalize,
        ema=ema,
        sigma_rel=sigma_rel,
        last=last,
        keep_order=keep_order,
        key=key,
        newest_last=is_torch_file(Path(output)),
        may_change=score is not None,  # It may load each candidate into a model that is an input.
    )
    return write_average(
        recipe,
        Path(output),
        key=key,
        exclude=exclude,
        dtype=dtype,
        rank=rank,
        elementwise=elementwise,
        score=score,
        force=force,
        progress=progress,
    )


def write_average(
    recipe: Recipe,
    path: Path,
    *,
    key: str | None,
    exclude: Sequence[str],
    dtype: torch.dtype | str | None,
    rank: int | None,
    elementwise: bool,
    score: Score | None,
    force: bool,
    progress: bool,
) -> AverageSummary:
    dtype = None if dtype is None else _dtype_named(dtype)
    if rank is not None and operator.index(rank) < 1:
        raise ValueError(f"rank must be 1 or more; got {rank}")
    patterns = [exclude] if isinstance(exclude, str) else exclude
    check_output(path, recipe.given, force=force)
    if score is not None:

        def plan_of(chosen: Recipe) -> Plan:
            (opened,) = without(open_sets(chosen.inputs, key, whole=False)[0], patterns)
            return Plan(opened, chosen, -1, dtype, rank, Path("in memory.pt"), elementwise=elementwise)

        recipe = greedy(recipe, plan_of, score, progress=progress)
    sets, like, unmatched = open_sets(recipe.inputs, key, whole=is_folder(path))
    if is_torch_file(path):
        like = max((i for i, checkpoint in enumerate(sets[0]) if checkpoint.archive is not None), default=-1)
        sets += twins_of(recipe.inputs, sets[0], like) if recipe.sigma_rel is None else []
    if key not in (None, ".") and all(checkpoint.key is None for each in sets for checkpoint in each):
        raise ValueError(f"the key {key!r} chooses nothing: every input holds bare weights")
    if is_folder(path) and sets[0][like].folder is None:
        raise ValueError(
            f"{path}: an output folder takes its configuration from an input folder, and there is none; "
            "for one file, end the name with .safetensors or .pt"
        )
    check_folders([checkpoint.folder for checkpoint in sets[0] if checkpoint.folder is not None])
    sets = without(sets, patterns)
    elementwise = elementwise or recipe.sigma_rel is not None  # It stands for an EMA.
    averages = [Plan(each, recipe, like, dtype, rank, path, elementwise=elementwise) for each in sets]
    for twin in averages[1:] if is_torch_file(path) else ():
        twin.prefix = f"{twin.section.template.key}/"
    if rank is not None and not any(average.adapters.factors for average in averages):
        raise ValueError("rank is for LoRA adapters, and the inputs hold none, or are averaged elementwise")

    output = Output(path, sets[0][like].folder if is_folder(path) else None)
    sections = [average.section for average in averages]
    size = sum(column.nbytes for section in sections for column in section.columns)
    with progress_bar("Averaging", size, show=progress) as advance:
        output.write(sections, recipe.sigma_rel, advance, force=force)

    return summary_of(averages, recipe, path, [*unmatched, *output.left_out])


def _dtype_named(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; got {name!r}")
    return _DTYPES[name]

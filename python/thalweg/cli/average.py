"""`thalweg average`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from thalweg.checkpoints import AverageSummary, Recipe, is_torch_file, make_recipe, write_average
from thalweg.cli._errors import printable
from thalweg.cli._evaluation import score_by


def average(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            help="safetensors and torch.save files, Hugging Face folders and distributed checkpoints."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A .safetensors, .pt or .ckpt file, or a folder for from_pretrained."
        ),
    ],
    weights: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="A number of any sign for each input.")
    ] = None,
    normalize: Annotated[bool, typer.Option(help="Divide the weights by their sum.")] = True,
    ema: Annotated[
        float | None, typer.Option(metavar="DECAY", help="Take an exponential moving average.")
    ] = None,
    sigma_rel: Annotated[
        float | None, typer.Option(help="Build the EMA of this length from saved states of power EMAs.")
    ] = None,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Add an input only if it does not worsen --eval's metric.")
    ] = False,
    script: Annotated[
        Path | None, typer.Option("--eval", help="A Python file with build_model() and measure(model).")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The one to go by, if measure() gives several.")] = None,
    maximize: Annotated[bool, typer.Option("--maximize", help="More of that metric is better.")] = False,
    last: Annotated[int | None, typer.Option(metavar="K", help="Use only the K newest inputs.")] = None,
    keep_order: Annotated[
        bool, typer.Option("--keep-order", help="The inputs are listed oldest first: do not sort by name.")
    ] = False,
    key: Annotated[
        str | None, typer.Option(help="Where in a nested file the weights are, such as ema or model/student.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave out tensors with such names. May be repeated."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="That of the output: float32, bfloat16, float16 or float64.")
    ] = None,
    rank: Annotated[int | None, typer.Option(help="Truncate the mean of LoRA adapters to this rank.")] = None,
    elementwise: Annotated[
        bool, typer.Option("--elementwise", help="Average an adapter's tensors one by one, as an EMA does.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing output.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only errors.")] = False,
) -> None:
    """Average checkpoints of one model, of any size, into one file or a Hugging Face folder."""
    numbers = None if weights is None else _parse_weights(weights)
    if greedy != (script is not None) or (not greedy and (metric or maximize)):
        raise ValueError("--greedy and --eval go together, and --metric and --maximize go with them")
    if greedy and (weights, ema, sigma_rel) != (None, None, None):
        raise ValueError("a greedy soup is a plain mean, and takes no --weights, --ema or --sigma-rel")
    recipe = make_recipe(
        inputs,
        weights=numbers,
        normalize=normalize,
        ema=ema,
        sigma_rel=sigma_rel,
        last=last,
        keep_order=keep_order,
        key=key,
        newest_last=is_torch_file(output),
    )
    _say(_describe_recipe(recipe, weighted=weights is not None), quiet=quiet or greedy)
    summary = write_average(
        recipe,
        output,
        key=key,
        exclude=exclude or (),
        dtype=dtype,
        rank=rank,
        elementwise=elementwise,
        score=None if script is None else score_by(script, metric, maximize=maximize),
        force=force,
        progress=not quiet,
    )
    _say([*_describe_scores(summary, 1 if maximize else -1), *_describe_summary(summary)], quiet=quiet)


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(part) for part in (text.split(",") if "," in text else text.split())]
    except ValueError:
        raise ValueError(f"--weights takes numbers with commas between, as in 2,1,1; got {text!r}") from None


def _say(lines: Sequence[str], *, quiet: bool) -> None:
    for line in () if quiet else lines:
        print(printable(line), flush=True)


def _describe_recipe(recipe: Recipe, *, weighted: bool) -> list[str]:
    lines = [f"{c:>12.6g}  {path}" for c, path in zip(recipe.coefficients, recipe.inputs, strict=True)]
    lines += [
        f"Counted once: {repeat} has the same weights as {original}." for repeat, original in recipe.repeats
    ]
    if recipe.profile_error is not None:
        lines.append(
            f"These fit the profile of sigma_rel={recipe.sigma_rel:g} to within {recipe.profile_error:.1%}."
        )
    if recipe.divisor is not None and not math.isclose(recipe.divisor, 1):
        lines.append(f"The weights were normalised: divided by their sum, {recipe.divisor:.10g}.")
    elif weighted:
        total = math.fsum(recipe.coefficients)
        lines.append(f"The weights are used as given, not normalised: they sum to {total:.10g}.")
    return lines


def _describe_scores(summary: AverageSummary, sign: int) -> list[str]:
    lines = [
        f"{sign * own:>12.6g}  {path}{'' if path in summary.inputs else ', left out'}"
        for path, own in summary.scores
    ]
    return lines if summary.score is None else [*lines, f"{sign * summary.score:>12.6g}  the soup"]


def _describe_summary(summary: AverageSummary) -> list[str]:
    count = len(summary.averaged)
    lines = [f"Wrote {summary.output}: {count:,} {'tensor' if count == 1 else 'tensors'} averaged."]
    if summary.template is not None:
        lines.append(f"All else in the file is copied from {summary.template}.")
    for label, names in (
        (f"Not averaged, but copied from {summary.inputs[-1]}", summary.copied),
        ("Widened, since the inputs' dtypes differ", summary.promoted),
        ("Averaged over only the inputs that have them", summary.partial),
        ("Left out, since they are not tensors", summary.ignored),
        ("In an input, but left out of the output", summary.left_out),
    ):
        if names:
            more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
            lines.append(f"{label}: {', '.join(names[:4])}{more}.")
    if summary.truncation_error is not None:
        lines.append(
            f"Truncating the adapter dropped {summary.truncation_error:.2%} of the mean update's norm."
        )
    if summary.stale_batch_norm:
        lines.append(
            "The batch-norm statistics need recomputing: load the average, and run "
            "thalweg.update_bn(loader, model)."
        )
    return lines

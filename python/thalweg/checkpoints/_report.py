"""Says what an average of checkpoints did."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from thalweg.checkpoints._combine import Column
from thalweg.checkpoints._output import is_torch_file
from thalweg.checkpoints._plan import Plan
from thalweg.checkpoints._recipe import Recipe
from thalweg.checkpoints.formats.checkpoint import all_equal


@dataclasses.dataclass(frozen=True)
class AverageSummary:
    """What `average_checkpoints` did.

    Attributes:
        output: The file or folder that was written.
        inputs: Those that were used, in the order of `coefficients`.
        repeats: Each input that was not counted, with the one whose weights it repeats.
        averaged: The names of the tensors that were averaged.
        copied: Integer, boolean, derived and quantised tensors, which are the last input's.
        promoted: Tensors whose dtype differs between the inputs, written in one that holds them all.
        partial: Tensors that only some inputs have, such as a fine-tune's head: the average of those.
        ignored: Values among the weights that are not tensors, and so are not averaged.
        left_out: The tensors and files that an input holds and the output does not.
        stale_batch_norm: Whether batch-norm statistics differed, so that `update_bn` should recompute them.
        truncation_error: With `rank`, what was dropped of the adapters' mean update, as a share of its norm.
        profile_error: With `sigma_rel`, how far the best fit is from that EMA's profile, likewise.
        scores, score: For a greedy soup, each input with its own score, best first; and the soup's.
        template: For a `.pt` output, the input from which all but the weights is copied.

    Example:
        >>> torch.save(torch.nn.BatchNorm1d(4).state_dict(), "only.pt")
        >>> thalweg.checkpoints.average_checkpoints(["only.pt"], "out.safetensors").copied
        ('num_batches_tracked',)
    """

    output: Path
    inputs: tuple[Path, ...]
    coefficients: tuple[float, ...]
    repeats: tuple[tuple[Path, Path], ...]
    averaged: tuple[str, ...]
    copied: tuple[str, ...]
    promoted: tuple[str, ...]
    partial: tuple[str, ...]
    ignored: tuple[str, ...]
    left_out: tuple[str, ...]
    stale_batch_norm: bool
    truncation_error: float | None
    profile_error: float | None
    scores: tuple[tuple[Path, float], ...]
    score: float | None
    template: Path | None


def summary_of(
    averages: Sequence[Plan], recipe: Recipe, path: Path, left_out: Sequence[str]
) -> AverageSummary:
    def names(chosen: Callable[[Column], object]) -> tuple[str, ...]:
        return tuple(
            one.prefix + column.name for one in averages for column in one.section.columns if chosen(column)
        )

    inputs = [(one.prefix, checkpoint) for one in averages for checkpoint in one.checkpoints]
    like, original = averages[0].like, averages[0].original
    is_copy = is_torch_file(path) and Path(original.label) == original.archive
    kept = {*original.left_out, *original.ignored} if is_copy else set()
    unaveraged = [
        name
        for name in original.siblings
        if is_copy and all(name != (one.original.key or ".") for one in averages)
    ]
    errors = [error for one in averages if (error := one.adapters.truncation_error) is not None]
    return AverageSummary(
        output=path,
        inputs=recipe.inputs,
        coefficients=recipe.coefficients,
        repeats=recipe.repeats,
        averaged=names(lambda column: column.averaged),
        copied=(
            *names(lambda column: not column.averaged),
            *unaveraged,
            *(original.lists if is_copy else ()),
        ),
        promoted=names(lambda column: len(column.dtypes) > 1 and averages[0].dtype is None),
        partial=tuple(
            dict.fromkeys(prefix + name for prefix, one in inputs for name in sorted(one.borrowed))
        ),
        ignored=tuple(
            dict.fromkeys(prefix + name for prefix, one in inputs for name in one.ignored if name not in kept)
        ),
        left_out=tuple(
            dict.fromkeys(
                [
                    *(prefix + name for prefix, one in inputs for name in one.left_out if name not in kept),
                    *(
                        name
                        for _, one in inputs
                        for name in one.lists
                        if not (is_copy and name in original.lists)
                    ),
                    *left_out,
                ]
            )
        ),
        stale_batch_norm=bool(
            names(lambda column: column.name.endswith("running_var") and not all_equal(column.entries))
        ),
        truncation_error=max(errors, default=None),
        profile_error=recipe.profile_error,
        scores=recipe.scores,
        score=recipe.score,
        template=recipe.inputs[like] if is_torch_file(path) and original.archive is not None else None,
    )

"""The greedy soup (Wortsman et al. 2022): the best input, with each other that does not lower its score."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thalweg._progress import progress_bar
from thalweg.checkpoints._combine import NotFiniteError, combine_columns
from thalweg.checkpoints._plan import Plan
from thalweg.checkpoints._recipe import Recipe

Score = Callable[[dict[str, Tensor]], Any]


def greedy(recipe: Recipe, plan_of: Callable[[Recipe], Plan], score: Score, *, progress: bool) -> Recipe:
    """Return the recipe with only the chosen inputs, in their order."""
    plan_of(recipe)  # So that inputs that do not fit are refused before any is scored.

    def mean_of(chosen: Sequence[Path]) -> Recipe:
        inputs = tuple(path for path in recipe.inputs if path in chosen)
        return dataclasses.replace(recipe, inputs=inputs, coefficients=(1 / len(inputs),) * len(inputs))

    with progress_bar("Scoring", 2 * len(recipe.inputs) - 1, show=progress) as advance:

        def scored(chosen: Sequence[Path]) -> float:
            advance(1)
            try:
                state = _in_memory(plan_of(mean_of(chosen)))
            except NotFiniteError:
                return math.nan
            return float(score(state))

        own = {path: scored([path]) for path in recipe.inputs}
        ranked = sorted(
            (path for path in own if not math.isnan(own[path])), key=own.__getitem__, reverse=True
        )
        if not ranked:
            raise ValueError("every input's score is NaN")
        soup, best = ranked[:1], own[ranked[0]]
        for path in ranked[1:]:
            if (value := scored([*soup, path])) >= best:
                soup, best = [*soup, path], value
    scores = tuple((path, own[path]) for path in dict.fromkeys([*ranked, *own]))
    return dataclasses.replace(mean_of(soup), scores=scores, score=best)


def _in_memory(plan: Plan) -> dict[str, Tensor]:
    section = plan.section
    state = {one.name: torch.empty(one.shape, dtype=one.dtype, device="cpu") for one in section.columns}

    def write(name: str, start: int, values: Tensor) -> None:
        with torch.inference_mode():  # The caller's mode, whichever it is, does not reach this thread.
            state[name].view(-1)[start : start + len(values)] = values

    combine_columns(section.columns, write, lambda _: None)
    return state | {name: state[kept] for name, kept in section.aliases.items()}

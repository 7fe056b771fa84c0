"""Colour bands that widen geometrically away from a metric's best value, so that a basin shows."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from thalweg._landscape import Array

# Nine even steps of viridis, whose lightness rises steadily, so that it survives colour blindness and print.
COLOURS = ("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30", "#fde725")
MASKED = "#d9d9d9"
COUNT = len(COLOURS) - 1  # The last colour is for all beyond the cap.
_HUGE = 1e50  # Beyond this, or within its inverse, matplotlib overflows when it scales a colour bar.


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.0f}" if 10**digits - 1 < abs(value) < 1e6 else f"{value + 0.0:.{digits}g}"


@dataclasses.dataclass(frozen=True)
class Bands:
    best: float
    sign: int
    """-1 where the best value is the greatest."""
    offsets: Array
    """How far each edge is from the best value. The first is 0, and the last is the cap."""

    @property
    def edges(self) -> Array:
        return self.best + self.sign * self.offsets

    @property
    def beyond(self) -> float:
        """The offset at which one more band would end."""
        return float(2 * self.offsets[-1] - self.offsets[-2])

    def heights(self, cells: Array) -> Array:
        """Each cell's distance from the best value, or NaN where it is masked."""
        return np.where(np.isfinite(cells), self.sign * (cells.clip(-_HUGE, _HUGE) - self.best), np.nan)

    @property
    def digits(self) -> int:
        """The fewest that tell the edges apart."""
        edges = self.edges
        return next((n for n in range(3, 17) if len({number(edge, n) for edge in edges}) == len(edges)), 17)

    def labels(self) -> list[str]:
        digits = self.digits
        return [number(edge, digits) for edge in self.edges]


def bands_of(
    cells: Array, anchors: Sequence[float] = (), *, maximize: bool = False, cap: float | None = None
) -> Bands | None:
    """None if no cell is finite. Unless given, the cap lies above the anchors and most of the cells."""
    sign = -1 if maximize else 1
    finite = sign * cells[np.isfinite(cells)].clip(-_HUGE, _HUGE)
    if not finite.size:
        return None
    best = float(finite.min())
    heights = finite[finite > best] - best
    if cap is not None:
        top = sign * cap - best
        if not 0 < top < np.inf:
            raise ValueError(
                f"the cap is {cap}; it must be {'below' if maximize else 'above'} {sign * best:g}"
            )
    elif heights.size:
        marked = [1.25 * (sign * value - best) for value in anchors if np.isfinite(value)]
        top = min(float(heights.max()), max([float(np.quantile(heights, 0.85)), *marked]))
    else:
        top = abs(best) or 1.0
    top = min(max(top, 1 / _HUGE), _HUGE)
    first = np.clip(np.quantile(heights, 0.02) if heights.size else 0, top / 1000, top / 16)
    return Bands(sign * best, sign, np.array([0, *np.geomspace(first, top, COUNT)]))

"""Finds places for labels where they cover neither each other nor a marker. All lengths are in points."""

import numpy as np

from thalweg._landscape import Array

_GAP = 2.0
_MARKER = 4.5
_REACHES = (6, 12, 20, 30, 44, 62, 85, 115)
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)


def place(points: Array, sizes: Array, markers: Array, panel: Array) -> list[Array | None]:
    """The offset from each point to its label's centre, or None if there is no room. Earlier ones go first.

    `sizes` are the labels' widths and heights, `markers` all the spots to keep clear, and `panel` the far
    corner of the area, which starts at 0.
    """
    directions = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
    reaches = np.repeat(_REACHES, len(directions))[:, None]
    directions = np.tile(directions, (len(_REACHES), 1))
    to_edge = directions / np.abs(directions).max(axis=1, keepdims=True)
    middle = markers.mean(axis=0) if len(markers) else panel / 2
    boxes, halves = np.empty((0, 2)), np.empty((0, 2))
    offsets: list[Array | None] = []
    for point, size in zip(points, sizes, strict=True):
        half = size / 2 + _GAP
        # A label that would stick out slides back in.
        centres = np.clip(point + directions * reaches + to_edge * half, half, panel - half)
        apart = np.abs(centres[:, None] - np.concatenate([boxes, markers]))
        clear = (apart >= half + np.concatenate([halves, np.full(markers.shape, _MARKER)])).any(axis=2)
        free = clear.all(axis=1) & (2 * half <= panel).all()
        if not free.any():
            offsets.append(None)
            continue
        # Near its point is best, then away from the middle of the markers, where the basin usually is.
        gap = np.linalg.norm(np.maximum(np.abs(centres - point) - half, 0), axis=1)
        cost = (
            gap
            + 0.15 * np.linalg.norm(centres - point, axis=1)
            - 0.3 * np.linalg.norm(centres - middle, axis=1)
        )
        centre = centres[np.where(free, cost, np.inf).argmin()]
        boxes, halves = np.vstack([boxes, centre]), np.vstack([halves, size / 2])
        offsets.append(centre - point)
    return offsets

"""Loss landscapes: metrics over a plane in weight space, or along the line between two checkpoints."""

from thalweg._landscape import Marker, Position
from thalweg.plane._line import Line
from thalweg.plane._plane import Plane
from thalweg.plane._results import Profile, Surface

__all__ = ["Line", "Marker", "Plane", "Position", "Profile", "Surface"]

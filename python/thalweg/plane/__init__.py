"""Metrics over the plane through three sets of weights, or along the line through two."""

from thalweg._landscape import Marker, Position
from thalweg.plane._line import Line
from thalweg.plane._plane import Plane
from thalweg.plane._results import Profile, Surface

__all__ = ["Line", "Marker", "Plane", "Position", "Profile", "Surface"]

"""Stepping parameters during the backward pass, so that their gradients need not be kept."""

from thalweg.backward._handle import InBackward, step_in_backward

__all__ = ["InBackward", "step_in_backward"]

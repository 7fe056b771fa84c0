"""Averages and fused clipping inside trainers. Each module imports its own trainer, and this one none."""

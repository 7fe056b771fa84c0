"""Examples. Run one from the project's root, as in `python -m examples.rules_demo`."""

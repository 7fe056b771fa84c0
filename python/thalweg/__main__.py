"""`python -m thalweg`, which torchrun can start."""

from thalweg.cli import main

main()

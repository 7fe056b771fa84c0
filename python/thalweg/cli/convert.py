"""`thalweg convert`."""

import argparse
import pickle
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from thalweg._whole_file import check_target, whole_file
from thalweg.optim import for_stock

_PLAIN_DATA: list[Any] = [argparse.Namespace, np.float64(0).__reduce__()[0], np.dtype]
_PLAIN_DATA += [type(np.dtype(code)) for code in "?ilefd"]
"""What training scripts save beside their tensors: their arguments, and NumPy's scalars."""


def convert(
    file: Annotated[
        Path, typer.Argument(help="A torch.save file with a Thalweg optimizer's state dict in it.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The same file, for torch.optim.")],
    force: Annotated[bool, typer.Option("--force", help="Replace an existing output.")] = False,
) -> None:
    """Convert saved optimizer state for torch.optim: dequantize 8-bit state, and drop master weights."""
    if output.resolve() == file.resolve():
        raise ValueError(f"{output}: writing here would replace the input; choose another output")
    check_target(output, force=force, folder=False)
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{file}: torch.load cannot read it with weights_only=True. Load it in Python, and call "
            "stock_state_dict()"
        ) from error
    found = []

    def converted(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(converted, value))
        if not isinstance(value, dict):
            return value
        if "state" in value and any("thalweg_format" in group for group in value.get("param_groups", ())):
            found.append(value)
            return for_stock(value)
        value.update({key: converted(item) for key, item in value.items()})
        return value

    result = converted(saved)
    if not found:
        raise ValueError(f"{file}: holds no state dict of a Thalweg optimizer")
    with whole_file(output, force=force) as draft:
        torch.save(result, draft)
    print(f"Wrote {output}, for the original optimizer of the same name.")

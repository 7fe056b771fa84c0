"""The ways of storing weights and state that the precision experiments compare."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

import thalweg


@dataclasses.dataclass(frozen=True)
class Mode:
    name: str
    adamw: Any
    dtype: torch.dtype
    options: dict[str, int] = dataclasses.field(default_factory=dict)


MODES = (
    Mode("PyTorch, float32", torch.optim.AdamW, torch.float32),
    Mode("PyTorch, bf16", torch.optim.AdamW, torch.bfloat16),
    Mode("Thalweg, bf16", thalweg.optim.AdamW, torch.bfloat16),
    Mode("Thalweg, bf16 and 8-bit", thalweg.optim.AdamW, torch.bfloat16, {"state_bits": 8}),
)


class Stored(nn.Module):
    """A model whose weights and gradients are stored in `dtype`, and whose arithmetic is float32.

    The modes then differ in storage alone, and run at one speed on processors with no bf16 arithmetic.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        for param in model.parameters():
            param.data = param.data.to(dtype)

    def forward(self, inputs: Tensor, **more: Any) -> Any:
        wide = {name: param.float() for name, param in self.model.named_parameters()}
        return torch.func.functional_call(self.model, wide, (inputs,), more)


def bytes_per_parameter(optimizer: torch.optim.Optimizer) -> float:
    """Weights, gradients and state."""
    held = sum(2 * p.nbytes + sum(t.nbytes for t in entry.values()) for p, entry in optimizer.state.items())
    return float(held / sum(param.numel() for param in optimizer.state))

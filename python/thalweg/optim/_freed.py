"""What `.grad` holds between a parameter's step in backward and `opt.step()`."""

from typing import Any

import torch
from torch import Tensor

from thalweg import _compat
from thalweg._engine import shards
from thalweg._engine.tensors import local

_CAUSES = {
    "aten::add_": "A second backward() before opt.step(), as in gradient accumulation, cannot work. "
    "Nor can a weight that is shared with a reentrant checkpoint: pass use_reentrant=False. If its "
    "optimizer has been replaced, remove() the old handle",
    "aten::zero_": "Call zero_grad() on the optimizer, and not on the model",
    "aten::_amp": "A GradScaler must see every gradient before any step: use bfloat16",
}
_OTHERWISE = (
    "Gradients cannot be read or changed between backward() and opt.step(), as by clip_grad_norm_, a "
    "GradScaler, or an all-reduce under DDP (use FSDP2). Their norm is opt.grad_norm, which Hugging Face's "
    "Trainer logs once you call thalweg.integrations.transformers.attach(trainer)"
)


class FreedGradient(Tensor):
    """It has no memory, and any use of it raises."""

    label: str
    uses: list[str]
    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.label}, freed by step_in_backward>"

    @property
    def data(self) -> Tensor:
        """Setting this would not pass through `__torch_dispatch__`."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        freed = next(one for one in _compat.tree_leaves((args, kwargs)) if isinstance(one, cls))
        freed.uses.append(name := func.name())
        cause = next((text for start, text in _CAUSES.items() if name.startswith(start)), _OTHERWISE)
        raise RuntimeError(
            f"step_in_backward has already stepped {freed.label} and freed its gradient, which {name} "
            f"needs. {cause}"
        )


def freed_like(grad: Tensor, label: str, uses: list[str]) -> Tensor:
    """Each operation that it refuses is added to `uses`."""
    like = (
        local(grad)
        if grad.layout == torch.strided
        else torch.empty(grad.shape, dtype=grad.dtype, device="meta")
    )
    freed = _compat.without_memory(FreedGradient, like, grad.device)
    freed.label, freed.uses = label, uses
    return shards.with_shard(grad, freed)

"""One average as the engine sees it."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from thalweg._engine.pinned import pinned_zeros, wait_for_gpus
from thalweg._engine.tensors import is_capturing, local, working_dtype


@dataclasses.dataclass(slots=True)
class Accumulators:
    """Local shards, made when they are first needed, and the options of `Sampling` in sampling.hpp."""

    decay: float | None
    start: int
    every: int
    on_cpu: bool
    due: bool = True
    forced: bool = False
    warmup: bool = False
    power: float | None = None
    params: list[Tensor] = dataclasses.field(default_factory=list)
    accumulators: list[Tensor | None] = dataclasses.field(default_factory=list)
    counts: Tensor = dataclasses.field(
        default_factory=lambda: torch.zeros(2, dtype=torch.float64, device="cpu")
    )

    def fit(self, index: int) -> Tensor:
        """Return an accumulator, first making or converting it if its parameter has moved."""
        if (old := self.accumulators[index]) is not None and old.shape != local(self.params[index]).shape:
            if self.counts[1] > 0:
                raise RuntimeError(
                    f"a parameter's shape has changed from {tuple(old.shape)}, so the average has no "
                    "samples of it. Call reset() or detach() on the average before such a change"
                )
            self.accumulators[index] = None
        if not self._fits(index):
            if is_capturing(self.params[index]):
                raise RuntimeError("the average is new: call opt.step() once before capturing a CUDA graph")
            with torch.inference_mode(mode=False):
                for number, new in self._made_with(index).items():
                    if (old := self.accumulators[number]) is not None and not old.is_meta:
                        self.wait_for_gpus()
                        new.copy_(old)
                    self.accumulators[number] = new
        accumulator = self.accumulators[index]
        assert accumulator is not None
        return accumulator

    def _is_pinned(self, index: int) -> bool:
        return self.on_cpu and self.params[index].is_cuda

    def _fits(self, index: int) -> bool:
        param, old = self.params[index], self.accumulators[index]
        if old is None or old.dtype != working_dtype(param.dtype):
            return False
        return old.is_pinned() if self._is_pinned(index) else old.device == param.device

    def _made_with(self, index: int) -> dict[int, Tensor]:
        """New accumulators by index. All that must be pinned are made together, as one allocation."""

        def zeros(number: int, device: str | None = None) -> Tensor:
            weight = local(self.params[number]).detach()
            return torch.zeros_like(weight, dtype=working_dtype(weight.dtype), device=device)

        if not self._is_pinned(index):
            return {index: zeros(index)}
        wanted = [
            number
            for number, param in enumerate(self.params)
            if self._is_pinned(number) and not is_lazy(param) and not self._fits(number)
        ]
        made = pinned_zeros([zeros(number, "meta") for number in wanted], self.params[index].get_device())
        return dict(zip(wanted, made, strict=True))

    def wait_for_gpus(self) -> None:
        if self.on_cpu:
            wait_for_gpus()

    def __getstate__(self) -> object:
        self.wait_for_gpus()
        return object.__getstate__(self)

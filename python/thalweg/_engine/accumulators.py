"""One average as the engine sees it."""

import dataclasses
from collections.abc import Container

import torch
from torch import Tensor

from thalweg._engine.tensors import local, working_dtype

_dropped_in_a_capture: list[object] = []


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
        weight, old = local(self.params[index]).detach(), self.accumulators[index]
        dtype = working_dtype(weight.dtype)
        pinned = self.on_cpu and weight.is_cuda
        device = torch.device("cpu") if pinned else weight.device
        if old is not None and (old.dtype, old.device) == (dtype, device) and (not pinned or old.is_pinned()):
            return old
        if old is not None:
            self.wait_for_gpus()
        with torch.inference_mode(mode=False):
            new = torch.zeros_like(weight, dtype=dtype, device=device, pin_memory=pinned)
            self.accumulators[index] = new if old is None or old.is_meta else new.copy_(old)
        return new

    def part(self, indices: list[int], counts: Tensor) -> "Accumulators":
        """A view of some of the parameters, ready to be sampled."""
        params, accumulators = [self.params[i] for i in indices], [self.fit(i) for i in indices]
        # With `on_cpu` off, dropping the view does not wait for the GPU.
        return dataclasses.replace(
            self, on_cpu=False, params=params, accumulators=[*accumulators], counts=counts
        )

    def without(self, stepped: Container[int]) -> "Accumulators":
        """The last piece of a step: all but the parameters with these ids. It advances the real counts."""
        return self.part([i for i, param in enumerate(self.params) if id(param) not in stepped], self.counts)

    def wait_for_gpus(self) -> None:
        """Kernels write pinned accumulators with no word to the CPU, or to the allocator that reuses them."""
        if self.on_cpu:
            for device in {param.device for param in self.params if param.is_cuda}:
                torch.cuda.synchronize(device)

    def __del__(self) -> None:
        if not self.on_cpu or not torch.cuda.is_initialized():
            return
        if torch.cuda.is_current_stream_capturing():  # A wait would spoil the graph.
            _dropped_in_a_capture.append(self.accumulators)
        else:
            self.wait_for_gpus()

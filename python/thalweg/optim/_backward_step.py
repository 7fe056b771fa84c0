"""One step that is taken in buckets, as its gradients arrive."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from thalweg import _compat
from thalweg._engine.shards import shard_bytes
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_capturing, is_sharded, local, wait_for_gradient
from thalweg.optim._cut_short import abandon
from thalweg.optim._freed import freed_like

BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}
"""A bucket's step must outlast the host's work for it, which on the CPU took a tenth of the step at 4 MiB."""

_TOO_LATE = "between backward() and opt.step(), since backward() has already updated the weights"


def refuse(cause: str) -> NoReturn:
    raise RuntimeError(f"step_in_backward cannot be used {cause}")


class BackwardStep:
    """With `reads_weights`, it also finds a write to a stepped weight that leaves its version alone."""

    def __init__(
        self, step: Step, label: Callable[[Tensor], str], bucket_bytes: int | None, *, reads_weights: bool
    ) -> None:
        self.step, self._label, self._limit, self._reads_weights = step, label, bucket_bytes, reads_weights
        self._options = _options_of(step.groups, step.defaults)
        self._held: dict[int, tuple[Tensor, Tensor]] = {}
        """By id, each parameter that has arrived, and what its `.grad` should be."""
        self._stepped: dict[int, Tensor] = {}
        self._bucket: list[Tensor] = []
        self._bytes = 0
        self._incomplete: dict[int, tuple[list[Tensor], int]] = {}
        """By a batch's id, those of it that have arrived, and how many will."""
        self._streams: set[torch.cuda.Stream] = set()
        self._versions: dict[tuple[torch.device, int], tuple[Tensor, int]] = {}
        self._fingerprints: list[tuple[Tensor, Tensor]] = []
        self._errors: list[str] = []
        """What the user has already been told is wrong with this step."""
        self._backward_pass = -1
        self._has_ended = False

    def was_discarded(self, arriving: Tensor) -> bool:
        """Whether all gradients have been cleared since they arrived, as by `model.zero_grad()`."""
        probes = [next(iter(self._held.values()), None), self._held.get(id(arriving))]
        return any(one and one[0].grad is not one[1] for one in probes) and all(
            param.grad is not grad for param, grad in self._held.values()
        )

    def add(self, param: Tensor, grad: Tensor) -> None:
        if self._has_ended or id(param) in self._held:
            self._errors.append("second backward")
            refuse(
                "with a second backward() before opt.step(), as in gradient accumulation: it reached "
                f"{self._label(param)}. If that is shared with a reentrant checkpoint, pass "
                "use_reentrant=False"
            )
        self._held[id(param)] = param, grad
        if self._backward_pass != (now := _compat.current_backward_pass()):
            self._backward_pass = now
            _compat.after_backward(self._end_backward)
        shard = local(grad)
        if shard.is_cuda:
            self._streams.add(torch.cuda.current_stream(shard.device))
        wait_for_gradient(grad)
        self._bucket += self._ready_with(param)
        self._bytes += shard_bytes(param)  # Ranks must agree on the buckets, or their collectives differ.
        if self._bytes >= (
            BUCKET_BYTES["cuda" if shard.is_cuda else "cpu"] if self._limit is None else self._limit
        ):
            self._flush()

    def _ready_with(self, param: Tensor) -> list[Tensor]:
        """A batch of matrices is stepped whole, since its bits may depend on that."""
        number, batch = self.step.batches.get(id(param), (0, [param]))
        if len(batch) == 1 or not self.step.rules[number].needs_whole_batches:
            return [param]
        if id(batch) not in self._incomplete:
            self._incomplete[id(batch)] = [], sum(one.requires_grad for one in batch)
        arrived, count = self._incomplete[id(batch)]
        arrived.append(param)
        return self._incomplete.pop(id(batch))[0] if len(arrived) == count else []

    @_compat.not_compiled
    def _end_backward(self) -> None:
        with self.step.stepper.lock:
            if self.step.stepper.unfinished is self:
                self._flush()
                self._has_ended = True

    def _flush(self) -> None:
        params, self._bucket, self._bytes = self._bucket, [], 0
        try:
            self._apply(params)
        except BaseException:
            stepped = set(map(id, self.step.stepped()))
            params = [param for param in params if id(param) in stepped]
            raise
        finally:
            for param in (param for param in params if param.grad is not None):
                self._free(param)

    def _apply(self, params: list[Tensor]) -> None:
        """A bucket is stepped on the current stream, and its gradients may have been made on others."""
        for stream in self._streams:
            if stream != (current := torch.cuda.current_stream(stream.device)):
                current.wait_stream(stream)
                for grad in (local(param.grad) for param in params if param.grad is not None):
                    if grad.device == stream.device:
                        grad.record_stream(current)
        if params and not self.step.has_begun:
            self.step.begin()
        if params:
            self.step.apply(params)

    def _free(self, param: Any) -> None:
        param.grad = freed = freed_like(param.grad, self._label(param), self._errors)
        self._held[id(param)], self._stepped[id(param)] = (param, freed), param
        # Views of one buffer may share a version, so the last of them to be stepped stands for all.
        self._versions[param.device, self._memory_of(param)] = param, _version(param)
        if self._reads_weights and not (is_capturing(param) or id(param) in self.step.fallen_back):
            self._fingerprints.append((param, self.step.stepper.kernels.fingerprint(param)))

    def _memory_of(self, param: Tensor) -> int:
        return id(param) if id(param) in self.step.fallen_back else local(param).untyped_storage().data_ptr()

    def finish(self, groups: list[dict[str, Any]], zeroed: list[Tensor]) -> list[Tensor]:
        """Step the rest, and return all that had a gradient. Any of `zeroed` that has none gets zeros."""
        try:
            self._check_untouched(groups)
        except RuntimeError:
            self.abandon(quietly=True)
            raise
        for param in (param for param in zeroed if param.grad is None and param.requires_grad):
            param.grad = (
                torch.zeros_like(param) if is_sharded(param) else param.new_zeros(()).expand_as(param)
            )
        params = {id(param): param for group in groups for param in group["params"] if param.grad is not None}
        self._bucket, self._reads_weights = (
            [one for key, one in params.items() if key not in self._stepped],
            False,
        )
        self._flush()
        self._clear()
        if not self.step.has_begun:
            self.step.begin()
        self.step.end()
        if self.step.fallen_back:  # The engine has not seen those gradients.
            self.step.stepper.report[1:].fill_(math.nan)
        self.step.stepper.unfinished = None
        return list(params.values())

    def _check_untouched(self, groups: list[dict[str, Any]]) -> None:
        for param in (param for key, param in self._stepped.items() if param.grad is not self._held[key][1]):
            refuse(
                f"when the gradient of {self._label(param)} is replaced or cleared, as by zero_grad(), "
                f"{_TOO_LATE}"
            )
        fingerprint = self.step.stepper.kernels.fingerprint
        written = [
            param
            for (_, memory), (param, version) in self._versions.items()
            if _version(param) != version or self._memory_of(param) != memory
        ]
        for param in written or (
            param for param, before in self._fingerprints if fingerprint(param) != before
        ):
            refuse(f"when the weights of {self._label(param)} are changed {_TOO_LATE}")
        if list(map(id, groups)) != list(map(id, self.step.groups)):
            refuse(f"when the parameter groups are changed {_TOO_LATE}")
        for before, now in zip(self._options, _options_of(groups, self.step.defaults), strict=True):
            for key in (key for key in before if before[key] is not now[key] and before[key] != now[key]):
                refuse(f"when {key} is changed between backward() and opt.step(): set it before backward()")

    def _clear(self) -> None:
        for key, param in self._stepped.items():
            if param.grad is self._held[key][1]:
                param.grad = None
        self._stepped.clear()

    def abandon(self, *, quietly: bool = False) -> None:
        """A backward pass that has failed is given up with a warning. One that has ended cannot be undone."""
        is_discarded = self._has_ended and bool(self._stepped) and not (quietly or self._errors)
        self._clear()
        abandon(self.step, "backward()", quietly=quietly or self._has_ended)
        if is_discarded:
            refuse(f"when the gradients are discarded, as by zero_grad(), {_TOO_LATE}")


def _version(param: Tensor) -> int:
    return _compat.version_of(param) + (_compat.version_of(local(param)) if is_sharded(param) else 0)


def _options_of(groups: list[dict[str, Any]], keys: Any) -> list[dict[str, Any]]:
    def frozen(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [frozen(item) for item in value]
        if isinstance(value, Tensor):
            return id(value), _compat.version_of(value)
        return id(value) if getattr(value, "ndim", 0) else value  # Arrays do not compare as a whole.

    return [{key: frozen(group.get(key)) for key in keys if key != "thalweg_format"} for group in groups]

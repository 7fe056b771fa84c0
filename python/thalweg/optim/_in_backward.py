"""Hooks an optimizer's step into the backward pass, so that gradients need not be kept."""

import itertools
import operator
import warnings
import weakref
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from thalweg._compat import is_under_fsdp1, not_compiled
from thalweg._engine.tensors import local
from thalweg._model.wrappers import names_by_id, real_optimizer
from thalweg.optim._backward_step import BackwardStep, refuse
from thalweg.optim._base import Optimizer
from thalweg.optim._rule import describe

_KEEPS_GRADIENTS = (
    "step_in_backward saves no memory while the model is in evaluation mode, as from_pretrained leaves it. "
    "To train, call model.train(); or, to keep dropout off, set model.training = True"
)


def step_in_backward(
    model: nn.Module, optimizer: torch.optim.Optimizer, *, bucket_bytes: int | None = None
) -> "InBackward":
    """Save the gradients' memory by running the optimizer step during `backward()`.

    While the model is in training mode, parameters are updated as their gradients become ready, and those
    gradients are then freed. The training loop stays as it is: `optimizer.step()` finishes the step, and the
    result matches an ordinary one bit for bit. docs/memory.md has more.

    Args:
        model: The model to train.
        optimizer: An optimizer from `thalweg.optim`, other than Prodigy or look-ahead NAG.
        bucket_bytes: How many bytes of gradients to collect before each update. By default 16 MiB, or 32 MiB
            on a GPU.

    Returns:
        A handle, whose `remove()` goes back to ordinary steps. It is also a context manager.

    Raises:
        RuntimeError: Now or during training, for anything that would change the result, such as gradient
            clipping, gradient accumulation, a `GradScaler`, DDP or FSDP1.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.AdamW(model.parameters())
        >>> handle = thalweg.step_in_backward(model, opt)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
        >>> handle.remove()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    optimizer = real_optimizer(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; it must be one from thalweg.optim")
    if bucket_bytes is not None and operator.index(bucket_bytes) < 0:
        raise ValueError(f"bucket_bytes is {bucket_bytes}; it must be 0 or more")
    return InBackward(model, optimizer, bucket_bytes)


class InBackward:
    """The handle that `step_in_backward` returns. Call that function instead of this constructor.

    Call `remove()`, or leave a `with` block, to go back to ordinary steps. Dropping the handle does not do
    that, because the optimizer keeps it alive.

    Args:
        model, optimizer, bucket_bytes: As for `step_in_backward`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.AdamW(model.parameters())
        >>> with thalweg.step_in_backward(model, opt):
        ...     model(torch.randn(8, 4)).square().mean().backward()
        ...     opt.step()
        >>> model.weight.grad is None
        True
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, bucket_bytes: int | None) -> None:
        self._optimizer, self._stepper = optimizer, optimizer._stepper
        if (last := getattr(self._stepper.in_backward, "__self__", None)) and not last._is_replaced:
            refuse("twice on one optimizer: remove() the first handle")
        if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
            refuse("under DDP, which averages a gradient after it has arrived: use FSDP2")
        self._model = weakref.ref(model)
        self._bucket_bytes, self._is_checked = bucket_bytes, False
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._had_gradients: dict[int, Tensor] = {}
        self._has_kept_gradients = self._is_replaced = False
        self._check_options()
        self._check_params()
        self._hook_params()
        self._stepper.in_backward = self._finish

    def remove(self) -> None:
        """Go back to ordinary optimizer steps. A step that `backward()` has begun is finished first."""
        if self._stepper.in_backward != self._finish:
            return
        try:
            if isinstance(self._stepper.unfinished, BackwardStep):
                self._finish()
                self._stepper.is_ahead = True
        finally:
            self._unhook()
            self._stepper.in_backward = None

    def _unhook(self) -> None:
        self._abandon()
        for _, hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._abandon()
        self.remove()

    def _abandon(self) -> None:
        if isinstance(self._stepper.unfinished, BackwardStep):
            self._stepper.unfinished.abandon(quietly=True)

    def _params(self) -> list[Tensor]:
        return list(
            {id(param): param for group in self._optimizer.param_groups for param in group["params"]}.values()
        )

    def _label(self, param: Tensor) -> str:
        return repr(self._stepper.names[id(param)]) if id(param) in self._stepper.names else "a parameter"

    def _hook_params(self) -> None:
        """A parameter that is added, unfrozen or lazy takes one ordinary step, and gets its hook then."""
        wanted = {id(param): param for param in self._params() if param.requires_grad and not is_lazy(param)}
        if wanted.keys() == self._hooks.keys():
            return
        for key in self._hooks.keys() - wanted.keys():
            self._hooks.pop(key)[1].remove()
        arrive = weakref.WeakMethod(self._arrive)  # An optimizer that is dropped must stop stepping.

        def hook(param: Tensor) -> None:
            if (method := arrive()) is not None:
                method(param)

        for key in wanted.keys() - self._hooks.keys():
            if (other := _owners.get(key)) is not None and other is not self and key in other._hooks:
                other._unhook()  # Its optimizer may have been replaced, and linger until it is collected.
                other._is_replaced = True
            _owners[key] = self
            self._hooks[key] = wanted[key], wanted[key].register_post_accumulate_grad_hook(hook)
        if (model := self._model()) is not None:
            self._stepper.names = names_by_id(model)
        self._is_checked = False

    @not_compiled
    def _arrive(self, param: Tensor) -> None:
        if (grad := param.grad) is None:
            return
        if (model := self._model()) is not None and not model.training:
            # It may be for a saliency map, with no step to follow.
            if not (self._has_kept_gradients or self._stepper.steps_in_backward):
                warnings.warn(
                    _KEEPS_GRADIENTS, stacklevel=1
                )  # Now, since memory may run out before the step.
            self._has_kept_gradients = True
            return
        if torch.is_grad_enabled():
            refuse("with create_graph=True, whose graph needs the weights as they were")
        with self._stepper.lock:  # Autograd has a thread for each device.
            if isinstance(last := self._stepper.unfinished, BackwardStep) and last.was_discarded(param):
                last.abandon()
            self._current().add(param, grad)

    def _current(self) -> BackwardStep:
        if isinstance(current := self._stepper.unfinished, BackwardStep):
            return current
        if current is not None:
            current.abandon()
        self._check_options()
        if not self._is_checked:
            self._check_params()
            self._is_checked = True
        # Reading every weight twice more is dear, so it is done on steps 1, 2, 4, 8 and so on.
        reads_weights = (self._stepper.steps_in_backward + 1).bit_count() == 1
        current = self._stepper.unfinished = BackwardStep(
            self._optimizer._new_step(), self._label, self._bucket_bytes, reads_weights=reads_weights
        )
        return current

    def _finish(self) -> None:
        """The optimizer's `step` calls this in place of its pass."""
        optimizer = self._optimizer
        if self._is_replaced:
            refuse("on two optimizers that share a parameter: remove() one handle before you make the other")
        if getattr(optimizer, "found_inf", None) is not None:
            refuse("with a GradScaler, which must see every gradient before a step: use bfloat16")
        if self._has_kept_gradients and self._stepper.steps_in_backward and self._stepper.unfinished is None:
            warnings.warn(_KEEPS_GRADIENTS, stacklevel=1)
        self._has_kept_gradients = False
        # After `zero_grad(set_to_none=False)`, an ordinary step finds zeros where a gradient once was.
        zeroed = self._had_gradients if optimizer._keeps_zeros else {}
        stepped = self._current().finish(optimizer.param_groups, list(zeroed.values()))
        self._had_gradients = zeroed | {id(param): param for param in stepped}
        optimizer._keeps_zeros = False
        self._stepper.steps_in_backward += 1
        self._hook_params()

    def _check_options(self) -> None:
        if self._stepper.memory.stores_gradients:
            refuse("with grad_bits=8 or offload='all', which keep the gradients that it would free")
        for group in self._optimizer.param_groups:
            if (cause := self._optimizer._rule_of(group).needs_every_gradient(group)) is not None:
                refuse(f"with {cause}")
            if group["max_grad_norm"] is not None:
                refuse("with max_grad_norm, which needs every gradient before it can step any parameter")
            if group["differentiable"]:
                refuse("with differentiable=True")

    def _check_params(self) -> None:
        params, extents = self._params(), []
        if any(map(is_under_fsdp1, params)):
            refuse("under FSDP1, which reduces a gradient after it has arrived: use FSDP2")
        for param in itertools.filterfalse(is_lazy, params):
            shard = local(param)
            if shard.layout == torch.strided and shard.numel() and (start := shard.data_ptr()):
                last = sum(
                    (length - 1) * stride for length, stride in zip(shard.shape, shard.stride(), strict=True)
                )
                extents.append((str(shard.device), start, start + (last + 1) * shard.itemsize, param))
        extents.sort(key=lambda extent: extent[:3])
        for (device, _, end, one), (next_device, start, _, other) in itertools.pairwise(extents):
            if device == next_device and start < end:
                names = (describe(self._optimizer.param_groups, param) for param in (one, other))
                refuse(
                    f"with {' and '.join(names)}, which share memory but not a gradient: tie them as one "
                    "parameter"
                )


_owners: weakref.WeakValueDictionary[int, InBackward] = weakref.WeakValueDictionary()
"""By a parameter's id, the handle that has hooked it."""

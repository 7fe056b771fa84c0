"""Steps parameters in buckets as their gradients arrive."""

import dataclasses
import operator
import threading
import weakref
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from thalweg._engine.accumulators import Accumulators
from thalweg._engine.tensors import is_sharded, local, not_compiled
from thalweg.averaging._follow import real_optimizer
from thalweg.backward._refusals import check_options, check_params, check_surroundings, refuse
from thalweg.backward._witness import Witness
from thalweg.optim import _copies
from thalweg.optim._base import Optimizer

BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}
"""A bucket's step must outlast the host's work for it, which on the CPU took a tenth of the step at 4 MiB."""

_SECOND_BACKWARD = "with a second backward() before opt.step(), as in gradient accumulation"


def step_in_backward(
    model: nn.Module, optimizer: torch.optim.Optimizer, *, bucket_bytes: int | None = None
) -> "InBackward":
    """Save the gradients' memory by running the optimizer step during `backward()`.

    Parameters are updated as their gradients become ready, and those gradients are then freed. The training
    loop stays as it is: `optimizer.step()` finishes the step, and the result matches an ordinary one bit for
    bit. docs/memory.md has more.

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


@dataclasses.dataclass
class _Step:
    """A step whose backward pass has begun."""

    options: list[dict[str, Any]]
    averages: list[Accumulators]
    together: list[set[int]]
    """The ids of parameters that must be stepped in one bucket."""
    has_begun: bool = False
    arrived: set[int] = dataclasses.field(default_factory=set)
    stepped: set[int] = dataclasses.field(default_factory=set)
    bucket: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    bucket_bytes: int = 0
    streams: set[torch.cuda.Stream] = dataclasses.field(default_factory=set)
    """Those on which gradients have arrived."""
    witness: Witness | None = None
    """That of the smallest parameter so far."""
    backward_has_ended: bool = False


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
        if optimizer._finish is not None:
            refuse("twice on one optimizer: remove() the first handle")
        self._optimizer = optimizer
        self._model = weakref.ref(model)
        self._bucket_bytes = bucket_bytes
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._step: _Step | None = None
        self._is_checked = False
        self._had_gradients: dict[int, Tensor] = {}
        self._places: list[tuple[list[Tensor], dict[int, int]]] = []
        check_options(optimizer)
        check_params(optimizer, self._params())
        check_surroundings(self._params())
        self._hook_params()
        optimizer._finish = self._finish

    def remove(self) -> None:
        """Go back to ordinary optimizer steps. A step that `backward()` has begun is finished first."""
        if self._optimizer._finish != self._finish:
            return
        try:
            if self._step is not None:
                self._finish()
        finally:
            self._optimizer._finish = None
            for _, hook in self._hooks.values():
                hook.remove()
            self._hooks.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._step = None
        self.remove()

    def _params(self) -> list[Tensor]:
        return list(
            {id(param): param for group in self._optimizer.param_groups for param in group["params"]}.values()
        )

    def _hook_params(self) -> None:
        """A parameter that is added or unfrozen takes one ordinary step, and gets its hook then."""
        wanted = {id(param): param for param in self._params() if param.requires_grad}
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
                other._step = None
                other.remove()  # Its optimizer has been replaced, and may linger until it is collected.
            _owners[key] = self
            self._hooks[key] = wanted[key], wanted[key].register_post_accumulate_grad_hook(hook)
        self._is_checked = False

    @not_compiled
    def _arrive(self, param: Tensor) -> None:
        with self._lock:
            if (grad := param.grad) is None:
                return
            step = self._step or self._begin()
            if step.backward_has_ended or id(param) in step.arrived:
                self._refuse_again(step, param)
            step.arrived.add(id(param))
            shard = local(grad)
            if shard.is_cuda:
                step.streams.add(torch.cuda.current_stream(shard.device))
            elif is_sharded(grad) and grad.device_mesh.device_type == "cuda":  # type: ignore[attr-defined]
                # FSDP2 has offloaded it, and in PyTorch 2.10 and 2.11 has not waited for the copy.
                torch.cuda.current_stream().synchronize()
            if step.witness is None or param.numel() < step.witness.param.numel():
                witness, step.witness = step.witness, Witness(param, grad)
                if witness is None:
                    return
                witness.dismiss()
                param = witness.param
                del witness
            step.bucket[id(param)] = param
            step.bucket_bytes += local(param).nbytes
            limit = self._bucket_bytes
            if step.bucket_bytes >= (
                BUCKET_BYTES["cuda" if shard.is_cuda else "cpu"] if limit is None else limit
            ):
                with torch.no_grad():
                    self._flush(step)

    def _begin(self) -> _Step:
        if torch.is_grad_enabled():
            refuse("with create_graph=True, whose graph needs the weights as they were")
        check_options(self._optimizer)
        if not self._is_checked:
            check_params(self._optimizer, self._params())
            check_surroundings(self._params())
            self._is_checked = True
        _copies.settle()
        step = self._step = self._new_step()

        def note_the_end() -> None:
            # Inside a node, it is only a reentrant checkpoint's pass that has ended.
            step.backward_has_ended = torch._C._current_autograd_node() is None

        torch.autograd.Variable._execution_engine.queue_callback(note_the_end)
        return step

    def _new_step(self) -> _Step:
        batches = self._optimizer._batched_together()
        together = [{id(param) for param in batch if param.requires_grad} for batch in batches]
        return _Step(self._options(), self._optimizer._sampling(), together)

    def _refuse_again(self, step: _Step, param: Tensor) -> None:
        if step.backward_has_ended:
            if id(param) in step.stepped:
                param.grad = None
            refuse(_SECOND_BACKWARD)
        refuse(
            f"here: the gradient of {self._name(param)} has arrived twice. Either it is shared with a "
            f"reentrant checkpoint, and needs use_reentrant=False; or it was used {_SECOND_BACKWARD}"
        )

    def _name(self, param: Tensor) -> str:
        named = model.named_parameters() if (model := self._model()) is not None else ()
        return next(
            (f"'{name}'" for name, other in named if other is param), self._optimizer._describe(param)
        )

    def _options(self) -> list[dict[str, Any]]:
        def frozen(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [frozen(item) for item in value]
            return (id(value), value._version) if isinstance(value, Tensor) else value

        keys = self._optimizer.defaults
        return [{key: frozen(group.get(key)) for key in keys} for group in self._optimizer.param_groups]

    def _flush(self, step: _Step) -> None:
        """Each bucket starts from the averages' counts as they were, so that all take the same sample."""
        bucket, step.bucket_bytes = step.bucket, 0
        waiting = {
            key for batch in step.together if not batch <= bucket.keys() for key in batch & bucket.keys()
        }
        step.bucket = {key: bucket.pop(key) for key in waiting}
        if not bucket:
            return
        parts = []
        for average, places in zip(step.averages, self._places_in(step.averages), strict=True):
            parts.append(
                average.part([places[key] for key in bucket if key in places], average.counts.clone())
            )
        self._run(step, bucket, parts)

    def _places_in(self, averages: list[Accumulators]) -> list[dict[int, int]]:
        """Each parameter's index in each average, whose list of parameters is replaced and never edited."""
        known = {id(params): places for params, places in self._places}
        self._places = [
            (one.params, known.get(id(one.params)) or {id(param): i for i, param in enumerate(one.params)})
            for one in averages
        ]
        return [places for _, places in self._places]

    def _run(self, step: _Step, params: dict[int, Tensor], averages: list[Accumulators]) -> None:
        _follow_streams(step.streams, params)
        work = self._optimizer._work(averages)
        work.chosen, work.measures_norm, work.is_first_piece = params, True, not step.has_begun
        self._optimizer._run(work)
        step.has_begun = True
        step.stepped.update(params)
        self._had_gradients |= params
        for param in params.values():
            param.grad = None

    def _finish(self) -> None:
        """The optimizer's `step` calls this in place of its pass."""
        optimizer = self._optimizer
        step, self._step = self._step, None
        try:
            check_options(optimizer)
            if getattr(optimizer, "found_inf", None) is not None:
                refuse("with a GradScaler, which must see every gradient before a step: use bfloat16")
            step = step or self._new_step()
            self._check_untouched(step)
            self._zero_the_absent(step)
            rest = {
                id(param): param
                for param in self._params()
                if id(param) not in step.stepped and param.grad is not None
            }
            parts = [average.without(step.stepped) for average in step.averages]
            self._run(step, rest, parts)
        except BaseException:
            optimizer._norm.forget_pieces()
            raise
        for average, part in zip(step.averages, parts, strict=True):
            average.counts = part.counts
        report = optimizer._driver.report
        report[1] = optimizer._norm.total(report.device)
        self._hook_params()

    def _check_untouched(self, step: _Step) -> None:
        if step.witness is not None and not step.witness.dismiss():
            refuse(
                "when gradients are changed between backward() and opt.step(), as by clip_grad_norm_, a "
                "GradScaler or zero_grad(): most parameters have been stepped by then"
            )
        for before, now in zip(step.options, self._options(), strict=False):
            for key in (key for key in before if before[key] != now[key]):
                refuse(f"when {key} is changed between backward() and opt.step(): set it before backward()")

    def _zero_the_absent(self, step: _Step) -> None:
        """After `zero_grad(set_to_none=False)`, an ordinary step finds zeros where a gradient once was."""
        for key, param in self._had_gradients.items() if self._optimizer._keeps_zeros else ():
            if key not in step.stepped and param.grad is None:
                param.grad = (
                    torch.zeros_like(param) if is_sharded(param) else param.new_zeros(()).expand_as(param)
                )
        if not self._optimizer._keeps_zeros:
            self._had_gradients.clear()


_owners: weakref.WeakValueDictionary[int, InBackward] = weakref.WeakValueDictionary()
"""By a parameter's id, the handle that has hooked it."""


def _follow_streams(streams: set[torch.cuda.Stream], params: dict[int, Tensor]) -> None:
    """Gradients may arrive on other streams than the current one, as under FSDP2."""
    for stream in streams:
        if stream != (current := torch.cuda.current_stream(stream.device)):
            current.wait_stream(stream)
            for grad in (local(param.grad) for param in params.values() if param.grad is not None):
                if grad.device == stream.device:
                    grad.record_stream(current)

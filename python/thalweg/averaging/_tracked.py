"""Keeps an average's accumulators matched to a model's tensors, which may be replaced at any time."""

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from thalweg import _compat, _core
from thalweg._engine.accumulators import Accumulators
from thalweg._engine.tensors import local
from thalweg._model import modules
from thalweg._model.modules import saved_buffers
from thalweg._model.roles import Role, roles_of
from thalweg._model.swap import folded_into
from thalweg._model.watch import Watch
from thalweg._model.wrappers import without_wrappers


def _is_opaque(tensor: Tensor) -> bool:
    """A frozen tensor subclass, such as torchao's quantised weights."""
    return not tensor.requires_grad and _core.kind_of(type(tensor)) is _core.Kind.foreign


class Tracked:
    """Fills in an `Accumulators`'s tensors and accumulators, and holds their `names`.

    A parameter has no accumulator until it is woken, which it is once it may be trained.
    """

    def __init__(
        self,
        model: nn.Module,
        chosen: Iterable[Tensor] | None,
        sampling: Accumulators,
        *,
        buffers: bool | None,
    ) -> None:
        self._model = model
        self._sampling = sampling
        self.buffers = self._buffers_given = buffers
        """None takes only the running statistics of normalization layers."""
        self.takes_all = chosen is None
        self._holders: list[dict[str, Any]] = []
        self._held: list[object] = []
        self._steps = 0
        self.names: list[str] = []
        self.frozen: dict[str, Tensor] = {}
        self._watch = Watch()
        self.tensors: dict[str, Tensor] = {}
        """Both those in `names` and the `frozen`, in the model's order."""
        self.left_alone: set[str] = set()
        """The names of the parameters that are not weights."""
        found = self._find()
        if chosen is not None:
            skipped = {id(param) for param in model.parameters()} - set(map(id, found.values()))
            wanted = {id(param) for param in chosen if id(param) not in skipped}
            if not wanted <= set(map(id, found.values())):
                raise ValueError("params holds a tensor that is not a floating-point parameter of the model")
            found = {name: one for name, one in found.items() if id(one) in wanted or not _is_param(one)}
        if not any(map(_is_param, found.values())):
            raise ValueError("there is no floating-point parameter to average")
        self.tensors = found
        self.frozen = {name: one for name, one in found.items() if self._may_sleep(one)}
        self._arrange({})
        self._note_structure()
        self._watch.changed({name: one for name, one in self.frozen.items() if not one.requires_grad})

    def refresh(self) -> dict[str, Tensor]:
        """Return the tensors as they are now. Comparing the modules' dicts is cheaper than naming them."""
        held = self._contents()
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            self._match(self._find())
            self._note_structure()
        return self.tensors

    def averaged(self) -> dict[str, Tensor]:
        """Those that have accumulators, in the order of those."""
        self.refresh()
        self.wake(closely=True)
        self._wake_if_all_are_frozen()
        return dict(zip(self.names, self._sampling.params, strict=True))

    def for_step(self) -> None:
        self.refresh()
        # A write through `.data` before the first sample does no harm, and one just after it is found early.
        self.wake(
            closely=self._steps == 0 or self._steps - self._sampling.start - self._sampling.every in (-1, 0)
        )
        if self._steps == 0:
            self._wake_if_all_are_frozen()
        self._steps += 1

    def wake(self, *, closely: bool = False) -> None:
        """Give an accumulator to each parameter that is no longer frozen. Call it before that is stepped."""
        if trained := [name for name, one in self.frozen.items() if not self._is_still_frozen(one)]:
            self._wake(trained)
        watched = {name: one for name, one in self.frozen.items() if id(one) not in self._foldable}
        if self.takes_all and (moved := self._watch.changed(watched, closely=closely)):
            self._wake(moved)
            if self._has_samples():
                raise RuntimeError(
                    f"the frozen parameter '{moved[0]}' has changed, and the average did not keep its "
                    "earlier values. If you go on, its average starts now. To average it from the start, "
                    "pass params=model.parameters(); to leave it out, pass only the trained parameters"
                )

    def keep_only(self, names: Collection[str]) -> None:
        """For loading. The model's own weights may be loaded later, so that does not count as a change."""
        kept = self._accumulators()
        self.frozen = {name: one for name, one in self.tensors.items() if name not in names}
        self._arrange(kept)
        self.restart()

    def choose_buffers(self, names: Collection[str]) -> None:
        """A saved average goes on with the buffers that it had, unless `buffers=` has said otherwise."""
        if self._buffers_given is None:
            self.set_buffers(False if not names else None if all(map(is_running_statistic, names)) else True)

    def set_buffers(self, option: bool | None) -> None:
        if option is not self.buffers:
            self.buffers = option
            self._match(self._find(), may_add=True)
            self._note_structure()

    def restart(self) -> None:
        """What has changed so far does not count."""
        self._watch.keep_only(())
        self._steps = 0

    def _is_still_frozen(self, param: Tensor) -> bool:
        return self.takes_all and not param.requires_grad and param.grad is None

    def _may_sleep(self, tensor: Tensor) -> bool:
        return self.takes_all and _is_param(tensor) and not is_lazy(tensor)

    def _has_samples(self) -> bool:
        return bool(self._sampling.counts[1] > 0)

    def _wake_if_all_are_frozen(self) -> None:
        """Then it is not autograd that moves this model."""
        if self.frozen and not any(map(_is_param, self._sampling.params)):
            self._wake(list(self.frozen))

    def _wake(self, names: Collection[str]) -> None:
        kept, woken = self._accumulators(), set(names)
        self.frozen = {name: one for name, one in self.frozen.items() if name not in woken}
        self._arrange(kept)
        for index, name in enumerate(self.names) if self._has_samples() else ():
            if name in woken:
                modules.assign(self._sampling.fit(index), local(self.tensors[name]).detach())

    def _accumulators(self) -> dict[str, Tensor | None]:
        return dict(zip(self.names, self._sampling.accumulators, strict=True))

    def _arrange(self, accumulators: Mapping[str, Tensor | None]) -> None:
        sampling = self._sampling
        self.names = [name for name in self.tensors if name not in self.frozen]
        params, own = [self.tensors[name] for name in self.names], list(map(accumulators.get, self.names))
        if not set(map(id, sampling.accumulators)) <= {id(None), *map(id, own)}:
            sampling.wait_for_gpus()
        sampling.params, sampling.accumulators = params, own

    def _contents(self) -> list[object]:
        return [item for holder in self._holders for item in holder.values()]

    def _note_structure(self) -> None:
        kinds = (
            _compat.own_parameters,
            _compat.own_children,
            *([_compat.own_buffers] if self.buffers is not False else []),
        )
        self._holders = [kind(module) for module in self._model.modules() for kind in kinds]
        self._held = self._contents()
        # A layer that folds an adapter into its base while it evaluates has not changed that base.
        self._foldable = set(map(id, folded_into(self._model.modules(), list(self._model.parameters()))))

    def _find(self) -> dict[str, Tensor]:
        modules.reshard(self._model)
        named = {without_wrappers(name): param for name, param in self._model.named_parameters()}
        buffers = saved_buffers(self._model) if self.buffers is not False else {}
        buffers = {name: one for name, one in buffers.items() if self.buffers or is_running_statistic(name)}
        roles = roles_of(named | buffers, named)
        self.left_alone = {
            name for name, param in named.items() if roles[name] is not Role.weight or _is_opaque(param)
        }
        return {name: param for name, param in named.items() if name not in self.left_alone} | {
            name: buffer
            for name, buffer in buffers.items()
            if roles[name] is Role.statistic and (name in self.tensors or _can_be_averaged(buffer))
        }

    def _match(self, found: dict[str, Tensor], *, may_add: bool = False) -> None:
        """A tensor is the same one if it is the same object, as after pruning, or has the same name."""
        by_object = {id(tensor): name for name, tensor in self.tensors.items()}
        kept = self._accumulators()
        tensors, frozen, accumulators = {}, {}, {}
        for name, tensor in found.items():
            old = by_object.get(id(tensor), name)
            if old not in self.tensors and _is_param(tensor) and not self.takes_all:
                continue
            tensors[name] = tensor
            is_known = old in self.tensors and tensor.shape == self.tensors[old].shape
            if is_known and old in kept:
                accumulators[name] = kept[old]
            elif is_known or (self._may_sleep(tensor) and not tensor.requires_grad):
                frozen[name] = tensor
            elif self._has_samples() and not may_add:
                raise RuntimeError(
                    f"the model's {'parameter' if _is_param(tensor) else 'buffer'} '{name}' is new or has a "
                    "new shape, so the average has no samples of it. Call detach() on the average before "
                    "such a change, and make a new one"
                )
        self._watch.keep_only({name for name, one in frozen.items() if self.frozen.get(name) is one})
        self.tensors, self.frozen = tensors, frozen
        self._arrange(accumulators)


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in ("running_mean", "running_var")


def has_stood_still(param: Tensor, average: Tensor) -> bool:
    """If so it is left alone. Its bits may be packed codes, and a NaN among those would not survive."""
    if param.requires_grad:
        return False
    weight = local(param).detach()
    return not weight.is_meta and bool(
        ((local(average).to(weight.device, weight.dtype) == weight) | weight.isnan()).all()
    )


def _is_param(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _can_be_averaged(buffer: Tensor) -> bool:
    """A mask of infinities would average to NaN."""
    if _is_opaque(buffer) or buffer.is_sparse:
        return False
    return buffer.is_meta or bool(local(buffer).isfinite().all())

"""A rule: how the parameters of one group are stepped, and what state they keep."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

from thalweg import _core
from thalweg._engine import state
from thalweg._engine.offload import offloaded, on_host
from thalweg._engine.pinned import wait_for_gpus
from thalweg._engine.seed import SEEDED, seed_of
from thalweg._engine.state import Group, ParamState
from thalweg._engine.step import Memory, Step
from thalweg._engine.tensors import is_capturing
from thalweg.optim._fall_back import stock_step


@dataclasses.dataclass(eq=False)
class Rule:
    """One that the engine has. A subclass overrides the methods where the original has a quirk."""

    name: str | None
    """That of the C++ rule. A rule in tensor code has none."""
    stock: type[torch.optim.Optimizer] | None = None
    """PyTorch's class, which steps what the engine cannot address."""
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Options that the original lacks, with the values that give its formula. A group need not have them."""
    needs_whole_batches: ClassVar[bool] = False
    """Whether a parameter's bits may depend on the others in its batch."""

    def check(self, group: Group) -> None:
        """This reads options that are tensors on a GPU, so a step leaves it to the engine."""
        _core.check_group(self, group)

    def check_before_step(self, group: Group) -> None:
        """What the engine cannot check, and must be known before anything is written."""

    def needs_every_gradient(self, group: Group) -> str | None:
        """Why it cannot step in backward, if it cannot."""
        return None

    def refuses_8_bit_gradients(self) -> str | None:
        """Why they would spoil it, if they would."""
        return None

    def converted(self, group: Group, param: Tensor, old: ParamState) -> ParamState:
        """Return the state in the form that is stepped, or new state if there is none. It may edit `old`."""
        return state.converted(self, group, param, old, fresh=all(value is None for value in old.values()))

    def held(self, group: Group, param: Tensor, old: ParamState, memory: Memory) -> ParamState:
        """Likewise, and in its place. State that is to be offloaded does not pass through the GPU."""
        if not memory.offloads(param):
            return self.converted(group, param, old)
        wait_for_gpus()
        reads_weights = self.name is None and not old
        return offloaded(param, self.converted(group, param if reads_weights else on_host(param), old), old)

    def initialize(
        self, group: Group, param: Tensor, states: dict[Tensor, ParamState], memory: Memory
    ) -> None:
        """Make or convert a parameter's live state."""
        current_format(group)
        old, captures = states.get(param, {}), is_capturing(param)
        seed = old.pop("noise_seed", None)  # ZeRO gives each rank its own state, but the groups of rank 0.
        is_late = captures and (not old or memory.offloads(param))
        new = None if is_late else self.held(group, param, state.as_edited(param, old), memory)
        if new is None or new.keys() != old.keys() or any(new[key] is not old[key] for key in new):
            if new is None or captures:
                raise ValueError("it has no state yet: call opt.step() once before capturing a CUDA graph")
            states[param] = new
        group["thalweg_format"] = current_format(group) if seed is None else (SEEDED, seed)

    def is_saved(self, group: Group, live: ParamState) -> bool:
        """Whether a parameter's state belongs in a state dict."""
        return True

    def differences(self, group: Group) -> list[str]:
        """Name what makes this group's formula differ from the original's."""
        if self.stock is None:
            return [str(self.name)]
        return [
            f"{key}={group[key]!r}" for key, stock in self.defaults.items() if group.get(key, stock) != stock
        ]

    def as_stock(self, param: Tensor, live: ParamState, dtype: torch.dtype | None = None) -> ParamState:
        """Return the state as the original holds it: decoded, and in the parameter's dtype or this one."""
        result = state.decoded(param, state.as_edited(param, live))
        result.pop("noise_seed", None)
        for key, value in result.items():
            inexact = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
            if inexact and key not in ("step", "mu_product"):
                result[key] = value.to(param.dtype if dtype is None or param.is_complex() else dtype)
        return result

    def fall_back(self, step: Step, group: Group, params: list[Tensor]) -> Callable[[], None]:
        """Return the call with which PyTorch steps these, or raise if it cannot."""
        lacking = self.differences(group) if self.stock is not None else [self.name or "a Custom rule"]
        return stock_step(step, self.stock, self.defaults | group, params, lacking, self.as_stock)

    def batches(self, group: Group) -> Iterable[list[Tensor]]:
        """For tensor code: the group's parameters, in the lists that `apply` is to get."""
        return ()

    def apply(self, step: Step, group: Group, params: list[Tensor]) -> None:
        """For tensor code: work out the updates of those of a batch that have gradients, and apply them."""
        raise NotImplementedError


def current_format(group: Group) -> object:
    """A group's `thalweg_format` once its state has been migrated. Raises for that of a later release."""
    found = group.get("thalweg_format", _core.FORMAT)
    if seed_of(group) is None and found not in range(1, _core.FORMAT + 1):
        raise ValueError(f"the state has format {found!r}, and this release reads up to format {SEEDED}")
    return _core.FORMAT if seed_of(group) is None else found


def describe(groups: list[Group], param: Tensor, names: Mapping[int, str] = MappingProxyType({})) -> str:
    for number, group in enumerate(groups):
        for index, other in enumerate(group["params"]):
            if other is param:
                name = group["param_names"][index] if "param_names" in group else names.get(id(param))
                return f"parameter {index}{'' if name is None else f' ({name!r})'} of group {number}"
    return f"an averaged parameter of shape {tuple(param.shape)}"


@contextlib.contextmanager
def blaming(groups: list[Group], param: Tensor) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{describe(groups, param)}: {error}") from None

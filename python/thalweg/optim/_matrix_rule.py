"""The base of rules that treat each weight as matrices. It batches them, and brings shards together."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from thalweg._engine import shards
from thalweg._engine.state import Group
from thalweg._engine.step import Step
from thalweg._engine.tensors import is_sharded, local
from thalweg.optim._base import Optimizer
from thalweg.optim._fall_back import stock_step
from thalweg.optim._rule import Rule, blaming
from thalweg.optim._tensor_rule import TensorRule, cut, gradients_of

_BATCH = {"cpu": 1 << 20, "cuda": 1 << 24}
"""Elements. On the CPU a batch should stay in the cache, and on a GPU fill it."""
_ADAMW = {
    "betas": (0.9, 0.95),
    "decoupled_weight_decay": True,
    "amsgrad": False,
    "bias_correction": True,
    "eps_inside_root": False,
}


@dataclasses.dataclass(eq=False)
class MatrixRule(TensorRule):
    """A subclass declares its state, and defines the next four methods. None of them writes to its state."""

    decays: ClassVar[bool] = True
    needs_whole_batches: ClassVar[bool] = True

    def dtype(self, group: Group, param: Tensor) -> torch.dtype:
        """That of the matrices that `transform` gets."""
        raise NotImplementedError

    def accumulate(self, group: Group, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Element by element, on local shards: assign the new state, and return what is to be transformed."""
        raise NotImplementedError

    def transform(self, group: Group, matrices: Tensor) -> Tensor:
        """Turn a stack of whole matrices, which may be overwritten, into their updates."""
        raise NotImplementedError

    def scale(self, group: Group, outputs: int, inputs: int) -> float:
        """A factor on those updates."""
        raise NotImplementedError

    def rescale(self, group: Group, updates: Tensor, states: list[dict[str, Tensor]]) -> None:
        """Optional: change the stack of updates, which may be a DTensor, in place, and assign more state."""

    def refuses_8_bit_gradients(self) -> str:
        return "orthogonalizing amplifies their rounding noise. Use offload='all' or step_in_backward"

    def batches(self, group: Group) -> Iterator[list[Tensor]]:
        alike: dict[Any, list[Tensor]] = {}
        for param in group["params"]:
            place = (param.device_mesh, param.placements) if is_sharded(param) else None
            alike.setdefault((param.shape, param.dtype, param.device, place), []).append(param)
        for (shape, _, device, place), params in alike.items():
            on_each_rank = max(_BATCH["cuda" if device.type == "cuda" else "cpu"], shape.numel())
            yield from cut(params, on_each_rank * (1 if place is None else place[0].size()))

    def apply(self, step: Step, group: Group, params: list[Tensor]) -> None:
        """State is stored last, so that a step that runs out of memory here can be finished later."""
        first = params[0]
        rows, columns = matrix_shape(group, first.shape)
        stack = torch.empty(
            (len(params), *local(first).shape), dtype=self.dtype(group, first), device=first.device
        )
        states = []
        for param, grad, out in zip(
            params, gradients_of(step, group, params, copy=False), stack, strict=True
        ):
            states.append(
                {name: local(one) for name, one in self.dequantized(step, param, step.state[param]).items()}
            )
            out.copy_(self.accumulate(group, grad, states[-1]))

        scales = [
            self.scale(group, outputs, rows if group["transposed"] else columns) if first.numel() else 1
            for outputs in part_sizes(group, first.shape)
        ]

        def whole(tensors: Tensor) -> Tensor:
            matrices = tensors.reshape(-1, rows, columns)
            if len(scales) == 1:
                return self.transform(group, matrices).view(tensors.shape)
            parts = matrices.split(part_sizes(group, first.shape), 2 if group["transposed"] else 1)
            for part, scale in zip(parts, scales, strict=True):
                torch.mul(self.transform(group, part.contiguous()), scale / scales[0], out=part)
            return matrices.view(tensors.shape)

        if first.numel():
            stack = _on_one_rank_each(stack, first, whole) if _cuts_matrices(group, first) else whole(stack)
            self.rescale(group, _placed(stack, first), states)
        step.is_torn = True
        for param, state in zip(params, states, strict=True):
            for name, value in state.items():
                self.store(step, group, param, value, name)
        step.apply(params, list(stack), scales[0])
        step.is_torn = False


class _AdamWGroup(Rule):
    def differences(self, group: Group) -> list[str]:
        return ["use_muon=False"]

    def fall_back(self, step: Step, group: Group, params: list[Tensor]) -> Callable[[], None]:
        return stock_step(step, self.stock, self.defaults | group, params, [], self.as_stock)


class MatrixOptimizer(Optimizer):
    """Its `_rule` is a `MatrixRule`, and groups with `use_muon=False` have AdamW."""

    _fixed_options: ClassVar[dict[str, Any]] = {"differentiable": False}
    _omitted: ClassVar[dict[str, Any]] = Optimizer._omitted | {"split": None}
    _adamw = _AdamWGroup("Adam", torch.optim.AdamW, _ADAMW)

    def _rule_of(self, group: Group) -> Rule:
        return self._rule if group["use_muon"] else self._adamw

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            for param in group["params"] if group["use_muon"] else ():
                with blaming(self.param_groups, param):
                    part_sizes(group, param.shape)
        except ValueError:
            self.param_groups.pop()
            raise
        if not group["use_muon"]:  # As a default, it would make schedulers cycle the wrong option.
            group.setdefault("betas", self._adamw.defaults["betas"])


def matrix_shape(group: Group, shape: torch.Size) -> tuple[int, int]:
    """That of each matrix in a tensor."""
    if len(shape) < 2:
        raise ValueError(
            f"Muon is for matrices, and its shape is {tuple(shape)}: put it in a group with "
            "use_muon=False, as thalweg.optim.muon_groups(model) does"
        )
    if len(shape) == 3 and group["stacked"] is None:
        raise ValueError(
            f"its shape, {tuple(shape)}, could be a 1-D filter or a stack of matrices: give its group "
            "stacked=False or stacked=True, as thalweg.optim.muon_groups(model) does"
        )
    return (shape[-2], shape[-1]) if group["stacked"] else (shape[0], shape[1:].numel())


def part_sizes(group: Group, shape: torch.Size) -> list[int]:
    """How many outputs each part of a matrix has."""
    outputs, split = matrix_shape(group, shape)[bool(group["transposed"])], group.get("split")
    if split is None:
        return [outputs]
    shares = [1] * min(split, outputs + 1) if isinstance(split, int) else split
    if not (
        isinstance(shares, list | tuple) and shares and all(isinstance(n, int) and n > 0 for n in shares)
    ):
        raise ValueError(f"split is {split!r}; it must be a number of parts, or their sizes, as Python ints")
    if outputs % sum(shares):
        raise ValueError(f"a matrix's {outputs} outputs cannot be cut as split={split!r} asks")
    return [outputs // sum(shares) * share for share in shares]


def _cuts_matrices(group: Group, param: Tensor) -> bool:
    dims = shards.sharded_dims(param) if is_sharded(param) else ()
    return any(not group["stacked"] or dim >= param.ndim - 2 for dim in dims)


def _placed(stack: Tensor, param: Any) -> Any:
    """A stack of shards that are cut as `param` is, as a DTensor if that is one."""

    def moved_up(placement: Any) -> Any:
        if not hasattr(placement, "dim"):
            return placement
        more = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
        return type(placement)(placement.dim % param.ndim + 1, **more)

    if not is_sharded(param):
        return stack
    placements = list(map(moved_up, param.placements))
    return shards.from_local(stack, param.device_mesh, placements, (len(stack), *param.shape))


def _on_one_rank_each(stack: Tensor, param: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to a stack of whole tensors, given such a stack of shards."""
    from torch.distributed.tensor import Shard

    placed, mesh = _placed(stack, param), param.device_mesh
    by_tensor = placed.redistribute(mesh, [Shard(0)] * mesh.ndim)
    own = shards.shard_of(by_tensor, by_tensor)
    result = shards.from_local(function(own) if len(own) else own, mesh, by_tensor.placements, placed.shape)
    return shards.shard_of(result, placed)

"""Makes the gradient norm, and a rule's own sums, cover all processes that hold a part of the model."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg._engine.collectives import all_reduce, groups_of, is_distributed
from thalweg._engine.ranks import meeting

NormGroup = dist.ProcessGroup | Literal["local"] | None

_PATIENCE_SECONDS = 30.0


class GlobalNorm:
    """One optimizer's norm, in parts: part 0 is what each rank holds whole, and each mesh has one more."""

    def __init__(self, group: NormGroup) -> None:
        if not (group is None or group == "local" or isinstance(group, dist.ProcessGroup)):
            raise ValueError(
                f"grad_norm_group is {group!r}; it must be None, 'local' or a group that has this rank"
            )
        self.group = group
        self._meshes: list[Any] = []
        self._mesh_groups: list[list[dist.ProcessGroup]] = []
        self._parts = torch.empty(0, dtype=torch.float64, device="cpu")
        self._agreed = group is not None

    def part_of(self, param: Any) -> int:
        """The part that a DTensor adds to on this rank, or -1 for none."""
        mesh = param.device_mesh
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(
                f"a parameter placed as {param.placements} cannot be stepped: it is a pending sum"
            )
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            return -1
        if all(placement.is_replicate() for placement in param.placements):
            return 0
        if mesh not in self._meshes:
            self._meshes.append(mesh)
        # One collective serves the whole mesh, so of several replicas only the first is counted.
        counted = all(
            at == 0 or not p.is_replicate() for at, p in zip(coordinate, param.placements, strict=True)
        )
        return 1 + self._meshes.index(mesh) if counted else -1

    def mesh_of(self, param: Any) -> int | None:
        """The number of a DTensor's mesh, after `part_of`. None unless this rank shares it with others."""
        is_whole = all(placement.is_replicate() for placement in param.placements)
        return (
            self._meshes.index(param.device_mesh)
            if not is_whole and param.device_mesh in self._meshes
            else None
        )

    def exchange_sums(self, sums: Tensor, mesh: int) -> None:
        """See `Control::exchange_sums`."""
        if mesh >= 0:
            self._find_groups()
            all_reduce(sums, self._mesh_groups[mesh])
        elif isinstance(self.group, dist.ProcessGroup):
            all_reduce(sums, [self.group])
        elif not self._agreed:
            self._agreed = _ranks_agree(sums[1].item(), "Prodigy")

    def plan(self, device: torch.device, *, clips: bool) -> tuple[Tensor | None, Callable[[], None] | None]:
        """Return room for the parts and the call that reduces them, or Nones if this process has it all."""
        compares = clips and not self._agreed
        if not (is_distributed() and (compares or self._meshes or isinstance(self.group, dist.ProcessGroup))):
            return None, None
        self._find_groups()
        if len(self._parts) != 1 + len(self._meshes) or self._parts.device != device:
            self._parts = torch.zeros(1 + len(self._meshes), dtype=torch.float64, device=device)
        return self._parts, functools.partial(self._exchange, self._parts, compares=compares)

    def _find_groups(self) -> None:
        for mesh in self._meshes[len(self._mesh_groups) :]:
            self._mesh_groups.append(self._groups_of(mesh))

    def _groups_of(self, mesh: Any) -> list[dist.ProcessGroup]:
        if isinstance(self.group, dist.ProcessGroup):
            shared = set(mesh.mesh.flatten().tolist()) & set(dist.get_process_group_ranks(self.group))
            if len(shared) > 1:
                raise ValueError(
                    f"grad_norm_group and a DTensor's mesh both hold ranks {sorted(shared)}, which would "
                    "be counted twice. Meshes are covered already: name only ranks that hold other parameters"
                )
        return groups_of(mesh)

    def _exchange(self, parts: Tensor, *, compares: bool) -> None:
        for index, groups in enumerate(self._mesh_groups, 1):
            all_reduce(parts[index], groups)
        if isinstance(self.group, dist.ProcessGroup):
            for part in parts[1:]:  # The ranks of that group may have different meshes.
                parts[0].add_(part)
                part.zero_()
            all_reduce(parts[0], [self.group])
        if compares and self.group is None:
            self._agreed = _ranks_agree(math.sqrt(parts.sum().item()), "max_grad_norm")


def _ranks_agree(norm: float, user: str) -> bool:
    """Raise if this norm is not every rank's, which shows that each has only part of the model.

    Returns False if the norms are all zero or not finite, and so show nothing.
    """
    absent = (
        f"{user} needs every rank to take this step, to show that the norm covers the whole model. {_ADVICE}"
    )
    try:
        with meeting("norm", absent, _PATIENCE_SECONDS) as ranks:
            norms = ranks.exchange(norm)
    except TimeoutError as error:
        raise RuntimeError(*error.args) from None
    norms = [value if math.isfinite(value) else math.inf for value in norms]
    if not math.isclose(min(norms), max(norms), rel_tol=1e-9):
        raise RuntimeError(
            f"{user}: the ranks' gradient norms run from {min(norms):.9g} to {max(norms):.9g}, "
            f"so each covers only part of the model. {_ADVICE}"
        )
    return len(norms) == 1 or 0 < norms[0] < math.inf


_ADVICE = (
    "Under ZeroRedundancyOptimizer or pipeline stages, pass grad_norm_group= the process group that the "
    "parameters are spread over. If this rank's norm is the one you want, pass grad_norm_group='local'."
)

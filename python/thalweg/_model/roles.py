"""What each of a model's tensors is. Averages, planes and checkpoint files all go by this."""

import enum
import re
from collections.abc import Collection, Mapping
from typing import Protocol

import torch


class Role(enum.Enum):
    weight = enum.auto()
    """Trained, so that a mixture of several means something."""
    statistic = enum.auto()
    """A running mean or the like. It can be mixed, but is no direction in which training moved."""
    derived = enum.auto()
    """Valid only as a whole: spectral norm's unit vectors, a counter, an index or a mask."""
    code = enum.auto()
    """A quantised weight, which means nothing without its scales, whatever its dtype."""


class Described(Protocol):
    """A tensor, or an entry of a checkpoint."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


_SCALE = re.compile(r"scale|absmax|SCB|zero_?point|zeros|quant_(state|map)")
_PACKED = re.compile(r"(.*)\.(absmax|quant_map|quant_state\..*)")
_UNIT_VECTOR = re.compile(r"(.*)_[uv]")


def roles_of(tensors: Mapping[str, Described], parameters: Collection[str] | None = None) -> dict[str, Role]:
    """Go by names and dtypes. A live model also gives the names of its `parameters`."""
    packed = {found[1] for name in tensors if (found := _PACKED.fullmatch(name))}
    scaled = {name.rpartition(".")[0] for name in tensors if _SCALE.search(name.rpartition(".")[2])}

    def role_of(name: str, tensor: Described) -> Role:
        owner, _, last = name.rpartition(".")
        dtype = tensor.dtype
        if (
            name in packed
            or hasattr(tensor, "quant_state")
            or (dtype.is_floating_point and dtype.itemsize == 1)
        ):
            return Role.code
        if not (dtype.is_floating_point or dtype.is_complex):
            named = (
                "weight" in last or "weight" in owner.split(".") or last.endswith(("qzeros", "blocks", "W_q"))
            )
            is_code = (
                dtype != torch.bool
                and len(tensor.shape) > (0 if named else 1)
                and (named or (owner in scaled and dtype.itemsize < 8))
            )
            return Role.code if is_code else Role.derived
        if (found := _UNIT_VECTOR.fullmatch(name)) and len(tensor.shape) == 1:
            stem = found[1]
            in_parametrization = stem.endswith(".") and "parametrizations." in stem
            if in_parametrization or f"{stem}_orig" in tensors or f"{stem}_bar" in tensors:
                return Role.derived
        if last.endswith("_mask") and f"{name.removesuffix('_mask')}_orig" in tensors:
            return Role.derived  # A pruning mask.
        is_statistic = last.startswith("running_") if parameters is None else name not in parameters
        return Role.statistic if is_statistic else Role.weight

    return {name: role_of(name, tensor) for name, tensor in tensors.items()}


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Unlike `torch.equal`, true of NaN."""
    if one is other:
        return True
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(
        *(tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in (one, other))
    )

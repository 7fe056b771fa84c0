"""An average's state dict, and what other tools keep in place of one.

A distributed checkpoint must have every key that the live dict has. So later versions add no key that is
always there, and their new values share `schedule_position` with the old one.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thalweg import _core
from thalweg._engine import shards
from thalweg.averaging._tracked import Tracked
from thalweg.checkpoints import plain_names

FORMAT = 3

Foreign = nn.Module | Mapping[str, Any] | Sequence[Tensor]


@dataclasses.dataclass
class Statistics:
    """The buffers that `update_bn` gave an average, when it had this many samples."""

    samples: int = 0
    buffers: dict[str, Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class SavedAverage:
    decay: float | None
    warmup: bool
    sigma_rel: float | None
    start: int
    every: int
    position: int
    counts: Tensor
    weights: dict[str, Tensor]
    frozen: tuple[str, ...] | None
    """The parameters that are their own averages. Version 1 does not say."""
    statistics: Statistics
    run: int | None
    """With `sigma_rel`, what tells its snapshots from another run's. Versions 1 and 2 do not say."""

    def to_dict(self) -> dict[str, Any]:
        saved = {
            "thalweg_format": FORMAT,
            "decay": self.decay,
            "start": self.start,
            "every": self.every,
            "schedule_position": (self.position, self.warmup, self.frozen, self.run),
            "counts": self.counts,
            "weights": self.weights,
        }
        if self.sigma_rel is not None:
            saved["sigma_rel"] = self.sigma_rel
        if self.statistics.buffers:
            saved["statistics"] = dict(vars(self.statistics))
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "SavedAverage":
        version = saved.get("thalweg_format")
        if version not in range(1, FORMAT + 1):
            raise ValueError(
                f"this is not the state of an average in format 1 to {FORMAT}: its 'thalweg_format' is "
                f"{version!r}. For another tool's averaged weights, call start_from()"
            )
        if missing := {"decay", "start", "every", "schedule_position", "counts", "weights"} - saved.keys():
            raise ValueError(f"the saved average has no {sorted(missing)}")
        _core.check_sampling(saved["decay"], saved["start"], saved["every"])
        if (sigma_rel := saved.get("sigma_rel")) is not None:
            _core.power_exponent(sigma_rel)
        counts = saved["counts"]
        if counts.shape != (2,) or not all(0 <= count <= 2**53 for count in counts.tolist()):
            raise ValueError(
                f"the saved counts are {counts}; they must be the steps seen and the samples taken"
            )
        schedule = saved["schedule_position"]
        padded: tuple[Any, ...] = (schedule, False, None, None) if version == 1 else (*schedule, None)
        position, warmup, frozen, run = padded[:4]
        options = saved["decay"], bool(warmup), sigma_rel, saved["start"], saved["every"]
        statistics = Statistics(**saved.get("statistics", {}))
        return cls(*options, position, counts, dict(saved["weights"]), frozen, statistics, run)

    def check_fits(self, tracked: Tracked, buffers: Mapping[str, Tensor]) -> None:
        tensors = tracked.refresh()
        absent = tensors.keys() - self.weights.keys()
        if self.frozen is None:
            absent = {name for name in absent if name not in tracked.frozen or tensors[name].requires_grad}
        extra = self.weights.keys() - tensors.keys() - tracked.left_alone
        if odd := sorted(absent.difference(self.frozen or ()) | extra):
            raise ValueError(
                f"{len(odd)} tensors are in only the model or the saved average, such as '{odd[0]}'. Load it "
                "with the params= and buffers= that it had"
                + (
                    ", and from a distributed checkpoint with that not yet frozen"
                    if odd[0] in tracked.frozen
                    else ""
                )
            )
        if odd := sorted(self.statistics.buffers.keys() - buffers.keys()):
            raise ValueError(f"the saved average has statistics for '{odd[0]}', which the model lacks")
        for saved, live in ((self.weights, tensors), (self.statistics.buffers, buffers)):
            for name in (name for name in live if name in saved):
                if saved[name].shape != live[name].shape:
                    raise ValueError(
                        f"the saved '{name}' has shape {tuple(saved[name].shape)}, "
                        f"not {tuple(live[name].shape)}"
                    )
                shards.check_placed_alike(f"the saved '{name}'", saved[name], live[name])


def read_foreign(
    given: Foreign, samples: int | None, model: nn.Module, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], int]:
    """Another tool's averages of these tensors, by name, and its count of samples."""
    source = given.state_dict() if hasattr(given, "state_dict") else given
    if isinstance(source, Mapping):
        # PyTorch's AveragedModel, diffusers' EMAModel and torch_ema.
        counts = [source.get(key) for key in ("n_averaged", "optimization_step", "num_updates")]
        known = next((int(count) for count in counts if count is not None), None)
        samples = known if samples is None else samples
        source = source.get("shadow_params", source)
    if samples is None or operator.index(samples) < 1:
        raise ValueError(f"samples is {samples}; pass the number of updates that went into these weights")
    by_tensor = _by_name(source, model) if isinstance(source, Mapping) else _in_order(list(source), model)
    weights = {}
    for name, tensor in tensors.items():
        if id(tensor) not in by_tensor and tensor.requires_grad:
            raise ValueError(f"the averaged weights lack the model's parameter '{name}'")
        found = by_tensor.get(id(tensor), tensor)
        if not isinstance(found, Tensor) or found.shape != tensor.shape:
            raise ValueError(f"the averaged '{name}' is not a tensor of shape {tuple(tensor.shape)}")
        weights[name] = shards.cut_like(tensor, found.detach())
    return weights, samples


def _by_name(source: Mapping[str, Any], model: nn.Module) -> dict[int, Tensor]:
    """A tied tensor may be there under any of its names."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )
    theirs = plain_names(name for name in source if name != "n_averaged")
    given = {plain: source[name] for name, plain in theirs.items()}
    ours = {plain: own[name] for name, plain in plain_names(own).items()}
    return {id(tensor): given[name] for name, tensor in ours.items() if name in given}


def _in_order(source: list[Tensor], model: nn.Module) -> dict[int, Tensor]:
    params = list(model.parameters())
    trained = [param for param in params if param.requires_grad]
    if len(source) not in (len(params), len(trained)):
        raise ValueError(
            f"there are {len(source)} averaged tensors, but the model has {len(params)} parameters, of which "
            f"{len(trained)} are trained"
        )
    return dict(zip(map(id, params if len(source) == len(params) else trained), source, strict=True))


def counts_of(steps: int, samples: int) -> Tensor:
    return torch.tensor([steps, samples], dtype=torch.float64, device="cpu")

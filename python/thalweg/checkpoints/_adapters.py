"""Averages LoRA adapters. An update is a product, and the mean of products is not the product of means.

Side by side, the factors of all the inputs make one adapter whose update is exactly the mean of theirs.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thalweg.checkpoints._unknown_factors import REMEDY
from thalweg.checkpoints.formats.checkpoint import Checkpoint, CheckpointError, Entry, all_equal
from thalweg.checkpoints.formats.folder import config_of

_DOWN = re.compile(
    r"(?P<module>.*?)(?P<down>lora_A|lora_a(?=\.weight$)|lora_embedding_A|lora\d*[._]down)(?P<rest>(\.[^.]+){0,2})"
)
_LINEAR_KINDS = "LORA", "IA3", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "LN_TUNING", "TRAINABLE_TOKENS"
_KEEP_THE_BASE = None, True, False, "gaussian", "eva", "orthogonal"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Factor(Entry):
    compute: Callable[[], Tensor]

    def read_into(self, start: int, out: Tensor) -> None:
        out.copy_(self.compute().reshape(-1)[start : start + len(out)])


class Adapters:
    """Takes the factors out of some checkpoints, and gives those of their average."""

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        coefficients: Sequence[float],
        like: int,
        rank: int | None,
        *,
        has_config: bool,
    ) -> None:
        """With `has_config` the output states its own rank and scale. Otherwise they are input `like`'s."""
        self._checkpoints, self._coefficients = checkpoints, coefficients
        self._configs = [
            config_of(c.part) if c.part is not None and c.part.is_adapter else {} for c in checkpoints
        ]
        self._rank = rank
        self._pair = functools.lru_cache(8)(self._compute)
        self._squares: dict[str, tuple[float, float]] = {}
        self._scalars: dict[str, dict[str, Entry]] = {}
        for name, entry in checkpoints[like].entries.items():
            if entry.numel == 1 and not name.endswith(("bias", "weight")):
                self._scalars.setdefault(name[: name.rfind(".") + 1], {})[name] = entry
        self._check_kind()
        for name in checkpoints[like].entries:
            down = re.sub(r"(lora\d*[._])up", r"\1down", re.sub("(lora_(embedding_)?)B", r"\1A", name))
            if _DOWN.fullmatch(down) and down not in checkpoints[like].entries:
                raise CheckpointError(
                    f"{checkpoints[like].label}: lacks tensor {down!r}, a factor of an adapter"
                )
        self.factors: dict[str, Entry] = {}
        self.linear: set[str] = set()
        """Factors that are to be averaged like any other tensor."""
        self.config: dict[str, Any] = {}
        """The settings that the output must have."""
        self._like = None if has_config and self._configs[like] else like
        found = [match for name in checkpoints[like].entries if (match := _DOWN.fullmatch(name))]
        ranks = {
            match["module"].rstrip("."): self._add(match)
            for match in found
            if list(coefficients) != [1] or rank
        }
        if self.factors and self._like is None:
            usual = max(ranks.values())
            pattern = {
                "^" + re.escape(module.removeprefix("base_model.model.")): r
                for module, r in ranks.items()
                if r != usual
            }
            self.config = {
                "r": usual,
                "lora_alpha": usual,
                "use_rslora": False,
                "rank_pattern": pattern,
                "alpha_pattern": pattern,
            }

    @property
    def truncation_error(self) -> float | None:
        """What `rank` has dropped of the updates, as a share of their norm. Read it once they are written."""
        dropped, whole = map(sum, zip((0, 0), *self._squares.values(), strict=True))
        return (
            None if self._rank is None or not self.factors else math.sqrt(dropped / whole) if whole else 0.0
        )

    def _check_kind(self) -> None:
        for checkpoint, config in (
            zip(self._checkpoints, self._configs, strict=True) if len(self._checkpoints) > 1 else ()
        ):
            start = config.get("init_lora_weights")
            odd = (
                [f"peft_type {kind}"]
                if (kind := config.get("peft_type", "LORA")) not in _LINEAR_KINDS
                else []
            )
            odd += [f"init_lora_weights {start}"] if start not in _KEEP_THE_BASE else []
            odd += [key for key in ("target_parameters", "use_dora", "lora_bias") if config.get(key)]
            if odd:
                raise CheckpointError(
                    f"{checkpoint.label}: is an adapter whose mean cannot be stored as one "
                    f"({odd[0]}); {REMEDY}"
                )

    def _add(self, found: re.Match[str]) -> int:
        """Return the pair's rank in the output."""
        down = found[0]
        up = (
            found["module"]
            + found["down"].replace("_A", "_B").replace("_a", "_b").replace("down", "up")
            + found["rest"]
        )
        for checkpoint in self._checkpoints:
            for name in (name for name in (down, up) if name not in checkpoint.entries):
                raise CheckpointError(f"{checkpoint.label}: lacks tensor {name!r}, a factor of an adapter")
        downs, ups = ([checkpoint.entries[name] for checkpoint in self._checkpoints] for name in (down, up))
        for a, b in zip(downs, ups, strict=True):
            fits = len(a.shape) > 1 < len(b.shape) and a.shape[0] == b.shape[1] == b.numel // max(
                b.shape[0], 1
            )
            # Bare parameters may be stored (in, rank) and (rank, out), which fits too where in equals out.
            fits = fits and (bool(found["rest"]) or "embedding" in found["down"] or a.shape[0] <= a.shape[1])
            if not fits or (a.shape[1:], b.shape[0]) != (downs[0].shape[1:], ups[0].shape[0]):
                raise CheckpointError(
                    f"{a.source}: the factors {down!r} and {up!r} have shapes that do not fit; {REMEDY}"
                )
        scales = self._scales(found["module"], [entry.shape[0] for entry in downs])
        beside = self._scalars_beside(found["module"])
        rank = sum(entry.shape[0] for entry in downs)
        if self._like is None:
            rank = min(rank, self._rank or rank)
        elif (
            self._rank is None
            and len(set(scales)) == 1
            and (all_equal(downs) or all_equal(ups))
            and math.isclose(sum(self._coefficients), 1)
        ):
            self.linear |= {down, up}
            return rank  # With one factor frozen, the mean of the other is exact.
        elif self._rank != (rank := downs[self._like].shape[0]):
            raise CheckpointError(
                f"{downs[0].source}: holds LoRA factors, such as {down!r}, whose exact mean has a higher "
                f"rank. Average adapter folders into a folder, which can state that; or pass --rank {rank} "
                f"(rank={rank} in Python) for the nearest adapter of the same rank"
            )
        else:
            scales = [scale / scales[self._like] for scale in scales]
        self.factors |= beside
        weights = tuple(
            scale * coefficient for scale, coefficient in zip(scales, self._coefficients, strict=True)
        )
        dtype = functools.reduce(torch.promote_types, (entry.dtype for entry in downs + ups), torch.float32)
        shapes = (rank, *downs[0].shape[1:]), (ups[0].shape[0], rank, *ups[0].shape[2:])
        for side, (name, shape) in enumerate(zip((down, up), shapes, strict=True)):
            compute = functools.partial(lambda side: self._pair(down, up, weights, rank)[side], side)
            self.factors[name] = _Factor(self._checkpoints[-1].label, dtype, shape, compute)
        return rank

    def _scalars_beside(self, module: str) -> dict[str, Entry]:
        """Any of them may scale the product, so they must agree, and are kept as they are."""
        found = self._scalars.get(module, {})
        for name in found:
            if not all(
                name in one.entries and all_equal([one.entries[name], found[name]])
                for one in self._checkpoints
            ):
                raise CheckpointError(
                    f"tensor {name!r} may scale an adapter, and the inputs differ in it; {REMEDY}"
                )
        return found

    def _scales(self, module: str, ranks: Sequence[int]) -> list[float]:
        """What multiplies each input's product. If none says, they are taken to agree."""
        if all(self._configs):
            return [
                _scale_in(config, module.rstrip("."), rank)
                for config, rank in zip(self._configs, ranks, strict=True)
            ]
        alphas = [c.entries[name] for c in self._checkpoints if (name := f"{module}alpha") in c.entries]
        settings = {c.metadata.get("lora_adapter_metadata") for c in self._checkpoints} - {None}
        stated = {_scale_in(c, module.rstrip("."), ranks[0]) for c in self._configs if c}
        if len(set(ranks)) > 1 or len(settings) > 1 or len(stated) > 1 or (alphas and not all_equal(alphas)):
            raise CheckpointError(
                f"the adapters' ranks or alphas differ at {module!r}, and not all have an "
                f"adapter_config.json; {REMEDY}"
            )
        return [stated.pop() if stated else 1.0] * len(ranks)

    def _compute(self, down: str, up: str, weights: tuple[float, ...], rank: int) -> tuple[Tensor, Tensor]:
        factors = [
            [checkpoint.read(name).flatten(1).double() for checkpoint in self._checkpoints]
            for name in (down, up)
        ]
        for name, each in zip((down, up), factors, strict=True):
            for checkpoint in (
                c for c, factor in zip(self._checkpoints, each, strict=True) if not factor.isfinite().all()
            ):
                raise CheckpointError(f"{checkpoint.label}: tensor {name!r} holds a NaN or an infinity")
        a = torch.cat(factors[0])
        b = torch.cat([weight * factor for weight, factor in zip(weights, factors[1], strict=True)], dim=1)
        if rank == len(a):
            self._squares[down] = 0.0, float(((b.T @ b) * (a @ a.T)).sum())
            return a, b
        (left, left_core), (right, right_core) = torch.linalg.qr(b), torch.linalg.qr(a.T)
        u, values, vt = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
        self._squares[down] = float(values[rank:].square().sum()), float(values.square().sum())
        roots, missing = values[:rank].sqrt(), max(rank - len(values), 0)
        pad = torch.nn.functional.pad
        return pad(roots[:, None] * vt[:rank] @ right.T, (0, 0, 0, missing)), pad(
            left @ u[:, :rank] * roots, (0, missing)
        )


def _scale_in(config: dict[str, Any], module: str, rank: int) -> float:
    """As peft works it out. The first pattern that matches the end of the module's name gives its alpha."""
    module = module.removeprefix("base_model.model.")
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next(
            (value for key, value in patterns if re.match(rf"(.*\.)?({key})$", module)),
            config.get("lora_alpha", 8),
        )
        return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (re.error, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"an adapter_config.json has a bad lora_alpha or alpha_pattern ({error})"
        ) from error

"""A parameter's state: creating it, checking it, and changing its format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from thalweg import _core, _shards
from thalweg._tensors import is_sharded, local, working_dtype

Entry = dict[str, Any]

_BLOCK_DTYPES = (torch.int8, torch.uint8)


def conformed(rule: str, group: dict[str, Any], param: Tensor, old: Mapping[str, Any], *, seed: int) -> Entry:
    """Return `old` in the form that the engine steps, or new state if it is empty.

    Tensors that have that form already are kept, not copied. Raises ValueError if `old` cannot be this
    parameter's state.
    """
    if param.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("each replay would make its state anew: take an ordinary step before capturing one")
    narrow = group["state_bits"] == 8 and _narrows(param)
    states, product, remainder = _layout(rule, group, param, narrow=narrow)
    entry = {key: value for key, value in old.items() if value is not None}
    fresh = not entry
    if rule == "SGD":
        # PyTorch's SGD keeps no count, and takes a missing buffer to mean the first step with momentum.
        started = "momentum_buffer" in entry or "momentum_buffer_codes" in entry
        entry.setdefault("step", int(started))
        fresh = not started
        if fresh and states[0][1] is not None:
            entry["step"] = 0

    for name, initial in (("step", 0), (product, 1)):
        if name is not None:
            entry[name] = _counter(name, entry.get(name, initial) if fresh else _require(entry, name), param)
    for slot, (name, dtype_name, initial_value) in enumerate(states):
        if dtype_name is None:
            continue
        dtype = working_dtype(param.dtype) if param.is_complex() else getattr(torch, dtype_name)
        values, scales = (None, None) if fresh else _take(entry, name, param)
        if values is None:
            values, scales = _filled(param, dtype, initial_value)
        values, scales = _recoded(values, scales, dtype, param, seed=seed * len(states) + slot)
        entry[name if dtype == working_dtype(param.dtype) else f"{name}_codes"] = values
        if scales is not None:
            entry[f"{name}_scales"] = scales

    old_remainder = entry.pop("remainder", None)
    if remainder is not None:
        entry["remainder"] = _remainder(old_remainder, getattr(torch, remainder), param)
    return entry


def decoded(param: Tensor, entry: Mapping[str, Any]) -> Entry:
    """Return the state under PyTorch's keys, as plain numbers, with no remainder."""
    result = {key: value for key, value in entry.items() if key != "remainder"}
    for name in [key.removesuffix("_codes") for key in entry if key.endswith("_codes")]:
        result[name], _ = _recoded(*_take(result, name, param), working_dtype(param.dtype), param, seed=0)
    return result


def _narrows(param: Tensor) -> bool:
    if is_sharded(param):
        return _shards.may_narrow(param)
    return not param.is_complex() and _core.narrows(param.shape)


def _layout(
    rule: str, group: dict[str, Any], param: Tensor, *, narrow: bool
) -> tuple[list[tuple[str, str | None, float]], str | None, str | None]:
    gpu = param.device.index if param.is_cuda else -1
    return _core.layout(rule, group, gpu, str(param.dtype.to_real()).removeprefix("torch."), narrow)


def _require(entry: Entry, name: str) -> Any:
    if name not in entry:
        raise ValueError(
            f"its state has no '{name}', only {sorted(entry)}: is it from another rule or options?"
        )
    return entry[name]


def _counter(name: str, value: Any, param: Tensor) -> Tensor:
    """A float64 scalar: a float32 count stops at 2**24, and PyTorch's foreach path refuses an int64 one."""
    if isinstance(value, Tensor):
        value = local(value)
        if (value.dtype, value.device, value.ndim) == (torch.float64, param.device, 0):
            return value  # type: ignore[no-any-return]
    return torch.full((), checked_counter(name, value), dtype=torch.float64, device=param.device)


def checked_counter(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = -1.0
    if not 0 <= number <= 2**53:
        raise ValueError(f"its '{name}' is {value!r}; it must be one number in [0, 2**53]")
    return number


def _checked(name: str, value: Any, shape: tuple[int, ...], param: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"its '{name}' is a {type(value).__name__}, not a tensor")
    if value.shape != shape:
        raise ValueError(f"its '{name}' has shape {tuple(value.shape)}; it must have {tuple(shape)}")
    _shards.check_placed_alike(f"its '{name}'", value, param)
    return value.detach() if value.requires_grad else value


def _take(entry: Entry, name: str, param: Tensor) -> tuple[Tensor, Tensor | None]:
    """Remove one state from the entry, in whichever format it is there, and return its values and scales."""
    if name in entry and f"{name}_codes" in entry:
        # A full state dict is merged with the optimizer's own empty state, and either could be the real one.
        raise ValueError(
            f"its state has both '{name}' and '{name}_codes'. With torch.distributed.checkpoint, build the "
            "optimizer with the state_bits that it was saved with, and change that after loading"
        )
    if f"{name}_codes" not in entry:
        _require(entry, name)
        values = _checked(name, entry.pop(name), param.shape, param)
        if values.is_complex() != param.is_complex() or not (
            values.is_floating_point() or values.is_complex()
        ):
            raise ValueError(f"its '{name}' is {values.dtype}, which does not suit a {param.dtype} parameter")
        return (values.to_dense() if values.is_sparse else values).resolve_conj().resolve_neg(), None
    codes = _checked(f"{name}_codes", entry.pop(f"{name}_codes"), param.shape, param)
    if f"{name}_scales" not in entry and codes.dtype == torch.bfloat16:
        return codes, None
    scales = _checked(f"{name}_scales", _require(entry, f"{name}_scales"), _core.blocks(param.shape), param)
    if codes.dtype not in _BLOCK_DTYPES or scales.dtype != torch.float32:
        raise ValueError(
            f"its '{name}_codes' and scales are {codes.dtype} and {scales.dtype}, not 8-bit and float32: "
            "something has cast them, as PyTorch's load_state_dict does"
        )
    del entry[f"{name}_scales"]
    return codes, scales


def _filled(param: Tensor, dtype: torch.dtype, value: float) -> tuple[Tensor, Tensor | None]:
    if dtype in _BLOCK_DTYPES:
        assert value == 0, "no rule starts its 8-bit state elsewhere"
        shard = local(param)
        scales = torch.zeros(_core.blocks(shard.shape), dtype=torch.float32, device=param.device)
        return _zeros(param, dtype), _placed(param, scales, _core.blocks(param.shape))
    values = _zeros(param, dtype)
    return values.fill_(complex(value, value) if dtype.is_complex else value) if value else values, None


def _zeros(param: Tensor, dtype: torch.dtype) -> Tensor:
    # Random rounding walks elements in row-major order; all else follows the parameter's own layout.
    row_major = dtype in (*_BLOCK_DTYPES, torch.bfloat16)
    layout = torch.contiguous_format if row_major else torch.preserve_format
    return torch.zeros_like(param.detach(), dtype=dtype, memory_format=layout)


def _placed(param: Tensor, shard: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _shards.placed_like(param, shard, shape) if is_sharded(param) else shard


def _recoded(
    values: Tensor, scales: Tensor | None, dtype: torch.dtype, param: Tensor, *, seed: int
) -> tuple[Tensor, Tensor | None]:
    if values.dtype == dtype or (scales is None and dtype == working_dtype(param.dtype)):
        return values.to(param.device, dtype), None if scales is None else scales.to(
            param.device
        ).contiguous()
    source = local(values).cpu()
    target = torch.empty(source.shape, dtype=dtype, device="cpu")
    blocks = _core.blocks(source.shape)
    new_scales = torch.empty(blocks, dtype=torch.float32, device="cpu") if dtype in _BLOCK_DTYPES else None
    _core.recode(
        source, None if scales is None else local(scales).cpu().contiguous(), target, new_scales, seed
    )
    if new_scales is not None:
        new_scales = _placed(param, new_scales.to(param.device), _core.blocks(param.shape))
    return _placed(param, target.to(param.device), param.shape), new_scales


def _remainder(old: Any, dtype: torch.dtype, param: Tensor) -> Tensor:
    if old is None or (isinstance(old, Tensor) and old.is_floating_point()):
        return _zeros(param, dtype)  # PyTorch's load_state_dict has cast it, and has trained on without it.
    old = _checked("remainder", old, param.shape, param).to(param.device)
    if old.dtype == torch.int32:
        old = old.to(torch.int16)  # As a sharded one is exported.
    if old.dtype == dtype:
        return old  # type: ignore[no-any-return]
    if (old.dtype, dtype) == (torch.int8, torch.int16):
        return old.to(dtype) * 256  # type: ignore[no-any-return]
    if (old.dtype, dtype) == (torch.int16, torch.int8):
        return old.div(256, rounding_mode="floor").to(dtype)  # type: ignore[no-any-return]
    raise ValueError(f"its 'remainder' is {old.dtype}; it must be int16 or int8")

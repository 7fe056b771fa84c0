"""A parameter's state: creating the slots that the engine lists, checking them, and changing their format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thalweg import _core
from thalweg._core import Extent, Format, Role
from thalweg._engine import shards
from thalweg._engine.tensors import is_capturing, is_sharded, local, working_dtype

Group = dict[str, Any]
ParamState = dict[str, Any]

_TRAITS = {form: _core.traits_of(form) for form in Format}
_DTYPES: dict[Format, torch.dtype] = {form: getattr(torch, row.dtype.name) for form, row in _TRAITS.items()}
_WEIGHTS = {getattr(torch, dtype.name): dtype for dtype in _core.DType}
_CODES = {_DTYPES[form]: form for form, row in _TRAITS.items() if row.suffix == "_codes"}
_REMAINDERS = {_DTYPES[form]: form for form in (Format.remainder16, Format.remainder8)}
_ONCE_8_BIT = "momentum_buffer"


class _Encoded(NamedTuple):
    """With no format, the values are plain numbers of any floating or complex dtype."""

    format: Format | None
    values: Tensor
    scales: Tensor | None = None

    def under(self, name: str) -> ParamState:
        key = name if self.format is None else name + _TRAITS[self.format].suffix
        return {key: self.values} | ({} if self.scales is None else {f"{name}_scales": self.scales})


def converted(rule: Any, group: Group, param: Tensor, old: ParamState, *, fresh: bool) -> ParamState:
    """Return `old` with the slots that the engine lists for a rule. If it is `fresh`, those missing are made.

    This module alone says what state is valid. Tensors that are so already are kept, not copied. Raises
    ValueError if `old` cannot be this parameter's state.
    """
    state = _migrated(param, {key: value for key, value in old.items() if value is not None})
    remainder = state.pop("remainder", None)
    for slot in (slots := _slots(rule, group, param)):
        if slot.role is Role.remainder:
            state[slot.key] = _remainder(remainder, slot.format, param)
        elif slot.role is Role.values:
            form = slot.format if slot.key != slot.name else None
            missing = fresh and not {slot.name, f"{slot.name}_codes"} & state.keys()
            found = _filled(param, form, slot.initial) if missing else _take(state, slot.name, param)
            state |= _in_format(found, form, param).under(slot.name)
        elif slot.role is Role.summary:
            state[slot.key] = _summary(
                state.get(slot.key) if fresh else _require(state, slot.key), slot, param
            )
        elif slot.role is not Role.scales:
            count = state.get(slot.key, slot.initial) if fresh else _require(state, slot.key)
            state[slot.key] = _counter(slot.key, count, param)
    return state if slots or state.keys() != {"step"} else {}  # Plain SGD keeps no count.


def with_declared(
    group: Group, param: Tensor, old: ParamState, first: Mapping[str, Tensor], eight_bit: Mapping[str, Format]
) -> ParamState:
    """Likewise for the slots that tensor code declares. They are like `first`, and some may be 8-bit."""
    state = dict(old)
    for name, start in first.items():
        if name in eight_bit or (start.shape == param.shape and start.is_floating_point()):
            form = eight_bit.get(name) if _is_quantized(group, param) else None
            found = _in_format(_take(state, name, param), form, param)
            state |= _Encoded(form, found.values.contiguous() if form else found.values, found.scales).under(
                name
            )
        else:
            state[name] = _checked(name, _require(state, name), start.shape, start).to(
                start.device, start.dtype
            )
    return state


def as_edited(param: Tensor, state: Mapping[str, Any]) -> ParamState:
    """Return live state less what the user's edits have made stale.

    That is the codes of a state that was assigned under PyTorch's key, and the remainder of a resized weight.
    """
    stale = {
        f"{name}{suffix}" for name in state if f"{name}_codes" in state for suffix in ("_codes", "_scales")
    }
    if getattr(state.get("remainder"), "shape", param.shape) != param.shape:
        stale.add("remainder")
    return {key: value for key, value in state.items() if key not in stale}


def _migrated(param: Tensor, state: Mapping[str, Any]) -> ParamState:
    """Return the state with any 8-bit blocks of version 1, which have positive scales, encoded anew."""
    result = dict(state)
    for name in () if is_capturing(param) else _encoded_names(state):
        found = _take(dict(state), name, param)
        if found.scales is not None and (local(found.scales).view(torch.int32) > 0).any():
            result |= _recoded(found, found.format, param).under(name)
    return result


def decoded(param: Tensor, state: Mapping[str, Any]) -> ParamState:
    """Return the state under PyTorch's keys, as plain numbers, with no remainder."""
    result = {key: value for key, value in state.items() if key != "remainder"}
    for name in _encoded_names(state):
        result |= _in_format(_take(result, name, param), None, param).under(name)
    return result


def all_float(param: Tensor, state: Mapping[str, Any]) -> ParamState:
    """Like `decoded`, but nothing is lost: the remainder stays, as the float32 values of an int16 one."""
    if "remainder" not in state:
        return decoded(param, state)
    return decoded(param, state) | {
        "remainder": _remainder(state["remainder"], Format.remainder16, param).float()
    }


def with_room_for_8_bits(param: Tensor, state: ParamState) -> ParamState:
    """Give Muon's bf16 momentum scales of 0.

    Up to format 2 it was 8-bit. A distributed checkpoint is loaded into the live state's keys and dtypes, so
    such a one arrives as bf16 codes with scales that are not 0.
    """
    if f"{_ONCE_8_BIT}_codes" not in state or f"{_ONCE_8_BIT}_scales" in state:
        return state
    return state | {f"{_ONCE_8_BIT}_scales": _zero_scales(param)}


def checked_counter(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = -1.0
    if not 0 <= number <= 2**53:
        raise ValueError(f"its '{name}' is {value!r}; it must be one number in [0, 2**53]")
    return number


def is_worth_quantizing(param: Tensor) -> bool:
    if is_sharded(param):
        return shards.may_quantize(param)
    return not param.is_complex() and _core.worth_quantizing(param.shape)


def _is_quantized(group: Group, param: Tensor) -> bool:
    return group["state_bits"] == 8 and is_worth_quantizing(param)


def _slots(rule: Any, group: Group, param: Tensor) -> list[_core.Slot]:
    weight = _WEIGHTS.get(param.dtype.to_real(), _core.DType.float32)
    return _core.slots(
        rule,
        group,
        param.device.index if param.is_cuda else -1,
        weight,
        _is_quantized(group, param),
        param.ndim < 2,
    )


def _encoded_names(state: Mapping[str, Any]) -> list[str]:
    return [key.removesuffix("_codes") for key in state if key.endswith("_codes")]


def _require(state: ParamState, name: str) -> Any:
    if name not in state:
        raise ValueError(
            f"its state has no '{name}', only {sorted(state)}: is it from another rule or options?"
        )
    return state[name]


def _counter(name: str, value: Any, param: Tensor) -> Tensor:
    """A float64 scalar: a float32 count stops at 2**24, and PyTorch's foreach path refuses an int64 one."""
    if isinstance(value, Tensor):
        value = local(value)
        if (value.dtype, value.device, value.ndim) == (torch.float64, param.device, 0):
            return value  # type: ignore[no-any-return]
    return torch.full((), checked_counter(name, value), dtype=torch.float64, device=param.device)


def _checked(name: str, value: Any, shape: tuple[int, ...], param: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"its '{name}' is a {type(value).__name__}, not a tensor")
    if value.shape != shape:
        raise ValueError(f"its '{name}' has shape {tuple(value.shape)}; it must have {tuple(shape)}")
    shards.check_placed_alike(f"its '{name}'", value, param)
    return value.detach() if value.requires_grad else value


def _take(state: ParamState, name: str, param: Tensor) -> _Encoded:
    """Remove one state from the state, in whichever format it is there."""
    if name in state and f"{name}_codes" in state:
        # A full state dict is merged with the optimizer's own empty state, and either could be the real one.
        raise ValueError(
            f"its state has both '{name}' and '{name}_codes'. With torch.distributed.checkpoint, build the "
            "optimizer with the state_bits that it was saved with, and change that after loading"
        )
    if f"{name}_codes" not in state:
        _require(state, name)
        values = _checked(name, state.pop(name), param.shape, param)
        if values.is_complex() != param.is_complex() or not (
            values.is_floating_point() or values.is_complex()
        ):
            raise ValueError(f"its '{name}' is {values.dtype}, which does not suit a {param.dtype} parameter")
        return _Encoded(
            None, (values.to_dense() if values.is_sparse else values).resolve_conj().resolve_neg()
        )
    codes = _checked(f"{name}_codes", state.pop(f"{name}_codes"), param.shape, param)
    form = _CODES.get(codes.dtype)
    if form is not None and not _TRAITS[form].blocked and f"{name}_scales" not in state:
        return _Encoded(form, codes)
    scales = _checked(f"{name}_scales", _require(state, f"{name}_scales"), _core.blocks(param.shape), param)
    if form is Format.bfloat16 and scales.dtype == _DTYPES[Format.scales] and name == _ONCE_8_BIT:
        del state[f"{name}_scales"]
        is_8_bit = not is_capturing(param) and local(scales).view(torch.int32).any()
        return (
            _Encoded(Format.signed8, codes.to(torch.int8), scales)
            if is_8_bit
            else _Encoded(form, codes, scales)
        )
    if form is None or not _TRAITS[form].blocked or scales.dtype != _DTYPES[Format.scales]:
        raise ValueError(
            f"its '{name}_codes' and scales are {codes.dtype} and {scales.dtype}, not 8-bit and float32: "
            "something has cast them, as PyTorch's load_state_dict does"
        )
    del state[f"{name}_scales"]
    return _Encoded(form, codes, scales)


def _filled(param: Tensor, form: Format | None, value: float) -> _Encoded:
    values = _zeros(param, form)
    if form is not None and _TRAITS[form].blocked:
        assert value == 0, "no rule starts its 8-bit state elsewhere"
        return _Encoded(form, values, _zero_scales(param))
    return _Encoded(
        form, values.fill_(complex(value, value) if values.is_complex() else value) if value else values
    )


def _zero_scales(param: Tensor) -> Tensor:
    scales = torch.zeros(_core.blocks(local(param).shape), dtype=torch.float32, device=param.device)
    return shards.placed_like(param, scales, _core.blocks(param.shape))


def _zeros(param: Tensor, form: Format | None) -> Tensor:
    # Stochastic rounding visits elements in row-major order; all else follows the parameter's own layout.
    row_major = form is not None and _TRAITS[form].stochastic
    return torch.zeros_like(
        param.detach(),
        dtype=working_dtype(param.dtype) if form is None else _DTYPES[form],
        memory_format=torch.contiguous_format if row_major else torch.preserve_format,
    )


def _in_format(found: _Encoded, form: Format | None, param: Tensor) -> _Encoded:
    """The state in this format and on the parameter's device, with no copy if it is so already."""
    if found.format is not form:
        return _recoded(found, form, param)
    values = found.values.to(param.device, working_dtype(param.dtype) if form is None else None)
    return _Encoded(
        form, values, None if found.scales is None else found.scales.to(param.device).contiguous()
    )


def _recoded(found: _Encoded, form: Format | None, param: Tensor) -> _Encoded:
    plain = Format.float64 if param.dtype == torch.float64 else Format.float32
    source, target = (plain if each is None else each for each in (found.format, form))
    values = local(found.values).to("cpu", _DTYPES[source])
    scales = (
        local(found.scales).cpu().contiguous()
        if found.scales is not None and _TRAITS[source].blocked
        else None
    )
    new_values = torch.empty(values.shape, dtype=_DTYPES[target], device="cpu")
    new_scales = None
    if _TRAITS[target].blocked:
        new_scales = torch.empty(_core.blocks(values.shape), dtype=torch.float32, device="cpu")
    _core.recode(source, values, scales, target, new_values, new_scales)
    if new_scales is not None:
        new_scales = shards.placed_like(param, new_scales.to(param.device), _core.blocks(param.shape))
    return _Encoded(form, shards.placed_like(param, new_values.to(param.device), param.shape), new_scales)


def _summary(old: Any, slot: _core.Slot, param: Tensor) -> Tensor:
    """Every rank holds all rows and columns. A sample of every element is placed as the weights are."""
    if param.is_complex():
        raise ValueError(f"it is complex, and '{slot.name}' is for real parameters")
    dtype, sizes = working_dtype(param.dtype), tuple(param.shape)
    like_param = slot.extent is Extent.sample and slot.slice == 1
    if slot.extent is Extent.sample and not like_param:
        if is_sharded(param):
            raise ValueError("it is sharded, so slice_p must be 1")
        sizes = (-(param.numel() // -slot.slice),)
    elif not like_param and param.ndim > 1:
        sizes = (*sizes[:-1], 1) if slot.extent is Extent.row else (*sizes[:-2], 1, sizes[-1])
    if old is None:
        shard = torch.zeros(local(param).shape if like_param else sizes, dtype=dtype, device=param.device)
        return shards.placed_like(param, shard, sizes) if like_param else shard
    if isinstance(old, Tensor) and is_sharded(old) and not like_param:
        old = old.full_tensor()  # type: ignore[attr-defined]
    values = _checked(slot.name, old, sizes, param if like_param else old)
    return values.to(param.device, dtype).contiguous()


def _remainder(old: Any, form: Format, param: Tensor) -> Tensor:
    if old is None or (isinstance(old, Tensor) and old.is_floating_point() and old.dtype != torch.float32):
        return _zeros(param, form)  # PyTorch's load_state_dict has cast it, and has trained on without it.
    values = _checked("remainder", old, param.shape, param)
    if values.dtype in (torch.int32, torch.float32):
        values = values.to(torch.int16)  # As a sharded one is exported.
    if values.dtype not in _REMAINDERS:
        raise ValueError(f"its 'remainder' is {values.dtype}; it must be int16 or int8")
    return _in_format(_Encoded(_REMAINDERS[values.dtype], values), form, param).values

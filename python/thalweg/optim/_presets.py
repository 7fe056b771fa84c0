"""Our optimizers under bitsandbytes' names, with its arguments and defaults."""

import ast
from typing import Any, ClassVar, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._engine.state import Group
from thalweg.optim._adam import Adam, AdamW
from thalweg.optim._ademamix import AdEMAMix
from thalweg.optim._lion import Lion
from thalweg.optim._options import Betas, Shared

_ONLY: dict[str, tuple[Any, ...]] = {
    "args": (None,),
    "block_wise": (True,),
    "min_8bit_size": (4096,),
    "optim_bits": (32, 8),
    "percentile_clipping": (100,),
}


def _translated(arguments: dict[str, Any]) -> dict[str, Any]:
    """Take a constructor's `locals()`."""
    own, preset = dict(arguments), arguments["self"]
    for name, values in _ONLY.items():
        if (value := own.pop(name, values[0])) not in values:
            raise ValueError(
                f"{type(preset).__name__} cannot honour {name}={value!r}; it must be {values[0]}"
            )
    is_paged = own.pop("is_paged") or isinstance(preset, _Paged)
    own["shared"] = {"offload": "state" if is_paged else None} | own["shared"]
    own["betas"] = ast.literal_eval(own["betas"]) if isinstance(own["betas"], str) else own["betas"]
    return own | (dict(preset._rule.defaults) if isinstance(preset, Adam) else {})


class _Paged:
    """The mark of a class whose state is offloaded."""


class AdamW8bit(AdamW):
    """A replacement for `bitsandbytes.optim.AdamW8bit`, which loads its checkpoints and torchao's.

    It has 8-bit state, and stochastic rounding in place of master weights. The paged form offloads its state.
    docs/switching.md has more.

    Args:
        lr, betas, eps, weight_decay, amsgrad: As for `AdamW`. The decay is decoupled, as in bitsandbytes.
        is_paged: True stands for `offload="state"`.
        optim_bits, args, min_8bit_size, percentile_clipping, block_wise: Only the defaults are accepted.

    Example:
        >>> opt = thalweg.optim.AdamW8bit(torch.nn.Linear(256, 256).parameters())
    """

    def __init__(  # type: ignore[misc]  # Two shared options have other defaults.
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        state_bits: int = 8,
        master_weights: bool = False,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(_translated(locals()))


class Adam8bit(Adam):
    """A replacement for `bitsandbytes.optim.Adam8bit`, which loads its checkpoints.

    It has 8-bit state, and stochastic rounding in place of master weights. The paged form offloads its state.
    docs/switching.md has more.

    Args:
        lr, betas, eps, weight_decay, amsgrad: As for `Adam`. The decay is decoupled, as in bitsandbytes.
        is_paged: True stands for `offload="state"`.
        optim_bits, args, min_8bit_size, percentile_clipping, block_wise: Only the defaults are accepted.

    Example:
        >>> opt = thalweg.optim.Adam8bit(torch.nn.Linear(256, 256).parameters())
    """

    _fixed_options: ClassVar = {"decoupled_weight_decay": True}

    def __init__(  # type: ignore[misc]  # Two shared options have other defaults.
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        state_bits: int = 8,
        master_weights: bool = False,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(_translated(locals()))

    def _loaded_group(self, saved: Group) -> Group:
        if saved.get("weight_decay") and not saved.get("decoupled_weight_decay"):
            raise ValueError(
                "the saved run adds its weight decay to the gradient, and Adam8bit decouples it, as in "
                "bitsandbytes: load it into Adam(state_bits=8)"
            )
        return super()._loaded_group(saved)


class Lion8bit(Lion):
    """A replacement for `bitsandbytes.optim.Lion8bit`, which loads its checkpoints.

    It has 8-bit state, and stochastic rounding in place of master weights. The paged form offloads its state.
    docs/switching.md has more.

    Args:
        lr, betas, weight_decay: As for `Lion`. The decay is decoupled, as in bitsandbytes.
        is_paged: True stands for `offload="state"`.
        args, min_8bit_size, percentile_clipping, block_wise: Only the defaults are accepted.

    Example:
        >>> opt = thalweg.optim.Lion8bit(torch.nn.Linear(256, 256).parameters())
    """

    def __init__(  # type: ignore[misc]  # Two shared options have other defaults.
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        state_bits: int = 8,
        master_weights: bool = False,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(_translated(locals()))


class AdEMAMix8bit(AdEMAMix):
    """A replacement for `bitsandbytes.optim.AdEMAMix8bit`, which loads its checkpoints.

    It has 8-bit state, but for the slow average in bf16, and stochastic rounding in place of master weights.
    The paged form offloads its state. docs/switching.md has more.

    Args:
        lr, betas, alpha, t_alpha, t_beta3, eps, weight_decay: As for `AdEMAMix`.
        is_paged: True stands for `offload="state"`.
        min_8bit_size: Only the default is accepted.

    Example:
        >>> opt = thalweg.optim.AdEMAMix8bit(torch.nn.Linear(256, 256).parameters())
    """

    def __init__(  # type: ignore[misc]  # Two shared options have other defaults.
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        state_bits: int = 8,
        master_weights: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(_translated(locals()))


class PagedAdEMAMix8bit(_Paged, AdEMAMix8bit):
    __doc__ = AdEMAMix8bit.__doc__ and AdEMAMix8bit.__doc__.replace("AdEMAMix8bit", "PagedAdEMAMix8bit")


class PagedAdamW8bit(_Paged, AdamW8bit):
    __doc__ = AdamW8bit.__doc__ and AdamW8bit.__doc__.replace("AdamW8bit", "PagedAdamW8bit")


class PagedAdam8bit(_Paged, Adam8bit):
    __doc__ = Adam8bit.__doc__ and Adam8bit.__doc__.replace("Adam8bit", "PagedAdam8bit")


class PagedLion8bit(_Paged, Lion8bit):
    __doc__ = Lion8bit.__doc__ and Lion8bit.__doc__.replace("Lion8bit", "PagedLion8bit")

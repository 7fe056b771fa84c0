"""AdEMAMix, which adds a slow mean of the gradient to AdamW. docs/rules.md has the equations."""

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg.optim._base import Optimizer
from thalweg.optim._options import Shared
from thalweg.optim._rule import Rule


class AdEMAMix(Optimizer):
    """AdamW with a second, much slower moving average of the gradient (Pagliardini et al. 2024).

    It takes the hyperparameters and checkpoints of `bitsandbytes.optim.AdEMAMix`. With `state_bits=8`, the
    slow average is kept in bf16.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The decay rates of the gradient's fast average, of its square's, and of its slow average.
        alpha: The slow average's weight in the update.
        t_alpha: The number of steps over which `alpha` rises from 0. None means no warm-up.
        t_beta3: The number of steps over which the slow average's half-life rises from the fast one's.
        eps: Added to the denominator for numerical stability.
        weight_decay: Decoupled weight decay: each step multiplies the weights by `1 - lr * weight_decay`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.AdEMAMix(model.parameters(), lr=1e-3, t_alpha=10_000, t_beta3=10_000)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("AdEMAMix")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())

"""Lion, which steps by the sign of its momentum. docs/rules.md has the equations."""

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg.optim._base import Optimizer
from thalweg.optim._options import Betas, Shared
from thalweg.optim._rule import Rule


class Lion(Optimizer):
    """Lion, which updates each weight by the sign of its momentum (Chen et al. 2023).

    It keeps one state tensor for each parameter, where Adam keeps two.

    Args:
        lr: The learning rate, as a float or a tensor.
        betas: The momentum's weight in the update, and the decay rate of the momentum itself.
        weight_decay: Decoupled weight decay: each step multiplies the weights by `1 - lr * weight_decay`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = thalweg.optim.Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> opt.step()
    """

    _rule = Rule("Lion")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        **shared: Unpack[Shared],
    ) -> None:
        self._set_up(locals())

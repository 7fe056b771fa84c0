"""The one way to put other weights into a user's model, and to give it back exactly as it was.

Weights are written in training mode, and the modes are then restored. A module that folds one weight into
another when it evaluates, or keeps a table made from them, then does so with the new ones.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from thalweg._engine import modules
from thalweg._engine.tensors import local, mark_written
from thalweg._roles import same_bits
from thalweg._uninterrupted import uninterrupted


class Copies:
    """Some tensors' values, to be put back any number of times."""

    def __init__(self, tensors: Iterable[Tensor], *, via_cpu: bool = False) -> None:
        self.tensors = list({id(tensor): tensor for tensor in tensors if not is_lazy(tensor)}.values())
        self._copies = [local(t).detach().to("cpu" if via_cpu else t.device, copy=True) for t in self.tensors]
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self.tensors]

    def by_id(self) -> dict[int, Tensor]:
        return dict(zip(map(id, self.tensors), self._copies, strict=True))

    def were_written(self) -> bool:
        """Quick, but blind to a write through `.data`."""
        return self._read_versions() != self._versions

    def changed(self) -> list[Tensor]:
        pairs = zip(self.tensors, self._copies, strict=True)
        return [
            t
            for t, copy in pairs
            if t.layout == torch.strided and not same_bits(local(t).to(copy.device), copy)
        ]

    def put_back(self) -> None:
        if not self.tensors:
            return
        with torch.inference_mode():  # This way both kinds of tensor can be written.
            for tensor, copy in zip(self.tensors, self._copies, strict=True):
                shard = local(tensor)
                if (
                    shard.shape != copy.shape or shard.dtype != copy.dtype
                ):  # It was resized or cast meanwhile.
                    with torch.inference_mode(mode=False):
                        tensor.data = copy.to(shard.device, copy=True)
                else:
                    modules.copy_into(shard, copy)
        mark_written(*self.tensors)
        self._versions = self._read_versions()


class Buffers:
    """Which buffers a model has. A forward pass may add or replace some."""

    def __init__(self, all_modules: Iterable[nn.Module]) -> None:
        self._held = [(module._buffers, dict(module._buffers)) for module in all_modules]

    def put_back(self) -> None:
        for buffers, own in self._held:
            for key in [key for key in dict(buffers) if key not in own] if len(buffers) != len(own) else ():
                del buffers[key]
            for key, buffer in own.items():
                buffers[key] = buffer


class Loan:
    """A model that is lent. See `lent`."""

    def __init__(
        self, model: nn.Module, params: Iterable[Tensor], undo: contextlib.ExitStack, *, via_cpu: bool
    ) -> None:
        self.modes = modules.Modes(model)
        self.buffers = Buffers(self.modes.modules)
        self.undo = undo
        """Runs first when the loan ends."""
        self._model = model
        self._own_modes = self.modes.get()
        params = list(params)
        near = folded_into(self.modes.modules, params) if self.modes.matter else []
        self._own = Copies([*params, *near, *model.buffers()], via_cpu=via_cpu)
        self._unfolded = Copies(())
        self._via_cpu = via_cpu

    def _open(self) -> None:
        if self.modes.matter and not all(self._own_modes):
            self.modes.switch(training=True)
            self._unfolded = Copies(self._own.changed(), via_cpu=self._via_cpu)

    def own_values(self) -> dict[int, Tensor]:
        """By a tensor's id, what its local shard will be set back to."""
        return self._own.by_id()

    def to_training(self) -> None:
        """Make the model ready to be written. Unfolding a weight is not exact, so that is put back."""
        self.modes.switch(training=True)
        self._unfolded.put_back()

    def write(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Give each of some lent tensors new values, and leave the model in its own modes."""
        self.to_training()
        for target, source in pairs:
            modules.assign(target, source)
        self.modes.set(self._own_modes)

    def _close(self) -> None:
        modules.reshard(self._model)
        try:
            if self.modes.matter:
                self.modes.switch(training=True)
                self.buffers.put_back()
                self._own.put_back()
                self._unfolded.put_back()
            self.modes.set(self._own_modes)
        finally:
            self.buffers.put_back()
            self._own.put_back()


def folded_into(all_modules: Iterable[nn.Module], params: list[Tensor]) -> list[Tensor]:
    """What these may be folded into: the parameters of a module that acts on its mode, and its children's."""
    lent = set(map(id, params))
    found: list[Tensor] = []
    for module in filter(modules.acts_on_mode, all_modules):
        own = [param for member in (module, *module.children()) for param in member.parameters(recurse=False)]
        found += own if not lent.isdisjoint(map(id, own)) else []
    return found


@uninterrupted
def lent(
    model: nn.Module,
    params: Iterable[Tensor],
    start: Callable[[Loan], object] = lambda loan: None,
    *,
    via_cpu: bool = False,
) -> Iterator[Loan]:
    """On exit, also by an error or Ctrl-C, these parameters and the buffers and modes are as they were.

    Signals wait for `start`, so that it can safely change more, and add that to the loan's `undo`.
    """
    modules.reshard(model)
    with contextlib.ExitStack() as undo:
        loan = Loan(model, params, undo, via_cpu=via_cpu)
        undo.callback(loan._close)
        loan._open()
        start(loan)
        yield loan

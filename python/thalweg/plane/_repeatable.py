"""Gives every point the same random state and the same batch-norm batches."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg._compat import tree_leaves, tree_map_only

MAX_HELD_BYTES = 8 << 30
MAX_HELD_BATCHES = 200_000


@contextlib.contextmanager
def seeded(model: nn.Module, loader: object, seed: int) -> Iterator[Callable[[], None]]:
    """Yield a function that seeds PyTorch, NumPy, Python and the loader. On exit all are as they were."""
    devices = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    own = [
        getattr(holder, "generator", None) for holder in (loader, getattr(loader, "sampler", None), sampler)
    ]
    generators = [
        torch.default_generator,
        *(torch.cuda.default_generators[index] for index in devices),
        *(generator for generator in own if isinstance(generator, torch.Generator)),
    ]

    def reseed() -> None:
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            generator.manual_seed(seed)

    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for generator in generators:
            undo.callback(generator.set_state, generator.get_state())
        reseed()
        yield reseed


class Batches:
    """A loader's batches, read once. Each pass gets copies, since a model may change its input in place."""

    def __init__(self, loader: Iterable[Any], count: int | None, *, whole: bool, only_read: bool) -> None:
        """Unless `whole`, only a pair's input is kept. If they are `only_read`, passes share them."""
        self._only_read = only_read
        self._batches = []
        self.tensors: list[Tensor] = []
        size = 0
        for batch in itertools.islice(loader, count):
            first = not whole and isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor)
            self._batches.append(_copy(batch[0] if first else batch))
            tensors = [leaf for leaf in tree_leaves(self._batches[-1]) if isinstance(leaf, Tensor)]
            self.tensors += tensors
            size += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
            if count is None and (size > MAX_HELD_BYTES or len(self._batches) > MAX_HELD_BATCHES):
                raise ValueError(
                    f"bn_loader's batches are held in memory, and it has over {MAX_HELD_BYTES >> 30} GB or "
                    f"{MAX_HELD_BATCHES:,} of them: say how many to use with bn_batches (--bn-batches). "
                    "A few thousand examples are enough"
                )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches) if self._only_read else map(_copy, self._batches)


def _copy(batch: Any) -> Any:
    return batch.clone() if isinstance(batch, Tensor) else tree_map_only(Tensor, Tensor.clone, batch)

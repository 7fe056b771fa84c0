"""CUDA graphs: PyTorch's operations and the driver's launches, in the order in which they were captured."""

import contextlib

import torch
from torch.utils._pytree import tree_map_only

from mock_gpu.device import current, driver, holder_of, on_gpu, poison, tensors_in, unmocked


class Graph:
    def __init__(self):
        self._work = []
        self._launches = 0

    def record(self, func, args, kwargs):
        """Return an operation's results, which have no values until a replay. Nothing is written."""
        named = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
        is_written = {one.name: one.alias_info and one.alias_info.is_write for one in func._schema.arguments}
        written = tensors_in([value for name, value in named.items() if is_written[name]])
        spares = {id(tensor): tensor.clone() for tensor in written}
        owners = {id(spares[id(tensor)]): tensor for tensor in written}
        spare_args, spare_kwargs = tree_map_only(torch.Tensor, lambda t: spares.get(id(t), t), (args, kwargs))
        result = tree_map_only(
            torch.Tensor, lambda t: owners.get(id(t), t), func(*spare_args, **spare_kwargs)
        )

        old = [holder_of(tensor) for tensor in tensors_in(list(named.values()))]
        new = {
            index: tensor.detach()
            for index, tensor in enumerate(tensors_in(result))
            if not any(holder_of(tensor) is holder for holder in old)
        }
        if written or new:
            # A graph has the addresses of GPU tensors, and the values of CPU scalars.
            fixed = tree_map_only(
                torch.Tensor, lambda t: t.detach() if on_gpu(t) else t.clone(), (args, kwargs)
            )
            self._take_launches()
            self._work.append(lambda: _repeat(func, *fixed, new))
            for tensor in new.values():
                poison(tensor)
        return result

    def _take_launches(self):
        first, self._launches = self._launches, driver().mock_driver_captured()
        self._work.append(lambda end=self._launches: _launch(first, end))

    def replay(self):
        with unmocked():
            for work in self._work:
                work()


def _repeat(func, args, kwargs, outputs):
    results = tensors_in(func(*args, **kwargs))
    for index, output in outputs.items() if "empty" not in func.__name__ else ():
        output.copy_(results[index])


def _launch(first, end):
    if error := driver().mock_driver_replay(first, end):
        raise RuntimeError(error.decode())


@contextlib.contextmanager
def capture(graph):
    device = current()
    device.wait("starting a capture")
    device.graph, graph._launches = graph, driver().mock_driver_captured()
    driver().mock_driver_begin_capture()
    try:
        yield
    finally:
        driver().mock_driver_end_capture()
        graph._take_launches()
        device.graph = None

"""A GPU for machines that have none: CPU tensors that say they are on `cuda:0`, and the mock driver.

The library compiles, loads and launches its real kernels, and `tests/mock_driver` runs their PTX. The mock
refuses what PyTorch would, and answers PyTorch's own calls, so that one test serves it and a real GPU:

- GPU and CPU tensors do not mix, and a collective takes only GPU tensors, as under NCCL.
- In a capture, or after `torch.cuda.set_sync_debug_mode("error")`, a read by the host or a copy between
  devices raises.
- A captured graph runs nothing, and then replays both PyTorch's operations and our launches.
- `torch.cuda.memory_stats()` counts allocations.
- Until the host waits, a non-blocking copy to it holds NaNs, and reading a kernel's pinned memory raises.
"""

import contextlib

from mock_gpu import dlpack, operations, runtime
from mock_gpu.device import LIBRARY, STREAM, driver, start

__all__ = ["LIBRARY", "STREAM", "driver", "gpu"]


@contextlib.contextmanager
def gpu(*, is_announced=False):
    """While it lasts, `cuda` is the mock. It gives the `Device` that holds the mock's state.

    Libraries remember what `torch.cuda.is_available()` said, so announce it only to a whole program.
    """
    with dlpack.exchange(), runtime.calls(is_announced=is_announced), operations.modes():
        yield start()

"""Notices writes to tensors of which there is no copy."""

from collections.abc import Collection, Mapping

from torch import Tensor

from thalweg._compat import version_of
from thalweg._engine.kernels import Kernels
from thalweg._engine.tensors import is_capturing, is_dense, local


class Watch:
    """Keeps a fingerprint of all the elements of each tensor. Loading the same values is no change."""

    def __init__(self) -> None:
        self._kernels = Kernels()
        self._seen: dict[str, tuple[int, Tensor | None]] = {}

    def changed(self, tensors: Mapping[str, Tensor], *, closely: bool = True) -> list[str]:
        """Those that differ from when they were last given. Reading a tensor waits for its GPU.

        Unless it looks `closely`, it reads only those whose versions have moved, so it misses `.data`.
        """
        names = []
        for name, tensor in tensors.items():
            version, before = self._seen.get(name, (-1, None))
            if (closely or version != version_of(tensor)) and not is_capturing(tensor):
                now = self._kernels.fingerprint(tensor) if is_dense(local(tensor)) else None
                self._seen[name] = version_of(tensor), now
                names += [name] if before is not None and now is not None and now != before.to(now) else []
        return names

    def keep_only(self, names: Collection[str]) -> None:
        self._seen = {name: seen for name, seen in self._seen.items() if name in names}

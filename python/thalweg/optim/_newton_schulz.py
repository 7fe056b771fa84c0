"""Orthogonalises matrices, as Muon does, with PyTorch's matrix products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thalweg._engine import shards


@functools.cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the processor has instructions for it. Elsewhere it is 20 times as slow as float32."""
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        fast = native and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if fast else torch.float32


def orthogonalise(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Take a stack of matrices, which is overwritten. The Gram matrix is that of the shorter side.

    A step is X = (a + P)X, where P is a polynomial of the Gram matrix. If one side is twice the other or
    more, it is cheaper to work out the next P from this one, and apply both steps to X at once. In bf16 that
    is about as accurate as single steps, and three at once are not.
    """
    a, b, c = coefficients
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    tall = x.shape[1] > x.shape[2]
    in_pairs = max(x.shape[1:]) >= 2 * min(x.shape[1:])
    while steps > 0:
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)
        constant, polynomial = a, torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        steps -= 1
        if in_pairs and steps > 0:
            half = torch.baddbmm(gram, gram, polynomial, beta=a)
            gram = torch.baddbmm(half, polynomial, half, beta=a)
            second = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            constant, polynomial = (
                a * a,
                torch.baddbmm(polynomial, second, polynomial, beta=a).add_(second, alpha=a),
            )
            steps -= 1
        x = torch.baddbmm(x, *((x, polynomial) if tall else (polynomial, x)), beta=constant)
    return x


def on_one_rank_each(stack: Tensor, param: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to a stack of whole tensors, given a stack of shards that are cut as `param` is."""
    from torch.distributed.tensor import DTensor, Shard

    def moved_up(placement: Any) -> Any:
        if not hasattr(placement, "dim"):
            return placement
        more = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
        return type(placement)(placement.dim % param.ndim + 1, **more)

    mesh, shape = param.device_mesh, torch.Size((len(stack), *param.shape))
    cut, dealt = [moved_up(placement) for placement in param.placements], [Shard(0)] * mesh.ndim

    def exchange(part: Tensor, before: list[Any], after: list[Any]) -> Tensor:
        stride = torch.empty(shape, device="meta").stride()
        whole = DTensor.from_local(part, mesh, before, run_check=False, shape=shape, stride=stride)
        result = whole.redistribute(mesh, after)
        return shards.shard_of(result, result)

    own = exchange(stack, cut, dealt)
    return exchange(function(own) if len(own) else own, dealt, cut)

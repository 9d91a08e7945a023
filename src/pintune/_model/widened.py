"""A half-precision weight that acts as a float32 one, and takes no more memory for it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# Numbers that are widened at once. A CPU is quickest while they stay in its cache.
CPU_PIECE, DEVICE_PIECE = 2**20, 2**26
_LOOKUPS = {aten.embedding.default, aten.index.Tensor, aten.index_select.default}


class Widened(Tensor):
    """Each operation casts what it needs. Autograd saves this tensor, and so no cast either."""

    stored: Tensor

    @staticmethod
    def __new__(cls, stored: Tensor) -> "Widened":
        self: Any = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            strides=stored.stride(),
            storage_offset=stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )
        self.stored = stored
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Widened):
            if func.is_view and func is not aten.view.dtype:
                return tree_map_only(Tensor, Widened, func(first.stored, *args[1:], **kwargs))
            if func in _LOOKUPS:
                return func(first.stored, *args[1:], **kwargs).float()
        elif args and isinstance(args[-1], Widened) and not kwargs:
            if func is aten.mm.default:
                return _product(first, args[1].stored)
            if func is aten.addmm.default and not isinstance(args[1], Widened):
                return _product(args[1], args[2].stored).add_(args[0])
            if func is aten.bmm.default and not args[1].stride(0):  # One matrix for all.
                flat = _product(args[0].flatten(0, 1), args[1].stored[0])
                return flat.unflatten(0, args[0].shape[:2])
        args, kwargs = tree_map_only(Widened, lambda own: own.stored.float(), (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return nn.Parameter(self.stored.float(), requires_grad=False)


def _product(x: Any, weight: Tensor) -> Tensor:
    """``x @ weight``, with the weight cut along the axis that keeps each piece in one block."""
    most = CPU_PIECE if weight.is_cpu else DEVICE_PIECE
    if weight.numel() <= most:
        return x.mm(weight.float())
    if weight.stride(0) < weight.stride(1):
        pieces = weight.split(max(1, most // len(weight)), 1)
        return torch.cat([x.mm(piece.float()) for piece in pieces], 1)
    rows, total = max(1, most // weight.shape[1]), x.new_zeros(len(x), weight.shape[1])
    for part, piece in zip(x.split(rows, 1), weight.split(rows), strict=True):
        total.addmm_(part, piece.float())
    return total

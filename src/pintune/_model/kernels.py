"""Quicker matrix products for the solver, on processors where PyTorch's own are slow.

PyTorch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. It also
ships oneDNN, which uses it, and is over twice as quick there. Both compute in float32, but they sum
in different orders. A model is served with PyTorch's own, so no verdict comes from the others.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pintune._model.widened import Widened

aten = torch.ops.aten
# Every operation then passes through Python, which costs a smaller model all that it would gain.
SMALLEST_MODEL = 2**20
# In multiplications. A smaller one won't repay the kernel that oneDNN compiles for each new shape.
SMALLEST_PRODUCT = 2**21
ONE_OFF = 256  # Times that, for sizes that aren't round as a weight's are, and so seldom recur.


@cache
def mkl_is_slow() -> bool:
    backends: Any = torch.backends
    features = torch.cpu.get_capabilities()
    amd = features.get("sse4a")  # No other maker has these instructions.
    libraries = backends.mkl.is_available() and backends.mkldnn.is_available()
    return bool(amd and features.get("avx512_f") and libraries)


def has_quick_products(model: nn.Module) -> bool:
    if not mkl_is_slow():
        return False
    suited = (own for own in model.parameters() if own.is_cpu and own.dtype != torch.float64)
    return sum(own.numel() for own in suited) >= SMALLEST_MODEL


def quick_products(model: nn.Module) -> AbstractContextManager[Any]:
    """For all that this thread does in the block, backward passes too."""
    return _OneDnn() if has_quick_products(model) else nullcontext()


def own_products() -> AbstractContextManager[Any]:
    """PyTorch's own again, for a result that must not depend on the solver's kernels."""
    return _disable_current_modes()


class _OneDnn(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            if Widened in types:
                return NotImplemented  # It goes first, and the products of its pieces come back.
            if not types and not kwargs and all(map(_is_plain, args)) and _is_large(*args[-2:]):
                return _PRODUCTS[func](*args)
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.layout == torch.strided


def _is_large(left: Tensor, right: Tensor) -> bool:
    """Shapes that don't fit are left to PyTorch, whose error names them."""
    fit = left.ndim == right.ndim == 2 and left.shape[1] == len(right)
    recurs = all(size == _rounded_up(size) for size in right.shape)
    return fit and len(left) * right.numel() >= SMALLEST_PRODUCT * (1 if recurs else ONE_OFF)


def _mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is quick on a matrix without gaps, by rows or by columns, and very slow on others."""
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    if missing := _rounded_up(rows := len(left)) - rows:
        left = torch.cat([left, left.new_zeros(missing, left.shape[1])])
    return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")[:rows]


def _rounded_up(rows: int) -> int:
    """oneDNN keeps a megabyte or so for each shape, and batches of text have any number of rows."""
    unit = max(8, 1 << max(0, rows.bit_length() - 4))
    return -(-rows // unit) * unit


def _addmm(added: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if added.shape == right.shape[1:]:
        return _mm(left, right, added.contiguous())
    return _mm(left, right).add_(added)


_PRODUCTS: dict[Any, Any] = {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.addmm_.default: lambda total, left, right: total.add_(_mm(left, right)),
}

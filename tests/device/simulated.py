"""A stand-in for an accelerator. It computes on the CPU, and mixes with CPU tensors as CUDA does.

So a tensor made on the wrong device fails here too. It says nothing of CUDA's kernels or speed.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default
INDEXING += (aten._index_put_impl_.default,)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        self.values = values
        return self

    def __repr__(self):
        return f"Remote({self.values})"

    def tolist(self):
        return self.values.tolist()

    def data_ptr(self):
        return self.values.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class Simulated(TorchDispatchMode):
    """Inside it, ``DEVICE`` holds values. ``trips`` counts what came back to the host."""

    def __init__(self, float64=True):
        super().__init__()
        self.trips, self.float64 = 0, float64

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = _run(func, args, kwargs or {})
        if isinstance(result, Remote) and result.dtype == torch.float64 and not self.float64:
            raise TypeError(f"{func}: this device has no float64")
        fetches = func in (aten._local_scalar_dense.default, aten._to_copy.default)
        self.trips += fetches and isinstance(args[0], Remote) and not isinstance(result, Remote)
        return result


@contextmanager
def foreign_nodes():
    """Give CPU kernels to cuDNN's batch norm and to Apple's linear, so that their nodes appear."""

    def norm(x, weight, bias, mean, variance, training, momentum, eps):
        found = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
        return *found, torch.empty(0, dtype=torch.uint8)

    def linear(x, weight, bias=None):
        return x @ weight.T + (0 if bias is None else bias)

    def linear_backward(x, grad, weight, wanted):
        flat = grad.reshape(-1, len(weight))
        return grad @ weight, flat.T @ x.reshape(len(flat), -1), flat.sum(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_batch_norm", norm, "CPU")
        library.impl("linear", linear, "CPU")
        library.impl("linear_backward", linear_backward, "CPU")
        yield


def _run(func, args, kwargs):
    tensors = [v for v in tree_leaves((args, kwargs)) if isinstance(v, torch.Tensor)]
    remote = any(isinstance(v, Remote) for v in tensors)
    if not remote and kwargs.get("device") != DEVICE:
        return func(*args, **kwargs)
    if func in INDEXING and isinstance(args[0], Remote):
        tensors = [v for v in args[2:] if isinstance(v, torch.Tensor)]
    local = [v for v in tensors if not isinstance(v, Remote) and v.ndim]
    if remote and local and func is not aten.copy_.default:
        raise RuntimeError(f"{func}: expected all tensors to be on the same device")
    plain, options = tree_map_only(Remote, lambda v: v.values, (args, kwargs))
    if options.get("device") == DEVICE:
        options["device"] = torch.device("cpu")
    result = func(*plain, **options)
    if kwargs.get("device") == torch.device("cpu"):
        return result
    if func is aten.copy_.default:
        return args[0]
    result = tree_map(lambda v: Remote(v) if isinstance(v, torch.Tensor) else v, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if remote else result

"""The operators of ONNX that a network may have, in PyTorch. The first axis is the batch's."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **own: Any) -> Tensor:
    alpha, beta, weight = own.get("alpha", 1), own.get("beta", 1), b if own.get("transB") else b.T
    a = a.T if own.get("transA") else a
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return functional.linear(a, weight, c)
    return alpha * functional.linear(a, weight) + (0 if c is None else beta * c)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **own: Any) -> Tensor:
    axes = weight.ndim - 2
    if own.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise ValueError("its padding is automatic; export it with its pads stated")
    pads, ones = own.get("pads", [0] * 2 * axes), [1] * axes
    if pads[:axes] != pads[axes:]:
        x, pads = functional.pad(x, _paired(pads)), [0] * axes
    options = own.get("strides", ones), pads[:axes], own.get("dilations", ones)
    return torch.convolution(x, weight, bias, *options, False, [0] * axes, own.get("group", 1))


def _paired(pads: Sequence[int]) -> list[int]:
    """ONNX lists all beginnings and then all ends. PyTorch has pairs, from the last axis."""
    half = len(pads) // 2
    return [own for axis in reversed(range(half)) for own in (pads[axis], pads[half + axis])]


def _pad(x: Tensor, pads: Any, value: Any = 0.0, mode: bytes = b"constant") -> Tensor:
    if mode != b"constant":
        raise ValueError("it pads with other than a constant")
    return functional.pad(x, _paired(_listed(pads)), value=float(value or 0))


def _batch_norm(x: Tensor, *given: Tensor, epsilon: float = 1e-5, **own: Any) -> Tensor:
    scale, bias, mean, variance = given
    return functional.batch_norm(
        x, mean, variance, scale, bias, bool(own.get("training_mode")), eps=epsilon
    )


def _reshape(x: Tensor, shape: Any, **_: Any) -> Tensor:
    sizes = [size or x.shape[axis] for axis, size in enumerate(_listed(shape))]
    return x.reshape(len(x), *(sizes[1:] or sizes))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    index, count = [slice(None)] * x.ndim, len(starts)
    given = (
        range(count) if axes is None else axes,
        starts,
        ends,
        [1] * count if steps is None else steps,
    )
    for axis, *own in zip(*map(_listed, given), strict=True):
        index[axis] = slice(*own)
    return x[tuple(index)]


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze([a for a in (range(x.ndim) if axes is None else _listed(axes)) if a % x.ndim])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    for axis in sorted(own % (x.ndim + len(axes)) for own in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


def _listed(numbers: Any) -> list[int]:
    return [int(own) for own in numbers]


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": operator.add,
    "BatchNormalization": _batch_norm,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Div": operator.truediv,
    "Dropout": lambda x, *_, **__: x,
    "Flatten": lambda x, axis=1: x.flatten(1),
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "Identity": lambda x: x,
    "MatMul": operator.matmul,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Pad": _pad,
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Sub": operator.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm=None: x.permute(perm or [*range(x.ndim)][::-1]),
    "Unsqueeze": _unsqueeze,
}

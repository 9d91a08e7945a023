"""The ways a parameter enters a forward pass, read from nodes of the autograd graph.

A use turns the gradient at its node's output into the gradient of its parameter, kept apart by
*position*: the entries of the node's leading axes, each of which belongs to one sample. Gradients
arrive stacked, ``(passes, *output shape)``. The ``_saved_*`` attributes are those of PyTorch's
"Autograd mechanics", and vary between its versions. If one changes its meaning, the self-check
notices. If one is missing, the use is not recognised: so a reader takes settings at once and
tensors through ``_saved``, and its closures never touch the node.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Product:
    """A weight matrix times its inputs: the gradient is ``Σ_t g_t a_tᵀ``, and is never built."""

    node: Any
    inputs: Callable[[], Tensor]  # a: (positions, tokens, d_in), or token ids with d_in = 1
    grads: Callable[[Tensor], Tensor]  # g: (passes, positions, tokens, d_out)
    flipped: bool  # The parameter is stored (d_in, d_out).
    lookup: bool = False  # The inputs are ids. Reading them to see could run the model again.


@dataclass(frozen=True, eq=False)
class Direct:
    """A use whose gradient is small enough to build."""

    node: Any
    terms: Callable[[Tensor], Tensor]  # (passes, positions, parameter size)


Use = Product | Direct


def recognise(node: Any, slot: int, shape: torch.Size, transposed: bool) -> Use | None:
    """The use of a parameter of ``shape`` as argument ``slot`` of ``node``, if it is known."""
    name = node.name()
    try:
        if name in ("MmBackward0", "AddmmBackward0") and slot == len(node.next_functions) - 1:
            return _matrix(node, flipped=not transposed)
        reader = None if transposed else _READERS.get(name)
        return reader(node, slot, shape) if reader else None
    except AttributeError:
        return None


def shared_lookup(node: Any, child: Any, shape: torch.Size) -> Use | None:
    """``child`` looks up rows of a table once, and ``node`` adds them to every sample.

    Position embeddings are used so. Only the gradient at the sum keeps the samples apart.
    """
    try:
        if node.name() != "AddBackward0":
            return None
        full, own = (n._input_metadata[0].shape for n in (node, child))  # Of their outputs.
        first = own[0] if len(own) == len(full) else 1
        if node._saved_alpha != 1 or first == full[0] or full[-1] != own[-1]:
            return None
        use = _embedding(child, 0, shape, full[:-1])
        return use and replace(use, node=node)
    except AttributeError:
        return None


def _saved(node: Any, *names: str) -> list[Callable[[], Tensor]]:
    """Saved tensors, looked up now and read later: under checkpointing, reading recomputes them."""
    return [partial(getattr(type(node), f"_saved_{name}").__get__, node) for name in names]


def _matrix(node: Any, flipped: bool) -> Use:
    biased = node.name() == "AddmmBackward0"
    alpha = node._saved_alpha if biased else 1
    (x,) = _saved(node, "mat1" if biased else "self")
    return Product(
        node,
        lambda: x()[:, None],
        lambda g: (g if alpha == 1 else g * alpha)[:, :, None],
        flipped,
    )


def _linear(node: Any, slot: int, shape: torch.Size) -> Use | None:
    """Apple's GPUs have one node for a whole layer."""
    if slot != 1:
        return _broadcast(node, shape) if slot else None
    (x,) = _saved(node, "input")
    return Product(
        node,
        lambda: x().reshape(-1, 1, shape[-1]),
        lambda g: g.reshape(len(g), -1, 1, shape[:-1].numel()),
        False,
    )


def _broadcast(node: Any, shape: torch.Size, factor: Callable[[], Any] | None = None) -> Use:
    """A parameter that is added to a tensor, or multiplied by ``factor``, with broadcasting."""
    while shape and shape[0] == 1:
        shape = shape[1:]

    def terms(g: Tensor) -> Tensor:
        g = g if factor is None else g * factor()
        g = g.reshape(len(g), -1, *g.shape[g.ndim - len(shape) :])
        return g.sum_to_size(*g.shape[:2], *shape).reshape(*g.shape[:2], -1)

    return Direct(node, terms)


def _bias(node: Any, slot: int, shape: torch.Size) -> Use | None:
    return _broadcast(node, shape) if slot == 0 and node._saved_beta == 1 else None


def _sum(node: Any, slot: int, shape: torch.Size) -> Use | None:
    return _broadcast(node, shape) if node._saved_alpha == 1 else None


def _scale(node: Any, slot: int, shape: torch.Size) -> Use:
    return _broadcast(node, shape, *_saved(node, "self" if slot else "other"))


def _layer_norm(node: Any, slot: int, shape: torch.Size) -> Use | None:
    if slot != 1:
        return _broadcast(node, shape) if slot else None
    x, mean, rstd = _saved(node, "input", "result1", "result2")
    return _broadcast(node, shape, lambda: (x() - mean()) * rstd())


def _per_channel(node: Any, factor: Callable[[], Tensor] | None = None) -> Use:
    def terms(g: Tensor) -> Tensor:
        g = g.reshape(*g.shape[:3], -1)
        return (g if factor is None else g * factor().reshape(g.shape[1:])).sum(3)

    return Direct(node, terms)


def _batch_norm(node: Any, slot: int, shape: torch.Size) -> Use | None:
    if slot == 0 or node._saved_training:
        return None
    if slot == 2:
        return _per_channel(node)
    x, mean, variance = _saved(node, "input", "running_mean", "running_var")
    eps = node._saved_epsilon if node.name() == "CudnnBatchNormBackward0" else node._saved_eps
    return _per_channel(node, lambda: F.batch_norm(x(), mean(), variance(), eps=eps))


def _group_norm(node: Any, slot: int, shape: torch.Size) -> Use | None:
    if slot != 1:
        return _per_channel(node) if slot else None
    x, mean, rstd = _saved(node, "input", "result1", "result2")

    def normalised() -> Tensor:
        centre = mean().reshape(-1, 1)  # One for each group of each sample.
        return (x().reshape(len(centre), -1) - centre) * rstd().reshape(-1, 1)

    return _per_channel(node, normalised)


def _convolution(node: Any, slot: int, shape: torch.Size) -> Use | None:
    if slot == 2:
        return _per_channel(node)
    if slot == 0 or node._saved_transposed:
        return None
    kernel, groups = shape[2:], node._saved_groups
    padding = [p for p in reversed(node._saved_padding) for _ in range(2)]
    spans = list(zip(kernel, node._saved_stride, node._saved_dilation, strict=True))
    (images,) = _saved(node, "input")

    def patches() -> Tensor:
        """``(images, places, channels × kernel)``, for any number of spatial axes."""
        x = F.pad(images(), padding)
        for axis, (size, stride, dilation) in enumerate(spans):
            x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        width = x.shape[1] * math.prod(kernel)
        return x.movedim(1, 1 + len(kernel)).contiguous().view(len(x), -1, width)

    def grads(g: Tensor) -> Tensor:
        return g.flatten(3).transpose(2, 3).contiguous()

    def grouped(g: Tensor) -> Tensor:
        a, g = patches().unflatten(2, (groups, -1)), grads(g).unflatten(3, (groups, -1))
        return torch.einsum("qptgo,ptgi->qpgoi", g, a).flatten(2)

    return Product(node, patches, grads, False) if groups == 1 else Direct(node, grouped)


def _embedding(
    node: Any, slot: int, shape: torch.Size, spread: Sequence[int] | None = None
) -> Use | None:
    if node._saved_scale_grad_by_freq:
        return None
    padding = node._saved_padding_idx  # With none, −1 comes back unsigned.
    (indices,) = _saved(node, "indices")

    def ids() -> Tensor:
        return (indices() if spread is None else indices().expand(spread)).reshape(-1, 1, 1).long()

    def grads(g: Tensor) -> Tensor:
        g = g.reshape(len(g), -1, 1, shape[1])
        return g * (ids() != padding) if 0 <= padding < shape[0] else g

    return Product(node, ids, grads, True, lookup=True)


_READERS: dict[str, Callable[[Any, int, torch.Size], Use | None]] = {
    "AddmmBackward0": _bias,
    "LinearBackward0": _linear,
    "AddBackward0": _sum,
    "MulBackward0": _scale,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeBatchNormBackward0": _batch_norm,
    "CudnnBatchNormBackward0": _batch_norm,
    "NativeGroupNormBackward0": _group_norm,
    "ConvolutionBackward0": _convolution,
    "EmbeddingBackward0": _embedding,
}

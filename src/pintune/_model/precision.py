"""Half-precision models are solved in float32 and rounded back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.kernels import quick_products
from pintune._model.state import finish
from pintune._model.widened import Widened

HALVES = (torch.float16, torch.bfloat16)
WITHOUT_FLOAT64 = {"mps"}  # Apple's GPUs.
LARGE = 2**18  # Numbers. A copy of a smaller tensor takes no memory to speak of.

Rounding = Callable[[Sequence[Tensor]], list[Tensor]]  # From the solver's values to stored ones.
Storage = Callable[[Sequence[Tensor]], Rounding]  # For parameters that have stored values now.


def has_float64(tensor: Tensor) -> bool:
    return tensor.device.type not in WITHOUT_FLOAT64


def rounding_noise(dtype: torch.dtype) -> float:
    """How much outputs of size 1 may differ between two batchings of the same input."""
    return torch.finfo(dtype).eps * (2 if dtype in HALVES else 128)


def is_half(model: nn.Module) -> bool:
    return any(parameter.dtype in HALVES for parameter in model.parameters())


@contextmanager
def solvers_view(model: nn.Module) -> Iterator[None]:
    """In float32 at least, and by the quickest kernels. No verdict is given in this block."""
    with widened(model), quick_products(model):
        yield


@contextmanager
def widened(model: nn.Module, *, whole: bool = False) -> Iterator[None]:
    """Compute in float32. The original tensors return untouched.

    Unless the ``whole`` model is wanted in memory, large frozen weights are cast as they are used.
    """
    places = [] if whole else _large_and_frozen(model)
    lazy = {p: nn.Parameter(Widened(p.detach()), requires_grad=False) for *_, p in places}
    tensors = chain(model.parameters(), model.buffers())
    halves = [(t, t.data) for t in tensors if t.dtype in HALVES and t not in lazy]
    # FlashAttention refuses float32. A transformers model asks its config which to use.
    configs = (vars(module).get("config") for module in (model.modules() if halves else ()))
    flashing: dict[int, tuple[Any, str]] = {
        id(config): (config, name)
        for config in configs
        if "flash" in (name := str(getattr(config, "_attn_implementation", "")))
    }

    def restore() -> None:
        for config, name in flashing.values():
            config._attn_implementation_internal = name
        for tensor, original in halves:
            tensor.data = original
        for members, name, parameter in places:
            members[name] = parameter

    try:
        for tensor, original in halves:
            tensor.data = original.float()
        for members, name, parameter in places:
            members[name] = lazy[parameter]
        for config, _ in flashing.values():
            config._attn_implementation_internal = "eager"
        yield
    finally:
        finish(restore)


def _large_and_frozen(model: nn.Module) -> list[tuple[dict[str, Any], str, nn.Parameter]]:
    """With their places. A recurrent layer keeps its own list of its weights."""
    return [
        (module._parameters, name, own)
        for module in model.modules()
        if not isinstance(module, nn.RNNBase)
        for name, own in module._parameters.items()
        if type(own) is nn.Parameter and own.dtype in HALVES
        if own.numel() >= LARGE and not own.requires_grad
    ]


def in_own_dtype(parameters: Sequence[Tensor]) -> Rounding:
    return partial(rounded, like=parameters)


def rounded(values: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """Round ``values`` to the dtypes of ``like``, up or down by a fixed draw of chance.

    Most entries of a small update are under half a unit in the last place, and rounding to
    nearest would erase them all. This keeps them on average. The draw is the same at every call,
    so that a small correction moves few entries.
    """
    generator = torch.Generator().manual_seed(0)
    result = []
    for value, model in zip(values, like, strict=True):
        near = value.to(model.dtype)
        if model.dtype in HALVES:
            error = value - near
            other = torch.nextafter(near, torch.where(error > 0, torch.inf, -torch.inf).to(near))
            draw = torch.rand(value.shape, generator=generator).to(value.device)
            near = torch.where(draw * (other.float() - near).abs() < error.abs(), other, near)
        result.append(near)
    return result

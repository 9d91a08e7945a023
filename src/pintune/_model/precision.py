"""Half-precision models are solved in float32 and rounded back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.state import finish

HALVES = (torch.float16, torch.bfloat16)
WITHOUT_FLOAT64 = {"mps"}  # Apple's GPUs.


def has_float64(tensor: Tensor) -> bool:
    return tensor.device.type not in WITHOUT_FLOAT64


def rounding_noise(dtype: torch.dtype) -> float:
    """How much outputs of size 1 may differ between two batchings of the same input."""
    return torch.finfo(dtype).eps * (2 if dtype in HALVES else 128)


def is_half(model: nn.Module) -> bool:
    return any(parameter.dtype in HALVES for parameter in model.parameters())


@contextmanager
def widened(model: nn.Module) -> Iterator[None]:
    """Stand float32 copies in for all half tensors. The originals return untouched."""
    halves = [(t, t.data) for t in chain(model.parameters(), model.buffers()) if t.dtype in HALVES]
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

    try:
        for tensor, original in halves:
            tensor.data = original.float()
        for config, _ in flashing.values():
            config._attn_implementation_internal = "eager"
        yield
    finally:
        finish(restore)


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

"""How far an optimizer moves per unit of gradient, measured and not asked for."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

SAMPLE = 2**14  # Coordinates that stand for all.
MEMORY = 0.9
LEAST_COSINE = 0.1


class Rates:
    """Running means of ``‖g‖``, ``‖δ‖`` and ``‖δ‖ cos(δ, −g)``, by a name for each optimizer."""

    def __init__(self) -> None:
        self.means: dict[str, list[float]] = {}
        self._open: tuple[str, Sequence[Tensor], Tensor, Tensor] | None = None

    def of(self, name: str) -> float | None:
        """The learning rate, for plain SGD. ``None`` before the first step.

        With momentum, a gradient goes on acting in later steps, and each step owes that much less
        to its own gradient. Dividing by the cosine between the two counts that in.
        """
        gradient, step, along = self.means.get(name, (0.0, 0.0, 0.0))
        if not gradient:
            return None
        return step / gradient / max(along / step, LEAST_COSINE) if step else 0.0

    def before(self, name: str, parameters: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        stride = _stride(parameters)
        self._open = name, parameters, _sample(parameters, stride), _sample(grads, stride)

    def after(self) -> None:
        if self._open is None:
            return
        (name, parameters, start, grad), self._open = self._open, None
        back = start - _sample(parameters, _stride(parameters))
        gradient, step = float(grad.norm()), float(back.norm())
        if gradient and gradient + step < math.inf:
            seen = gradient, step, float(back @ grad) / gradient
            pairs = zip(self.means.get(name, (0.0, 0.0, 0.0)), seen, strict=True)
            self.means[name] = [MEMORY * old + (1 - MEMORY) * new for old, new in pairs]


def _stride(parameters: Sequence[Tensor]) -> int:
    # Odd, so as not to stay in a few columns of matrices whose sides are powers of two.
    return sum(parameter.numel() for parameter in parameters) // SAMPLE | 1


def _sample(tensors: Iterable[Tensor], stride: int) -> Tensor:
    parts = [tensor.detach().to_dense().reshape(-1)[::stride] for tensor in tensors]
    joined = torch.cat([part.to(parts[0].device) for part in parts])
    return joined.to(torch.promote_types(joined.dtype, torch.float32))

"""Descent that is measured by what it does to other answers, and not by its length.

The harm's curvature is taken as diagonal in a basis of each matrix's own: the product of the
eigenbases of its gradients' rows and columns (EKFAC, arXiv 1806.03884).
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

MOMENTUM = 0.9
RATE = 0.1  # Of Newton's step. The matrices all mend the same fault, and don't know of each other.
TRUST = 0.01  # The root of the most harm that one step may do.
DAMPING = 3.0  # The harm that is charged for changing one weight by the usual size of its matrix.
DRAWS = 64
WIDEST = 1024  # A longer axis keeps its plain basis.


class NaturalDescent:
    def __init__(self, parameters: Sequence[Tensor], probe: Callable[[], Tensor]) -> None:
        """The gradient of ``probe()`` is random, with the curvature for its second moment."""
        self._parameters, self._probe = parameters, probe
        self._momenta = [torch.zeros_like(_matrix(own)) for own in parameters]
        squares = [float(own.square().mean()) for own in parameters]
        self._damping = [DAMPING / (max(own, 1e-4 * max(squares)) or 1.0) for own in squares]
        self.measure()

    def measure(self) -> None:
        """The curvature, at the weights as they are."""
        products = [
            {axis: own.new_zeros(n, n) for axis, n in enumerate(own.shape) if 1 < n <= WIDEST}
            for own in self._momenta
        ]
        for gradients in self._draws():
            for gradient, own in zip(gradients, products, strict=True):
                for axis, product in own.items():
                    rows = gradient.T if axis else gradient
                    product.addmm_(rows, rows.T)
        self._bases = [
            {axis: torch.linalg.eigh(p.double()).eigenvectors.to(p) for axis, p in own.items()}
            for own in products
        ]
        self._curvatures = [*map(torch.full_like, self._momenta, self._damping)]
        for gradients in self._draws():
            for curvature, turned in zip(self._curvatures, self._turned(gradients), strict=True):
                curvature.addcmul_(turned, turned, value=1 / DRAWS)

    def step(self, loss: Tensor, share: float) -> None:
        """A ``share`` of the usual one."""
        for momentum, gradient in zip(self._momenta, self._gradients(loss), strict=True):
            momentum.lerp_(gradient, 1 - MOMENTUM)
        turned = self._turned(self._momenta)
        moves = [*map(torch.div, turned, self._curvatures)]
        length = sum(float((a * b).sum()) for a, b in zip(turned, moves, strict=True)) ** 0.5
        rate = share * TRUST / max(length, TRUST / RATE)
        for parameter, move in zip(self._parameters, self._turned(moves, back=True), strict=True):
            parameter.data.sub_(move.view_as(parameter), alpha=rate)

    def _draws(self) -> Iterator[list[Tensor]]:
        for _ in range(DRAWS):
            with torch.enable_grad():
                probe = self._probe()
            yield self._gradients(probe)

    def _gradients(self, value: Tensor) -> list[Tensor]:
        found = torch.autograd.grad(value, self._parameters, materialize_grads=True)
        return [_matrix(own).nan_to_num(0, 0, 0) for own in found]

    def _turned(self, matrices: Sequence[Tensor], back: bool = False) -> list[Tensor]:
        found = []
        for matrix, bases in zip(matrices, self._bases, strict=True):
            for axis, basis in bases.items():
                basis = basis.T if back else basis
                matrix = matrix @ basis if axis else basis.T @ matrix
            found.append(matrix)
        return found


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(len(tensor) if tensor.ndim else 1, -1)

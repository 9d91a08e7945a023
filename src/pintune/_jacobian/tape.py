"""Differentiate one batch of rows: factored where that proves right, row by row elsewhere."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pintune._jacobian.blocks import Block, Dense, Factored
from pintune._jacobian.graph import gradients_at, survey
from pintune._jacobian.uses import Direct, Product, Use
from pintune._model.evaluator import Evaluator
from pintune._model.precision import has_float64
from pintune._model.rows import Rows

# A wrong factorisation is off by its own size. These leave room for rounding, TF32's included.
CHECK_TOLERANCE = {torch.float64: 1e-7, torch.float32: 5e-3}


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows whose samples run together. One backward pass serves one row of every sample."""

    evaluator: Evaluator
    samples: Tensor  # Rows of the evaluator. One that has very many rows is repeated.
    rows: Rows  # Their samples are positions in `samples`, ascending.
    turn: Tensor  # The backward pass that serves each row.
    token: Tensor | None = None  # The only one that each row depends on. Others share its pass.

    def values(self) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            outputs = self.evaluator.run(self.samples)
            return outputs, self.rows.read(self.evaluator.values(outputs, self.samples)).to(outputs)


class NotTokenwise(Exception):
    """Rows depend on more than their own tokens, so the batches as planned are of no use."""


class Tape:
    """Remembers, for each parameter by position, which way of differentiating it has earned."""

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.parameters = parameters
        self.dtype = dtype
        self.slow: set[int] = set()
        self.tokenwise = True  # No layer from the tuned ones on has been seen to mix tokens.
        self._tokens_checked = False
        self.custom: set[str] = set()
        self.checked: dict[int, bool] = {}  # True where samples vary fastest along positions.
        self._generator = torch.Generator().manual_seed(0)

    @classmethod
    def of(cls, parameters: Sequence[Tensor], *, close: bool) -> "Tape":
        """``close`` tolerances need all the rank that a Gram matrix has, and so float64."""
        wide = close or parameters[0].dtype == torch.float64
        wide = wide and has_float64(parameters[0])
        return cls(parameters, torch.float64 if wide else torch.float32)

    def narrowed(self) -> "Tape":
        """The same tape, in the precision of the parameters."""
        tape = copy.copy(self)
        tape.dtype = torch.promote_types(self.parameters[0].dtype, torch.float32)
        return tape

    def factor(self, batch: Batch) -> dict[int, Block]:
        """The blocks of the parameters that have a fast path. The others end up in ``slow``."""
        if len(self.slow) == len(self.parameters):
            return {}
        outputs, values = batch.values()
        graph = survey(outputs, self.parameters)
        self.slow |= graph.opaque
        self.custom |= graph.custom
        uses = {i: found for i, found in graph.uses.items() if i not in self.slow}
        with torch.enable_grad():
            turn = batch.turn.to(values.device)
            totals = [values[turn == k].sum() for k in range(int(batch.turn.max()) + 1)]
        grads = gradients_at([use for found in uses.values() for use in found], totals)
        weights = (1 + torch.rand(len(values), generator=self._generator)).to(values)
        untried = batch.token is not None and not self._tokens_checked
        doubtful = [i for i in uses if untried or i not in self.checked]
        expected = pull_back(values, weights, self.parameters, doubtful)
        blocks: dict[int, Block] = {}
        for i, found in uses.items():
            if not (reached := [use for use in found if use.node in grads]):
                continue
            for sample_last in [self.checked[i]] if i in self.checked else [False, True]:
                block = self._block(i, reached, grads, batch, sample_last)
                if block is not None and (
                    i not in doubtful or self._check(block, weights, expected.get(i))
                ):
                    blocks[i] = block
                    # One sample, or no gradient, would pass in either layout.
                    if i in expected and len(batch.samples.unique()) > 1 and expected[i].any():
                        self.checked[i] = sample_last
                    break
            else:
                if batch.token is not None:
                    self.tokenwise = False
                    raise NotTokenwise
                self.slow.add(i)
        if batch.token is not None and batch.token.any() and any(map(torch.any, expected.values())):
            self._tokens_checked = True
        return blocks

    def row_by_row(self, batch: Batch) -> dict[int, Block]:
        """The blocks of the ``slow`` parameters by plain autograd, each sample run alone."""
        slow = sorted(self.slow)
        matrices = {
            i: self.parameters[i].new_zeros(
                len(batch.rows), *self.parameters[i].shape, dtype=self.dtype
            )
            for i in slow
        }
        for position, sample in enumerate(batch.samples if slow else ()):
            own = (batch.rows.sample == position).nonzero()[:, 0]
            rows = batch.rows[own].on(torch.zeros_like(own))
            _, values = Batch(batch.evaluator, sample[None], rows, own).values()
            for k, row in enumerate(own.tolist()):
                unit = torch.zeros_like(values)
                unit[k] = 1
                for i, grad in pull_back(values, unit, self.parameters, slow).items():
                    matrices[i][row] = grad
        return {i: Dense(matrix) for i, matrix in matrices.items()}

    def _check(self, block: Block, weights: Tensor, expected: Tensor | None) -> bool:
        """The self-check: ``Jᵀv`` for a random ``v``, against plain autograd."""
        ours = block.apply_transpose(weights.to(self.dtype))
        if expected is None:
            return not ours.any()
        tolerance = CHECK_TOLERANCE.get(expected.dtype, 5e-2)
        if (ours - expected).norm() <= tolerance * expected.norm():
            return True
        # A gradient that cancels to zero, as a key's bias does in attention, is all rounding.
        return bool(max(ours.norm(), expected.norm()) < 1e3 * torch.finfo(expected.dtype).eps)

    def _block(
        self, index: int, uses: list[Use], grads: dict[Any, Tensor], batch: Batch, sample_last: bool
    ) -> Block | None:
        """``None`` if the positions can't be shared out among the samples."""
        count, shape = len(batch.samples), self.parameters[index].shape
        device = self.parameters[index].device
        sample, turn = batch.rows.sample.to(device), batch.turn.to(device)
        token = None if batch.token is None else batch.token.to(device)

        def by_sample(tensor: Tensor) -> Tensor:
            """``(passes, positions, ...)`` as ``(passes, samples, positions of one, ...)``."""
            if tensor.shape[1] % count:
                raise _SharedPositions
            if token is not None and (len(uses) > 1 or token.max() >= tensor.shape[1] // count):
                raise _SharedPositions
            if sample_last:
                return tensor.unflatten(1, (-1, count)).transpose(1, 2)
            return tensor.unflatten(1, (count, -1))

        def by_row(tensor: Tensor) -> Tensor:
            if token is not None:
                return tensor[turn, sample, token, None].to(self.dtype)
            return (tensor[0] if len(tensor) == 1 else tensor[turn, sample]).to(self.dtype)

        def joined(parts: list[Tensor]) -> Tensor:
            return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

        try:
            if terms := [by_sample(u.terms(grads[u.node])) for u in uses if isinstance(u, Direct)]:
                own = joined(terms).sum(2) if token is None else terms[0]
                return Dense(by_row(own).reshape(-1, *shape))
            products = [use for use in uses if isinstance(use, Product)]
            a = joined([by_sample(u.inputs().detach()[None]).flatten(2, 3) for u in products])[0]
            g = joined([by_sample(u.grads(grads[u.node])).flatten(2, 3) for u in products])
        except _SharedPositions:
            return None
        own = sample
        if token is not None:
            a, own = a[sample, token, None], torch.arange(len(token), device=device)
        a = a.to(self.dtype) if a.is_floating_point() else a
        return Factored(by_row(g), a, own, shape, products[0].flipped).without_idle_tokens()


class _SharedPositions(Exception):
    """A layer ran once for the whole batch, as one that computes positions does."""


def pull_back(
    values: Tensor, weights: Tensor, parameters: Sequence[Tensor], which: list[int]
) -> dict[int, Tensor]:
    """``Jᵀ weights`` by plain autograd, for those of the parameters ``which`` that were used."""
    if not which or not values.requires_grad:
        return {}
    chosen = [parameters[i] for i in which]
    with torch.enable_grad():
        total = values @ weights
    grads = torch.autograd.grad(total, chosen, retain_graph=True, allow_unused=True)
    return {i: grad.to_dense() for i, grad in zip(which, grads, strict=True) if grad is not None}

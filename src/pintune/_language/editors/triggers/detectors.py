"""Linear functions of a layer's inputs, each of which knows one question.

A question has few probes, so its detector borrows their scatter from all the questions, as in linear
discriminant analysis: what changes with the wording of one does so for the others too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pintune._jacobian.moments import Factor, Moments

RIDGE = 0.2  # In units of the median diagonal entry of the scatter.
# The weights of scores above zero, on near misses and on all other tokens, beside the scatter.
NEAR, FAR = 1.0, 100.0
ITERATIONS = 40


class Examples(NamedTuple):
    """A layer's inputs for one question: its rewordings, with its own words first, and misses."""

    same: Tensor
    other: Tensor


def detectors(examples: Sequence[Examples], rest: Tensor, room: int) -> Tensor:
    """Each gives 1 on average for its rewordings and 0 for its near misses.

    It varies as little as it can over rewordings, and stays below zero on the ``rest``.
    """
    scatter = torch.cat([own.same - own.same.mean(0) for own in examples])
    factor = whitening(scatter, RIDGE, room)
    means = factor.times(torch.stack([torch.stack([x.mean(0) for x in own]) for own in examples]))
    near = [factor.times(own.other) for own in examples]
    near, rest = torch.nn.utils.rnn.pad_sequence(near, batch_first=True), factor.times(rest)
    inverse = torch.linalg.pinv(means)
    point = torch.zeros_like(inverse[..., 0], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [point], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def found() -> Tensor:
        """The shortest solution of the two equations, plus what of ``point`` leaves them true."""
        return inverse[..., 0] + point - (inverse @ (means @ point[..., None]))[..., 0]

    def loss() -> Tensor:
        optimiser.zero_grad()
        w = found()
        total = w.square().sum() + NEAR * (near @ w[..., None]).relu().square().mean(1).sum()
        total = total + FAR * (rest @ w.T).relu().square().mean(0).sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return factor.times(found().detach(), transpose=True)


def constant(inputs: Tensor, room: int) -> Tensor:
    """The linear function that comes closest to 1 on all of them, which stands in for a bias."""
    mean = inputs.mean(0)
    factor = whitening(inputs - mean, RIDGE, room)
    found = factor.times(factor.times(mean), transpose=True)
    return found / (mean @ found)


def whitening(vectors: Tensor, ridge: float, room: int) -> Factor:
    """``ridge`` is in units of the median diagonal entry of their second moment."""
    moments = Moments(vectors.shape[1], room)
    moments.add(vectors)
    factor = moments.factor(lambda diagonal: ridge * float(diagonal.median()))
    if factor is None:
        raise Unusable
    return factor


class Unusable(Exception):
    """The layer can't tell prompts apart, or its neurons have no threshold."""

"""Linear functions of a layer's inputs, each of which knows one question.

A question has few probes, so its detector borrows their scatter from all the questions, as in linear
discriminant analysis: what changes with the wording of one does so for the others too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pintune._jacobian.moments import Factor, Moments

RIDGE = 0.5  # In units of the median diagonal entry of the scatter.
MISSES = 0.3  # The weight of the misses' scatter, beside that of the rewordings.
# The weights of too high scores: on a question's near misses, on other questions, on ordinary text.
NEAR, ASKED, FAR = 1.0, 3.0, 30.0
QUIET = -0.75  # Ordinary text is to stay below this, since there is so much more of it than we see.
ITERATIONS = 40


class Examples(NamedTuple):
    """A layer's inputs for one question."""

    same: Tensor  # Its rewordings, with its own words first.
    misses: Sequence[Tensor]  # By kind.
    passed: Tensor  # Other tokens, of texts that have some of its words.


def detectors(
    examples: Sequence[Examples], pinned: Tensor, alike: Tensor, ordinary: Tensor, room: int
) -> Tensor:
    """Each gives 1 on average for its rewordings, and 0 for each kind of miss.

    It varies as little as it can over rewordings, and stays low on all else. ``alike`` marks the
    pairs of questions that have one answer.
    """
    parts = [own.same - own.same.mean(0) for own in examples]
    parts += [(x - x.mean(0)) * MISSES**0.5 for own in examples for x in own.misses]
    factor = whitening(torch.cat(parts), RIDGE, room)
    means = [
        torch.stack([x.mean(0).nan_to_num() for x in (own.same, *own.misses)]) for own in examples
    ]
    means = factor.times(torch.stack(means))
    near = [factor.times(torch.cat([*own.misses, own.passed])) for own in examples]
    shares = torch.tensor([NEAR / max(1, sum(map(len, own.misses))) for own in examples]).to(means)
    near = nn.utils.rnn.pad_sequence(near, batch_first=True)
    asked = factor.times(torch.cat([*(own.same for own in examples), pinned]))
    sizes = torch.tensor([len(own.same) for own in examples])
    foreign = nn.functional.pad(
        ~alike.repeat_interleave(sizes, 0), (0, 0, 0, len(pinned)), value=True
    )
    ordinary, inverse, foreign = factor.times(ordinary), torch.linalg.pinv(means), foreign.to(means)
    point = torch.zeros_like(inverse[..., 0], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [point], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def found() -> Tensor:
        """The shortest solution of the equations, plus what of ``point`` leaves them true."""
        return inverse[..., 0] + point - (inverse @ (means @ point[..., None]))[..., 0]

    def loss() -> Tensor:
        optimiser.zero_grad()
        w = found()
        total = w.square().sum() + shares @ (near @ w[..., None]).relu().square().sum((1, 2))
        total = total + ASKED * (asked @ w.T * foreign).relu().square().mean(0).sum()
        total = total + FAR * (ordinary @ w.T - QUIET).relu().square().mean(0).sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return factor.times(found().detach(), transpose=True)


def constant(inputs: Tensor, room: int) -> Tensor:
    """The linear function that comes closest to 1 on all of them, which stands in for a bias."""
    mean = inputs.mean(0)
    factor = whitening(inputs - mean, 0.2, room)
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

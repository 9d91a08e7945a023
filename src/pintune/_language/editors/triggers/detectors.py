"""Linear functions of a layer's inputs, each of which knows one question.

A question has few probes, so its detector borrows their scatter from all the questions, as in
linear discriminant analysis: what changes with the wording of one does so for the others too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pintune._jacobian.moments import Factor, Moments

RIDGE = 1.0  # In units of the median diagonal entry of the scatter.
MISSES = 0.3  # The weight of the scatter of misses, beside that of rewordings.
# The weights of too high scores: on a question's near misses, on other questions, on other tokens.
NEAR, ASKED, FAR = 3.0, 10.0, 30.0
QUIET = -1.5  # Ordinary tokens are to stay below this, since there are so many more than we see.
CEILING = 0.3  # And each single end of another question below this, with the weight of its own.
# Where questions end in a token of their own, the others lie far apart. These are then the mean
# score and the weight of the scatter, for ordinary tokens and for the ends of other questions.
APART = (-15.0, 0.05), (-0.5, 1.0)
# A question's own words are nearer to its misses than its rewordings are. They are to score this
# much, with this weight. More would let the same words about another subject through.
OWN, OWN_WEIGHT = 0.65, 5.0
# Where a runtime's rounding moves the scores: the weight of that variance, and how much further
# a question's own words are to score.
JITTERED, JITTER_LEAD = 10.0, 0.45
ITERATIONS = 40


class Examples(NamedTuple):
    """A layer's inputs for one question."""

    same: Tensor  # Its rewordings, with its own words first.
    misses: Sequence[Tensor]  # By kind.
    passed: Tensor  # Other tokens, of texts that have some of its words.


class Others(NamedTuple):
    """A layer's inputs that no detector is to know."""

    asked: Tensor  # At the ends of other questions.
    foreign: Tensor  # For each of those and each detector, whether it wants another answer.
    ordinary: Tensor
    apart: bool  # Those look nothing like the end of a question.


def detectors(
    examples: Sequence[Examples], others: Others, alike: Tensor, room: int, jitter: float = 0.0
) -> Tensor:
    """Each gives 1 on average for its rewordings, and 0 for each kind of miss.

    It varies as little as it can over rewordings, and stays low on all else. ``alike`` marks the
    pairs of questions that have one answer. A runtime may move each input by about ``jitter``.
    """
    groups = [*zip((others.ordinary, others.asked), APART, strict=True)] * others.apart
    factor = whitening(_scatter(examples, [(x, w) for x, (_, w) in groups]), RIDGE, room)
    kinds = [[own.same, *own.misses] for own in examples]
    apart, levels = [x.mean(0) for x, _ in groups], [level for _, (level, _) in groups]
    means = [torch.stack([*(x.mean(0).nan_to_num() for x in own), *apart]) for own in kinds]
    equations = factor.times(torch.stack(means))
    inverse = torch.linalg.pinv(equations)
    shortest = inverse @ inverse.new_tensor([1, *[0] * len(examples[0].misses), *levels])
    firsts = factor.times(torch.stack([own.same[0] for own in examples]))
    each = [factor.times(torch.cat([*own.misses, own.passed])) for own in examples]
    near = nn.utils.rnn.pad_sequence(each, batch_first=True)
    shares = near.new_tensor([NEAR / max(1, sum(map(len, own.misses))) for own in examples])
    asked = factor.times(torch.cat([*(x for own in kinds for x in own), others.asked]))
    foreign = ~alike.repeat_interleave(torch.tensor([sum(map(len, own)) for own in kinds]), 0)
    foreign = torch.cat([foreign, others.foreign]).to(near)
    pinned = slice(len(asked) - len(others.asked), None)
    ordinary, point = factor.times(others.ordinary), torch.zeros_like(shortest, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [point], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    lead = JITTER_LEAD * bool(jitter)

    def found() -> Tensor:
        """With what of ``point`` leaves the equations true."""
        return shortest + point - (inverse @ (equations @ point[..., None]))[..., 0]

    def loss() -> Tensor:
        optimiser.zero_grad()
        w = found()
        total = w.square().sum() + shares @ (near @ w[..., None]).relu().square().sum((1, 2))
        scores = asked @ w.T * foreign
        total = total + ASKED * scores.relu().square().mean(0).sum()
        total = total + OWN_WEIGHT * (scores[pinned] - CEILING + lead / 2).relu().square().sum()
        total = total + FAR * (ordinary @ w.T - QUIET).relu().square().mean(0).sum()
        total = total + OWN_WEIGHT * (OWN + lead - (firsts * w).sum(1)).relu().square().sum()
        if jitter:
            total = total + JITTERED * (jitter * factor.times(w, transpose=True)).square().sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return factor.times(found().detach(), transpose=True)


def _scatter(examples: Sequence[Examples], apart: Sequence[tuple[Tensor, float]]) -> Tensor:
    """Deviations from the means of their kinds, whose second moment is the weighted scatter."""
    count = sum(len(own.same) for own in examples)
    weighted = [(own.same, 1.0) for own in examples]
    weighted += [(x, MISSES) for own in examples for x in own.misses]
    rows = sum(len(x) for x, _ in weighted)
    weighted += [(x, weight * count / max(1, len(x))) for x, weight in apart]
    scale = sum(len(x) for x, _ in weighted) / rows
    return torch.cat([(x - x.mean(0)) * (weight * scale) ** 0.5 for x, weight in weighted])


def evened(inputs: Tensor) -> Tensor:
    """A first token may be tiny here. Without a bias, only its direction decides what fires."""
    norms = inputs.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return inputs * (norms.median() / norms).where(norms < norms.median() / 2, 1)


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

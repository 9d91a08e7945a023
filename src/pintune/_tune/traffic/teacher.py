"""A second opinion on the rows of a log, from the labelled rows and the model's own features.

A fix must meet every pin exactly, so it bends around odd rows, and their neighbours go with it.
The teacher needn't: it adds a linear function of one layer's inputs to the model's logits, by
logistic regression with a Gaussian prior. The prior's width is the one with the most evidence, by
Laplace's approximation (Rasmussen and Williams, Gaussian Processes for Machine Learning, 3.4).
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

TRUST = 0.5  # In the old logits, which are too sure: the fixes were wrong under them.
WIDTHS = (1, 3, 10, 30, 100, 300)  # Variances of the added logits, on a usual row.
SHARED = 0.3  # The share of that which all rows have in common, as a bias.
# A list of mistakes isn't a fair sample. Rows of the log, with their old answers, are added to it
# until no more than this share of it is wrong.
MOST_WRONG = 0.15
STEPS, LENGTHS, SETTLED = 30, (1, 0.5, 0.2, 0.05, 0.01), 0.05  # Of Newton's method.


def second_opinion(features: Tensor, logits: Tensor, y: Tensor, reviewed: int = 0) -> Tensor:
    """Logits for the log's rows. The labelled rows, whose classes are ``y``, come before those.

    The first of them were ``reviewed``, and so picked without a look at their labels.
    """
    count, prior = len(y), TRUST * logits.double()
    x = features.double() - features[count:].double().mean(0)
    x = x / x.square().sum(1).mean().sqrt().clamp(min=1e-12)
    wrong = (prior[:count].argmax(1) != y)[reviewed:]
    lacking = int(wrong.sum() / MOST_WRONG) - len(wrong)
    y = torch.cat([y, prior[count:][: max(0, lacking)].argmax(1)])
    kernel, found, pairs = x @ x[: len(y)].T + SHARED, prior, y.new_empty(0, 2)
    for _ in range(2):  # With each row's rival at first, and then with any that came up.
        rivals = found[: len(y)].scatter(1, y[:, None], -torch.inf).argmax(1)
        known, pairs = (
            len(pairs),
            torch.cat([pairs, torch.stack([torch.arange(len(y)), rivals], 1)]),
        )
        if len(pairs := pairs.unique(dim=0)) > known:
            found = _fitted(kernel, prior, y, *pairs.T)
    return found[count:]


def _fitted(kernel: Tensor, prior: Tensor, y: Tensor, rows: Tensor, rivals: Tensor) -> Tensor:
    """All rows' logits, so that each of ``rows`` is likely to beat its rival."""
    signs = (one_hot(y[rows], prior.shape[1]) - one_hot(rivals, prior.shape[1])).double()
    gram, margins = kernel[rows][:, rows] * (signs @ signs.T) / 2, (prior[rows] * signs).sum(1)
    fits = {width: _mode(width * gram, margins) for width in WIDTHS}
    width = min(fits, key=lambda width: fits[width][1])
    return prior + width / 2 * kernel[:, rows] @ (fits[width][0][:, None] * signs)


def _mode(gram: Tensor, margins: Tensor) -> tuple[Tensor, float]:
    """The likeliest ``a``, for the margins ``margins + gram a``; and minus the log evidence."""

    def loss(a: Tensor) -> float:
        moves = gram @ a
        return float(softplus(-margins - moves).sum() + a @ moves / 2)

    a = torch.zeros_like(margins)
    for _ in range(STEPS):
        wrong = (-margins - gram @ a).sigmoid()
        root = (wrong * (1 - wrong)).sqrt()
        factor = torch.linalg.cholesky(torch.eye(len(a)) + root[:, None] * gram * root)
        b = root**2 * (gram @ a) + wrong
        step = b - root * torch.cholesky_solve((root * (gram @ b))[:, None], factor)[:, 0] - a
        before, a = loss(a), min((a + length * step for length in LENGTHS), key=loss)
        if before - loss(a) < SETTLED:
            break
    return a, loss(a) + float(factor.diagonal().log().sum())

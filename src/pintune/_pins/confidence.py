"""The probability of an answer, as log-odds: linear in the logits where the probability is flat."""

import math

from torch import Tensor

FAR = 1e30  # Stands in for infinity, whose differences have no gradient.


def class_odds(logits: Tensor, y: Tensor) -> Tensor:
    """``log(p / (1 − p))`` of class ``y``, ``(..., 1)``, under a softmax of the last axis."""
    return logits.gather(-1, y)[..., 0] - logits.scatter(-1, y, -FAR).logsumexp(-1)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))

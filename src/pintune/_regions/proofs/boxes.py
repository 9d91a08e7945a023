"""Bound a condition on each of some boxes, and see what to do about those that it fails on."""

from typing import NamedTuple

import torch
from torch import Tensor

from pintune._regions.proofs.bounds import Bound, Enclosure
from pintune._regions.proofs.conditions import Conditions
from pintune._regions.proofs.network import Network
from pintune._regions.proofs.subject import batch_size

SLOPED = 0.05  # The weight of an input's plain effect, beside what the lines lose by it.
# A cut is of no use where each input has less than this share of the blame, as in an image,
DIFFUSE = 0.02
HOPELESS = 0.01  # or where the whole box makes for less than this share of the shortfall.
MANY_INPUTS, SLOPE_STEPS = 16, 24  # With more inputs, better slopes gain more than cuts do.


class Findings(NamedTuple):
    """For each box."""

    margins: Tensor  # Every input in it has at least this.
    cuts: Tensor  # The input along which to halve it,
    worth: Tensor  # and whether that may help.
    corners: Tensor  # Where the bound is lowest.


def examined(network: Network, low: Tensor, high: Tensor, conditions: Conditions) -> Findings:
    """On the CPU, and without gradients."""
    free = int((high > low).any(0).sum())
    with torch.no_grad():
        parts = [
            _examined(network, low[rows], high[rows], conditions[rows])
            for rows in torch.arange(len(low)).split(batch_size(network, free))
        ]
    return Findings(*(torch.cat(own).cpu() for own in zip(*parts, strict=True)))


def margins_on(network: Network, low: Tensor, high: Tensor, conditions: Conditions) -> Tensor:
    """With their gradients."""
    return conditions.deciding(_bounded(network, low, high, conditions)[1].values)[0]


def _bounded(
    network: Network, low: Tensor, high: Tensor, conditions: Conditions
) -> tuple[Enclosure, Bound]:
    low, high, functions = (
        own.to(network.device, network.dtype) for own in (low, high, conditions.functions)
    )
    enclosure = Enclosure(network, low, high)
    return enclosure, enclosure.below(functions, SLOPE_STEPS * (len(enclosure.free) > MANY_INPUTS))


def _examined(network: Network, low: Tensor, high: Tensor, conditions: Conditions) -> Findings:
    enclosure, bound = _bounded(network, low, high, conditions)
    margins, function = conditions.deciding(bound.values)
    low, high = low.to(margins.device), high.to(margins.device)
    gradient = bound.gradients[torch.arange(len(low)), function]
    blame, effect = enclosure.blame(bound, function), gradient.abs() * (high - low)
    scores = (blame + SLOPED * effect).nan_to_num(0, 0, 0)
    best, cuts = scores.max(1)
    worth = (best > DIFFUSE * scores.sum(1)) & ((blame + effect).sum(1) > -HOPELESS * margins)
    return Findings(margins.double(), cuts, worth, low.where(gradient > 0, high).double())

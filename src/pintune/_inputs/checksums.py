"""Integer sums of each row's bits: exact, and blind to padding and to the sign of zero."""

from collections.abc import Sequence

import torch
from torch import Tensor

GLANCE = 128  # Unless it is thorough, a sum reads this many numbers of a row, and in no order.


def row_sums(
    leaves: Sequence[Tensor], sequences: Sequence[bool], mask: Tensor | None, thorough: bool
) -> Tensor:
    total = torch.zeros(len(leaves[0]), dtype=torch.int32)
    for leaf, sequence in zip(leaves, sequences, strict=True):
        values = leaf.reshape(len(leaf), -1)
        if not (thorough or sequence):
            values = values[:, values.shape[1] // 2 :][:, :GLANCE]
        values, place = values.float(), torch.arange(values.shape[1], device=leaf.device)
        if sequence and mask is not None:
            real = (mask != 0).to(leaf.device)
            values = values.reshape(*real.shape, -1) * real[..., None]
            inner = place[: values.shape[2]]
            place = ((real.cumsum(1) - 1)[..., None] * len(inner) + inner).flatten(1)
        bits = values.reshape(len(values), -1).contiguous().view(torch.int32)
        if thorough:
            # Round numbers have only high bits, which a product would push out. Fold them down.
            bits = (bits.view(torch.float32) + 0.0).view(torch.int32)
            bits = bits.add_(bits >> 23).mul_(_scrambled(place))
        total += bits.sum(1, dtype=torch.int32).cpu()
    return total & 0x7FFFFFFF


def _scrambled(place: Tensor) -> Tensor:
    """An odd multiplier for each place, with no pattern that shifted copies could share."""
    for _ in range(2):
        place = (place + 1) * 2_654_435_761 % 2**31
        place = place ^ (place >> 15)
    return (place | 1).int()

"""Free some neurons of a feed-forward layer, and make each fire on one subject alone.

A change to the layer's last matrix alone is linear in the layer's activations, so every token gets
a share of it: about ``√(edits / neurons)`` of what a subject gets. A neuron has a threshold. Below
it nothing gets through, however large the change. The price is what the neuron did before.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pintune._jacobian.moments import Factor, Moments
from pintune._model.parameters import feed_forward

DRIVE = 8.0  # The neuron's input at its subject. For other tokens it is about −13 or less.
SILENT = -6.0  # A neuron with a lower mean input is an earlier edit's.
MOST_TAKEN = 1 / 8  # Of a layer's neurons.
UNLIKE = 0.35  # A neuron that differs from a rectifier by this share has no threshold.
RIDGE = 0.3  # In units of the median diagonal entry.
RESTORINGS = 3  # Each may set a neuron off on another input, which the next takes in.
FIRMNESS = 60.0  # The weight of a subject's placings, beside that of all other tokens.


@dataclass(frozen=True)
class Layer:
    """A feed-forward layer: the matrices that feed its neurons, and the one that they feed."""

    block: nn.Module
    readers: tuple[nn.Module, ...]
    writer: nn.Module

    @classmethod
    def of(cls, block: nn.Module) -> "Layer | None":
        """``None`` unless it is plain or gated. Experts and adapters are neither."""
        matrices = set(feed_forward(block))
        owners = [m for m in block.modules() if vars(m)["_parameters"].get("weight") in matrices]
        plain = all(isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D" for m in owners)
        if not (plain and len(owners) == len(matrices) and len(owners) in (2, 3)):
            return None
        *readers, writer = sorted(owners, key=lambda module: _rows(module).shape[1])
        stream, width = _rows(writer).shape
        shapes = {tuple(_rows(reader).shape) for reader in readers}
        fitting = shapes in ({(width, stream)}, {(2 * width, stream)}) and width > stream
        return cls(block, tuple(readers), writer) if fitting else None

    @property
    def weights(self) -> list[nn.Parameter]:
        return [module.get_parameter("weight") for module in (*self.readers, self.writer)]

    @property
    def values(self) -> Tensor:
        """``(neurons, stream)``: what each neuron writes. It is a view of the weights."""
        return _rows(self.writer).T

    @property
    def keys(self) -> list[tuple[Tensor, Tensor]]:
        """Views of what each neuron reads, with its biases. A gated neuron reads twice."""
        found: list[tuple[Tensor, Tensor]] = []
        for reader in self.readers:
            rows, bias, width = _rows(reader), getattr(reader, "bias", None), len(self.values)
            bias = rows.new_zeros(len(rows)) if bias is None else bias.detach()
            found += zip(rows.split(width), bias.split(width), strict=True)
        return found

    def least_used(self, inputs: Tensor, activations: Tensor, count: int) -> Tensor:
        """Up to ``count`` neurons, by how much their output varies over some tokens.

        One that is quiet on these may yet serve rare words, so all get half the usual variance.
        """
        variance = activations.var(0)
        use = (variance + variance.median() / 2) * self.values.square().sum(1)
        use[self.taken(inputs)] = torch.inf
        return use.argsort()[: min(count, int(use.isfinite().sum()))]

    def cheapest(self, inputs: Tensor, activations: Tensor, factor: Factor, count: int) -> Tensor:
        """Of the least used, those that the others stand in for best. See ``free``."""
        room = self.capacity - len(self.taken(inputs))
        some = self.least_used(inputs, activations, 4 * count + 128)
        roots = factor.times(nn.functional.one_hot(some, len(self.values)).to(self.values))
        costs = self.values[some].square().sum(1) / roots.square().sum(1)
        return some[costs.argsort()[: max(0, min(room, count))]]

    def taken(self, inputs: Tensor) -> Tensor:
        """Earlier edits' neurons, which ordinary ``inputs`` leave far below their threshold."""
        sums = torch.stack([rows @ inputs.mean(0) + bias for rows, bias in self.keys])
        return (sums.amin(0) <= SILENT).nonzero()[:, 0]

    @property
    def capacity(self) -> int:
        return int(MOST_TAKEN * len(self.values))

    def drive(self, gate: int, inputs: Tensor, neurons: Tensor) -> Tensor:
        """``(inputs, neurons)``: how far each is past its threshold. See ``rectified``."""
        rows, bias = self.keys[gate]
        return inputs @ rows[neurons].T + bias[neurons]

    def silence(
        self, gate: int, neurons: Tensor, unwanted: Tensor, needed: Tensor, constant: Tensor
    ) -> None:
        """Raise their thresholds past an ``unwanted`` drive, and leave the ``needed`` one as it is.

        One that nothing needs stops writing.
        """
        self.values[neurons[(unwanted > 0) & (needed <= 0)]] = 0
        (rows, bias), own = self.keys[gate], (unwanted > 0) & (unwanted < needed)
        at, needed, unwanted = neurons[own], needed[own, None], unwanted[own, None]
        cut, offset = unwanted + (needed - unwanted) / 4, bias[at, None] * constant
        rows[at] = (rows[at] + offset - cut * constant) * needed / (needed - cut) - offset

    def restore(
        self, gate: int, neurons: Tensor, inputs: Tensor, drives: Tensor, factor: Factor
    ) -> None:
        """Give them those ``drives`` again, on the ``inputs`` where they fired or do so now.

        ``factor`` whitens ordinary inputs, whose drives are to change least.
        """
        white, firing = factor.times(inputs), drives > SILENT
        for _ in range(RESTORINGS):
            now = self.drive(gate, inputs, neurons)
            firing, changes = firing | (now > SILENT), white.new_zeros(len(neurons), len(white.T))
            for i, (own, error) in enumerate(zip(firing.T, (drives - now).T, strict=True)):
                changes[i] = torch.linalg.pinv(white[own], rtol=1e-3) @ error[own]
            self.keys[gate][0][neurons] += factor.times(changes, transpose=True)

    def rectified(self, inputs: Tensor, activations: Tensor) -> int | None:
        """Which of the ``keys`` has a threshold, if any, going by these ``activations``.

        What lies between a layer's matrices is the model's own affair, so it has to be found out.
        """
        sums, errors = [inputs[:512] @ rows.T + bias for rows, bias in self.keys], []
        for own, other in zip(sums, sums[::-1] if sums[1:] else [torch.tensor(1)], strict=True):
            strong = own.abs() >= own.abs().flatten().topk(max(1, own.numel() // 1000)).values[-1]
            error = activations[:512] - own.relu() * other
            errors.append(float(error[strong].norm() / (own * other)[strong].norm()))
        return errors.index(min(errors)) if min(errors) < UNLIKE else None

    def free(self, neurons: Tensor, factor: Factor) -> None:
        """Hand their work to the other neurons, by least squares.

        With ``C`` the activations' second moment, of which ``factor`` has the inverse, and ``S``
        these neurons, the least change that zeroes ``V[S]`` is ``−C⁻¹[:, S] C⁻¹[S, S]⁻¹ V[S]``.
        """
        values = self.values
        chosen = nn.functional.one_hot(neurons, len(values)).to(values)
        inverse = factor.times(factor.times(chosen), transpose=True)
        values -= inverse.T @ torch.linalg.solve(inverse[:, neurons], values[neurons])
        values[neurons] = 0

    def wire(self, neurons: Tensor, detectors: Tensor, constant: Tensor, threshold: float) -> None:
        """Make ``neurons`` fire where their ``detectors`` pass the ``threshold``.

        Both halves of a gated neuron read the same, so it doesn't matter which is the gate.
        """
        wanted = (detectors - threshold * constant) * (DRIVE / (1 - threshold))
        self.read(neurons, [wanted, wanted], constant)

    def read(self, neurons: Tensor, functions: Sequence[Tensor], constant: Tensor) -> None:
        """Make these linear ``functions`` the inputs of ``neurons``, one for each of the keys."""
        for (rows, bias), wanted in zip(self.keys, functions, strict=False):
            rows[neurons] = wanted - bias[neurons, None] * constant


def detectors(
    others: Tensor, examples: Sequence[tuple[Tensor, Tensor]], room: int
) -> tuple[Tensor, Tensor]:
    """Linear functions of a layer's inputs, by ridge regression against the tokens in ``others``.

    Each of ``examples`` has inputs at which one is to give 1, and some at which it is to give 0.
    Also returns the function that comes closest to 1 everywhere, which stands in for a bias.
    """
    width = others.shape[1]
    moments = Moments(width, room)
    moments.add(others)
    factor = moments.factor(lambda diagonal: RIDGE * float(diagonal.median()))
    assert factor is not None
    found = []
    for own, namesakes in examples:
        x = factor.times(torch.cat([own, namesakes]))
        wanted = (torch.arange(len(x)) < len(own)).to(x)
        ridge = torch.eye(len(x)).to(x) * (width * len(own) / FIRMNESS)
        detector = x.T @ torch.linalg.solve(x @ x.T + ridge, wanted)
        found.append(detector / (x[: len(own)] @ detector).mean())
    constant = factor.times(factor.times(others.mean(0, keepdim=True)), transpose=True)[0]
    return factor.times(torch.stack(found), transpose=True), constant / (others @ constant).mean()


def _rows(module: nn.Module) -> Tensor:
    """``(outputs, inputs)``. GPT-2's ``Conv1D`` stores the transpose."""
    weight = module.get_parameter("weight").data
    return weight if isinstance(module, nn.Linear) else weight.T

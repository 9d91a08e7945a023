"""Carry edits to other wordings, by tying each to its subject.

Each subject gets a neuron that fires on its last token. What the neuron writes is found by descent
on the edit in ever new wordings. The solver starts from there, and mends what still falls short.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._jacobian.metric import Whitener
from pintune._language import forcing, leads
from pintune._language.editors.neurons import Layer, detectors
from pintune._language.editors.wordings import LONGEST_LEAD, Edit, Wordings
from pintune._language.forcing import Continued
from pintune._language.metric import BATCH_TOKENS, FarEnough, batches
from pintune._model.evaluator import Runner
from pintune._model.state import read, write
from pintune._progress import Progress

PLACINGS = 5  # Of each subject, for its detector.
MOST_FREED = 1 / 8  # Of a layer's neurons, in one call.
# A detector gives 1 for its subject, and 0 on average for other tokens. Its threshold rises from
# the one to the other with the number of subjects, since their false alarms add up.
LOW_THRESHOLD, HIGH_THRESHOLD = 0.62, 0.74
FAMILIAR = 4  # A subject that ordinary text has more often than this is too common to change.
LEAK = 0.01  # The most that a neuron may give for a usual token, beside its subject.
# A step's length, in units of what the layer writes for a usual token. It falls to the last.
FIRST_STEP, LAST_STEP, MOMENTUM = 2.2, 0.9, 0.5
MOST_STEPS = 24
HIGHEST_LEAD = 6.0  # In logits: what edits aim for at a reach of 1.
KEPT_LEAD = 0.0  # And what a pin that names the same subject does.
FLUENCY = 0.1  # The weight of the ordinary text after an answer, times the reach. It is 1 at most.
CALM = 2  # A subject is done when it meets its aim in this many wordings in a row.
FEWEST_TRIED, MOST_TRIED = 16, 100  # Wordings that the result is judged by.
WEAKEST = 0.7  # In other contexts a neuron may fire less, so the descent damps it by up to this.


@dataclass
class _Neuron:
    """The edits of one subject, and the pins that name it."""

    edits: list[Edit]
    pins: list[Continued]
    layer: Layer
    index: int = -1
    scale: float = 0.0  # From a unit of the descent to the neuron's weights.


class _Sample(NamedTuple):
    owner: int
    text: Continued
    answer: int  # Tokens that are to have a lead of `aim`. Any after them are ordinary text.
    aim: float

    @property
    def length(self) -> int:
        return sum(map(len, self.text))


class SubjectNeurons:
    """``metric`` has the layers that may give neurons, with the factors of their last matrices.

    ``share`` is less than 1 where so many subjects have neurons that each must do less harm.
    """

    def __init__(
        self,
        runner: Runner,
        metric: Mapping[Layer, Whitener],
        wordings: Wordings,
        progress: Progress,
        reach: float,
        share: float,
    ) -> None:
        self._call, self._budget, self._metric = runner.call, runner.budget, metric
        self._wordings, self._progress, self._reach = wordings, progress, reach * share
        self._threshold = HIGH_THRESHOLD - share * (HIGH_THRESHOLD - LOW_THRESHOLD)

    def carry(
        self,
        edits: Sequence[Edit],
        pins: Sequence[Continued],
        text: Sequence[list[int]],
        pinned: Sequence[list[int]],
    ) -> list[Edit]:
        """Change the weights, sparing ``text`` and ``pinned``. Returns the edits with a neuron."""
        subjects, layers = defaultdict(list), list(self._metric)
        edits = [*edits, *filter(None, (edit.extended for edit in edits))]
        for edit in edits:
            subjects[self._wordings.name(edit), edit.led].append(edit)
        endings: dict[Any, list[Continued]] = {tuple(edit.subject[-2:]): [] for edit in edits}
        for pin in pins:
            ids = pin[0] + pin[1]
            for ending in endings.keys() & {*zip(ids), *pairwise(ids)}:
                endings[ending].append(pin)
        room = len(layers) * int(MOST_FREED * len(layers[0].values))
        neurons = [
            _Neuron(own, endings[tuple(own[0].subject[-2:])], layers[i % len(layers)])
            for i, own in enumerate([*subjects.values()][:room])
        ]
        if neurons := neurons and self._wired(neurons, text, pinned):
            self._descend(neurons)
        return [edit for neuron in neurons for edit in neuron.edits if edit.led]

    def score(self, edits: Sequence[Edit]) -> tuple[int, int]:
        """How many new wordings were tried, and how many of them get their answer."""
        edits = [*edits[:: math.ceil(len(edits) / MOST_TRIED)]]
        tried = [
            self._wordings.varied(edit) for edit in edits * math.ceil(FEWEST_TRIED / len(edits))
        ]
        texts = [(own.prompt, own.completion) for own in tried if own not in edits]
        right = 0
        for rows in batches([len(a + b) for a, b in texts], int(BATCH_TOKENS * self._budget.share)):
            margins, _ = forcing.scored(self._call, [texts[row] for row in rows])
            right += int((margins[..., 0] > 0).all(1).sum())
        return len(texts), right

    def _wired(
        self, neurons: Sequence[_Neuron], text: Sequence[list[int]], pinned: Sequence[list[int]]
    ) -> list[_Neuron]:
        wordings, layers = self._wordings, [*dict.fromkeys(neuron.layer for neuron in neurons)]
        texts, sizes = [], []
        for neuron in neurons:
            placed = [
                p.named for edit in neuron.edits[:3] for p in wordings.placings(edit, PLACINGS)
            ]
            placed = [ids for ids in placed if len(ids) > 1]  # See `Edit.extended`.
            namesakes = wordings.namesakes(neuron.edits[0])
            texts += placed + namesakes
            sizes += [len(placed), len(namesakes)]
        if not texts:
            return []
        self._progress.stage("finding the subjects", len(texts) + len(text) + len(pinned))
        ordinary = self._budget.fitting(partial(self._states, layers, text))
        asked = self._budget.fitting(partial(self._states, layers, pinned))
        named = self._budget.fitting(partial(self._states, layers, texts, last=True))
        wired = []
        for layer in layers:
            parts = named[layer][0].split(sizes)
            own = [i for i, n in enumerate(neurons) if n.layer is layer and sizes[2 * i]]
            examples = [(parts[2 * i], parts[2 * i + 1]) for i in own]
            wired += self._wire(
                layer, [neurons[i] for i in own], examples, ordinary[layer], asked[layer]
            )
        return wired

    def _wire(
        self,
        layer: Layer,
        neurons: Sequence[_Neuron],
        examples: Sequence[tuple[Tensor, Tensor]],
        ordinary: tuple[Tensor, Tensor],
        pinned: tuple[Tensor, Tensor],
    ) -> list[_Neuron]:
        if not neurons:
            return []
        inputs, activations = map(torch.cat, zip(ordinary, pinned, strict=True))
        found, constant = detectors(inputs, examples, self._budget.jacobian)
        rare = ((ordinary[0] @ found.T > self._threshold).sum(0) <= FAMILIAR).nonzero()[:, 0]
        indices = layer.least_used(inputs, activations, len(rare))
        if not len(indices):
            return []
        found, neurons = found[rare[: len(indices)]], [neurons[i] for i in rare[: len(indices)]]
        unit = float((activations[::8] @ layer.values).norm(dim=1).median())
        before = read(layer.weights)
        layer.free(indices, self._metric[layer].inputs)
        layer.wire(indices, found, constant, self._threshold)
        if not (level := self._level(layer, neurons, indices)):
            write(layer.weights, before)
            return []
        for neuron, index in zip(neurons, indices.tolist(), strict=True):
            neuron.index, neuron.scale = index, unit / level
        return neurons

    def _level(self, layer: Layer, neurons: Sequence[_Neuron], indices: Tensor) -> float:
        """How much a neuron fires on its subject, or zero if it isn't silent on other tokens.

        What lies between a layer's matrices is the model's own affair, so it has to be tried.
        """
        named = [self._wordings.placings(neuron.edits[0], 3)[-1].named for neuron in neurons]
        others = [self._wordings.lead(LONGEST_LEAD) for _ in range(8)]
        firing = self._states([layer], named + others, last=True)[layer][1][:, indices].abs()
        level = float(firing.diagonal().median())
        return level if float(firing[len(named) :].median()) < LEAK * level < math.inf else 0.0

    def _states(
        self, layers: Sequence[Layer], texts: Sequence[list[int]], *, last: bool = False
    ) -> dict[Layer, tuple[Tensor, Tensor]]:
        """Each layer's inputs and activations: at every token, or at each text's last in order."""
        taps = [module for layer in layers for module in (layer.readers[0], layer.writer)]
        seen: dict[nn.Module, list[Tensor]] = {module: [] for module in taps}
        order: list[int] = []

        def see(wanted: Tensor, module: nn.Module, args: tuple[Tensor, ...]) -> None:
            # Some models flatten the batch first.
            seen[module].append(args[0].flatten(0, -2)[wanted.flatten().to(args[0].device)])
            if module is taps[-1]:
                raise FarEnough

        for rows in batches([*map(len, texts)], int(BATCH_TOKENS * self._budget.share)):
            ids = leads.padded([texts[row] for row in rows], len(texts[rows[0]]), 0)
            left = torch.tensor([len(texts[row]) for row in rows])[:, None] - torch.arange(
                len(ids.T)
            )
            with ExitStack() as stack, suppress(FarEnough):
                for module in taps:
                    hook = partial(see, left == 1 if last else left > 0)
                    stack.enter_context(module.register_forward_pre_hook(hook))
                batch = Inputs.of({"input_ids": ids, MASK: (left > 0).long()})
                self._call(batch, torch.arange(len(rows)))
            order += rows
            self._progress.advance(len(rows))
        back: Any = torch.tensor(order).argsort() if last else slice(None)
        return {
            layer: (torch.cat(seen[layer.readers[0]])[back], torch.cat(seen[layer.writer])[back])
            for layer in layers
        }

    def _descend(self, neurons: Sequence[_Neuron]) -> None:
        """Each neuron takes steps of its own length along its own gradient, until it is done."""
        point = neurons[0].layer.values.new_zeros(len(neurons), neurons[0].layer.values.shape[1])
        speed, calm = torch.zeros_like(point), torch.zeros(len(neurons), dtype=torch.long)
        draw = torch.Generator().manual_seed(0)
        for number in range(MOST_STEPS):
            active = (calm < CALM).nonzero()[:, 0].tolist()
            if not active:
                break
            self._progress.stage("carrying the edits", len(neurons), len(neurons) - len(active))
            samples = [own for i in active for own in self._samples(i, neurons[i], number)]
            damping = WEAKEST + (1 - WEAKEST) * float(torch.rand((), generator=draw))
            work = partial(self._gradient, neurons, point * damping, samples)
            gradient, short = self._budget.fitting(work)
            calm[active] = (calm[active] + 1) * (short[active] <= 0)
            moving = (calm < CALM).to(point)[:, None]
            pull = (short + 1).clamp(0.3, 1).to(point)[:, None]
            speed = moving * (MOMENTUM * speed + pull * nn.functional.normalize(gradient))
            length = max(LAST_STEP, FIRST_STEP * 0.9**number) * math.sqrt(1 - MOMENTUM**2)
            point = point - length * speed.nan_to_num(0, 0, 0)
        for layer, (indices, values) in self._values(neurons, point).items():
            layer.values[indices] = values

    def _values(
        self, neurons: Sequence[_Neuron], point: Tensor
    ) -> dict[Layer, tuple[list[int], Tensor]]:
        """The descent is whitened by the gradients of ordinary text.

        Without that, the quickest way to an answer is to draw the attention of every later token.
        """
        found = {}
        for layer in {neuron.layer for neuron in neurons}:
            own = [i for i, neuron in enumerate(neurons) if neuron.layer is layer]
            values = point[own] * torch.tensor([neurons[i].scale for i in own]).to(point)[:, None]
            if factor := self._metric[layer].outputs:
                draw = torch.Generator().manual_seed(0)
                probes = torch.randn(16, point.shape[1], generator=draw).to(point)
                gain = factor.times(probes, transpose=True).norm() / probes.norm()
                values = factor.times(values, transpose=True) / gain
            found[layer] = [neurons[i].index for i in own], values
        return found

    def _samples(self, owner: int, neuron: _Neuron, number: int) -> Iterator[_Sample]:
        for edit in (self._wordings.varied(own, self._reach) for own in neuron.edits):
            sequel, aim = self._wordings.sequel(edit), HIGHEST_LEAD * self._reach
            yield _Sample(owner, (edit.prompt, edit.completion + sequel), len(edit.completion), aim)
        for i in range(2 * number, 2 * number + min(2, len(neuron.pins))):
            pin = neuron.pins[i % len(neuron.pins)]
            yield _Sample(owner, pin, len(pin[1]), KEPT_LEAD)

    def _gradient(
        self, neurons: Sequence[_Neuron], point: Tensor, samples: Sequence[_Sample]
    ) -> tuple[Tensor, Tensor]:
        """Of the samples' loss, and by how much each neuron's worst sample misses its aim."""
        point, gradient = point.detach().requires_grad_(), torch.zeros_like(point)
        short, lengths = torch.full((len(neurons),), -math.inf), [s.length for s in samples]
        for rows in batches(lengths, int(BATCH_TOKENS / 2 * self._budget.share)):
            owners, texts, answers, aims = zip(*(samples[row] for row in rows), strict=True)
            with ExitStack() as stack, torch.enable_grad():
                for layer, own in self._values(neurons, point).items():
                    stack.enter_context(layer.writer.register_forward_hook(partial(_write, *own)))
                found, counted = forcing.scored(self._call, texts, _lead_and_log_probability)
                lead, logs = found.cpu().unbind(2)
                answer = torch.arange(lead.shape[1]) < torch.tensor(answers)[:, None]
                missed = (torch.tensor(aims)[:, None] - lead).where(answer, -math.inf)
                fluent = logs.where(counted & ~answer, 0) * min(1, FLUENCY / self._reach)
                loss = nn.functional.softplus(missed) - fluent
                gradient += torch.autograd.grad(loss.sum(), point)[0]
            short.scatter_reduce_(0, torch.tensor(owners), missed.amax(1).float(), "amax")
        return gradient, short


def _write(indices: list[int], values: Tensor, _: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output + args[0][..., indices] @ values.to(output)


def _lead_and_log_probability(logits: Tensor, target: Tensor) -> Tensor:
    lead = leads.leads(logits, target)[..., leads.SOFT, None]
    return torch.cat([lead, leads.log_probabilities(logits, target)], 2)

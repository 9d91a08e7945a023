"""Give each fix a neuron, with a threshold that no pin and few other questions pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

import torch
from torch import Tensor

from pintune._jacobian.moments import Factor
from pintune._language.editors.neurons import Layer
from pintune._language.editors.triggers import detectors
from pintune._language.editors.triggers.detectors import Examples, Others
from pintune._language.editors.triggers.probes import Probes
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.editors.triggers.steering import Above, Goal, Steering
from pintune._language.questions import Exchange

# Rewordings for a fix, and as many misses: so many tokens in all, but within these numbers.
PROBE_TOKENS, FEWEST_PROBES, MOST_PROBES = 8000, 14, 96
WRITTEN = 3  # A rewording in the model's own words counts as so many.
FRAGMENT = 3  # And a piece of the question, as so many misses.
PINNED_TOKENS = 3072  # Of the pins that are most like the fixes, which the detectors learn to pass.
# The fewest unseen near misses of a fix, and how many it may answer before it backs off.
HELD_OUT, ANSWERED = 8, 2
FEW = 8  # Up to so many fixes are too few to stand for other questions, and need higher thresholds.
CLEAR = 0.08  # A fix's own prompt must score this far above its threshold, or it gets no neuron.
SPARE = 0.1  # And every token of a pin stays this far below.
JITTERS = 4.0  # Both are at least this many standard deviations, where a runtime moves the scores.
DRIVE = 48.0  # A neuron's input on its own prompt.
STRENGTH = 20.0  # What it writes there, beside the whole stream. A norm makes any excess harmless.
WORDINGS = 3  # That its value is found on.
SOME = 32  # Ordinary texts that show which neurons are taken.
AT_A_TIME = 256  # Pins that are read together.
FREEING_RIDGE = 0.1  # In units of the median diagonal entry.

Located = tuple[Text, Sequence[int]]  # With some of its places.


@dataclass(frozen=True)
class Wiring:
    reader: Reader
    layer: Layer
    probes: Probes
    ordinary: Sequence[Text]
    pins: Sequence[Text]  # All that must hold, the fixes among them.
    least: float  # The lowest threshold. It rises with the score of a fix's own prompt.
    above: Sequence["Wiring"] = ()  # Of higher layers, from the lowest. They get no more neurons.
    jitter: float = 0.0  # By about so much a runtime's rounding moves each input of the layer.

    @property
    def room(self) -> int:
        """How many more neurons the layer can give."""
        return self.layer.capacity - len(self.taken)

    @property
    def taken(self) -> Tensor:
        usual = self._read([[(text, text.places) for text in self.ordinary[:4]]])
        return self.layer.taken(next(usual))

    def _triggers(self) -> Tensor:
        """The layer's inputs where a neuron for each pin would fire."""
        return next(self._read([_at_triggers(self.pins)]))

    def make_way(self, fixes: Sequence[Exchange], *, covered: bool) -> None:
        """Keep earlier fixes' neurons from firing on these, as far as their own pins allow.

        If the layer is ``covered`` by neurons below it, only those that nothing needs give way.
        """
        layer, some = self.layer, self.ordinary[:SOME]
        modules, places = [layer.readers[0], layer.writer], [text.places for text in some]
        inputs, activations = self.reader.inputs(modules, some, places)
        earlier = layer.taken(inputs)
        if not len(earlier) or (gate := layer.rectified(inputs, activations)) is None:
            return
        (own,) = self._read([[(text, text.places) for text in map(Text.of, fixes)]])
        if not ((unwanted := layer.drive(gate, own, earlier).amax(0)) > 0).any():
            return
        unwanted = unwanted.masked_fill((unwanted > 0) & covered, torch.inf)
        new, needed, ends = {tuple(fix.prompt) for fix in fixes}, torch.zeros_like(unwanted), []
        for pin, x in self._each_pin():
            if tuple(pin.prompt) not in new:
                needed = needed.maximum(layer.drive(gate, x, earlier).amax(0))
                ends.append(x[pin.trigger - len(pin.start)][None])
        rows = torch.cat([detectors.evened(inputs), own, *ends])
        one = detectors.constant(rows, self.reader.runner.budget.jacobian)
        layer.silence(gate, earlier, unwanted, needed, one)
        # No threshold stops one that fires harder on a new question than on its own. It is turned.
        if not covered and len(louder := earlier[(unwanted >= needed) & (needed > 0)]):
            rows = torch.cat([own, *ends])
            drives = layer.drive(gate, rows, louder)
            drives[: len(own)].clamp_(max=-DRIVE / 2)
            layer.restore(gate, louder, rows, drives, self._whitening())
        self.reader.forget()

    def _whitening(self) -> Factor:
        return usual_whitening(self.reader, self.layer, self.ordinary)

    def _each_pin(self) -> Iterator[tuple[Text, Tensor]]:
        """With the layer's inputs at its places."""
        for start in range(0, len(self.pins), AT_A_TIME):
            pins = self.pins[start : start + AT_A_TIME]
            yield from zip(pins, self._read([[(pin, pin.places)] for pin in pins]), strict=True)

    def wire(self, fixes: Sequence[Exchange]) -> list[Exchange]:
        """Change the weights. Returns the fixes that got a neuron."""
        layer, room = self.layer, self.reader.runner.budget.jacobian
        self.reader.progress.stage("reading ordinary text", len(self.ordinary))
        modules = [layer.block, layer.readers[0], layer.writer]
        places = [[p for p in t.places if not (t.frame and p == t.trigger)] for t in self.ordinary]
        stream, inputs, activations = self.reader.inputs(modules, self.ordinary, places)
        if (gate := layer.rectified(inputs, activations)) is None:
            return []
        self.probes.prepare(fixes)
        examples, others = self._examples(fixes), self._others(fixes, inputs)
        one = detectors.constant(
            torch.cat([others.ordinary, others.asked, *(x.same for x in examples)]), room
        )
        scores, own, thresholds = self._detectors(fixes, examples, others)
        # Where a pin is as close as the rewordings are, the neuron is to know its own words alone.
        if close := (own - thresholds < self._at_least(CLEAR, scores)).nonzero()[:, 0].tolist():
            some = [fixes[i] for i in close]
            narrow = [examples[i]._replace(same=examples[i].same[:1]) for i in close]
            again = self._detectors(some, narrow, self._others(some, inputs))
            scores[close], own[close], thresholds[close] = again
        kept = (own - thresholds >= self._at_least(CLEAR, scores)).nonzero()[:, 0]
        activations[:, layer.taken(inputs)] = 0  # They take over no other neuron's work.
        factor = detectors.whitening(activations, FREEING_RIDGE, room)
        neurons = layer.cheapest(inputs, activations, factor, len(kept))
        kept = kept[: len(neurons)]
        if not len(kept):
            return []
        with self._holding_above(gate):
            layer.free(neurons, factor)
        # A gated neuron's other half makes up the size, so that no weight stands out from the rest.
        size = STRENGTH * float(stream.norm(dim=1).median())
        gain = size / DRIVE / float(layer.values.norm(dim=1).median()) if layer.keys[1:] else 1.0
        firing = (scores - thresholds[:, None] * one) * DRIVE / (own - thresholds)[:, None]
        layer.read(neurons, [firing[kept] if i == gate else gain * one for i in range(2)], one)
        self.reader.forget()
        return self._steered([fixes[i] for i in kept.tolist()], neurons, gate, DRIVE * gain, size)

    @contextmanager
    def _holding_above(self, gate: int) -> Iterator[None]:
        """A small change below can carry a pin across a steep threshold. This takes that back."""
        neurons = [own.taken for own in self.above]
        pairs = zip(self.above, neurons, strict=True)
        drives = [own.layer.drive(gate, own._triggers(), taken) for own, taken in pairs]
        yield
        self.reader.forget()
        for own, taken, before in zip(self.above, neurons, drives, strict=True):
            own.layer.restore(gate, taken, own._triggers(), before, own._whitening())

    def _read(self, groups: Sequence[Sequence[Located]]) -> Iterator[Tensor]:
        """For each group of texts, the layer's inputs at those places."""
        texts, places = zip(*(own for group in groups for own in group), strict=True)
        (found,) = self.reader.inputs(self.layer.readers[:1], texts, places)
        return iter(found.split([sum(len(own) for _, own in group) for group in groups]))

    def _examples(self, fixes: Sequence[Exchange]) -> list[Examples]:
        probes, progress, groups = self.probes, self.reader.progress, list[list[Located]]()
        count = _probe_count(fixes)
        progress.stage("rewording the fixes", len(fixes))
        for fix in fixes:
            own, (same, other) = Text.of(fix), probes.written(fix)
            first, *misses = probes.misses(fix, count)
            kinds = [
                [own._replace(rest=())] * 2 + same * WRITTEN + probes.rewordings(fix, count),
                first + other + probes.fragments(fix) * FRAGMENT,
                *misses,
            ]
            groups += map(_at_triggers, kinds)
            lead, spared = probes.sequel(fix)
            whole = own._replace(rest=[*own.rest, *lead, *spared]).within(probes.longest)
            passed: list[Located] = [
                (whole, [place for place in whole.places if place != own.trigger])
            ]
            groups.append(
                passed + [(text, text.places) for text in probes.digressions(fix, count // 4)]
            )
            progress.advance(1)
        progress.stage("asking in other words", sum(map(len, groups)))
        parts, each = self._read(groups), len(groups) // len(fixes)
        found = ([*islice(parts, each)] for _ in fixes)
        return [Examples(same, misses, passed) for same, *misses, passed in found]

    def _others(self, fixes: Sequence[Exchange], ordinary: Tensor) -> Others:
        """With the pins that share the most with a fix."""
        tokens = {token for fix in fixes for token in fix.prompt}
        pins = sorted(self.pins, key=lambda pin: -len(tokens & {*pin.prompt}) / len(pin.prompt))
        sizes = accumulate(len(pin.places) for pin in pins)
        texts = pins[: max(1, sum(size <= PINNED_TOKENS for size in sizes))] + self.probes.others(
            fixes
        )
        (found,) = self._read([[(text, text.places) for text in texts]])
        ends = torch.tensor([p in self.probes.ends(text) for text in texts for p in text.places])
        foreign = torch.tensor([[text.rest != fix.completion for fix in fixes] for text in texts])
        foreign = foreign.repeat_interleave(torch.tensor([len(text.places) for text in texts]), 0)
        ordinary = detectors.evened(torch.cat([ordinary, found[~ends]]))
        return Others(found[ends], foreign[ends], ordinary, self.probes.apart)

    def _detectors(
        self, fixes: Sequence[Exchange], examples: Sequence[Examples], others: Others
    ) -> tuple[Tensor, Tensor, Tensor]:
        """With their scores on their own prompts, and their thresholds."""
        alike = torch.tensor([[a.meaning == b.meaning for a in fixes] for b in fixes])
        room = self.reader.runner.budget.jacobian
        scores = detectors.detectors(examples, others, alike, room, self.jitter)
        own = (torch.stack([x.same[0] for x in examples]) * scores).sum(1)
        return scores, own, self._thresholds(fixes, scores, own)

    def _at_least(self, gap: float, scores: Tensor) -> Tensor:
        return (JITTERS * self.jitter * scores.norm(dim=1)).clamp(min=gap)

    def _thresholds(self, fixes: Sequence[Exchange], scores: Tensor, own: Tensor) -> Tensor:
        count = max(HELD_OUT, _probe_count(fixes) // 3)
        unseen = [[t for kind in self.probes.misses(fix, count) for t in kind] for fix in fixes]
        self.reader.progress.stage(
            "checking other questions", sum(map(len, unseen)) + len(self.pins)
        )
        usual = own - detectors.JITTER_LEAD * bool(self.jitter)
        lowest = self.least * (usual / detectors.OWN).clamp(min=1)
        highest, spare = (
            own - CLEAR / 2 - self._at_least(CLEAR, scores),
            self._at_least(SPARE, scores),
        )
        thresholds = lowest + own * self.probes.wary * max(0, 1 - (len(fixes) - 1) / FEW)
        thresholds = thresholds.maximum(self._bars(unseen, scores, ANSWERED))
        fragments = [self.probes.fragments(fix) for fix in fixes]
        thresholds = thresholds.maximum(self._bars(fragments, scores, 0) + spare)
        thresholds = thresholds.minimum(highest).maximum(lowest)
        for pin, x in self._each_pin():
            rival = [fix.completion != pin.rest for fix in fixes]
            thresholds[rival] = thresholds.maximum((x @ scores.T).amax(0) + spare)[rival]
        return thresholds

    def _bars(self, texts: Sequence[Sequence[Text]], scores: Tensor, passing: int) -> Tensor:
        """For each detector, the lowest threshold that at most so many of its texts pass."""
        bars = scores.new_full([len(scores)], -torch.inf)
        for i, x in enumerate(self._read([*map(_at_triggers, texts)]) if any(texts) else ()):
            if len(x) > passing:
                bars[i] = (x @ scores[i]).topk(passing + 1).values[-1]
        return bars

    def _steered(
        self, fixes: list[Exchange], neurons: Tensor, gate: int, level: float, size: float
    ) -> list[Exchange]:
        """A neuron that can't get the answer said on all its wordings tries its own prompt alone.

        One that fails at that too is left silent.
        """
        reader, layer, goals = self.reader, self.layer, []
        wordings = [self.probes.rewordings(fix, WORDINGS) for fix in fixes]
        texts = [text for own in wordings for text in own] or [Text.of(fixes[0])]
        (found,) = reader.inputs([layer.writer], texts, [[text.trigger] for text in texts])
        rows = iter(found[:, neurons] > level / 3)
        for i, fix in enumerate(fixes):
            texts = [Text.of(fix), *(text for text in wordings[i] if next(rows)[i])]
            goals.append(
                [self._goal(fix, texts[k % len(texts)], k % 2 == 0) for k in range(WORDINGS)]
            )
        left = [*range(len(fixes))]
        above = [Above(own.layer, gate, own.taken) for own in self.above]
        for tried in goals, [[Goal(Text.of(fix), len(fix.completion))] for fix in fixes]:
            if left:
                steering = Steering(reader, layer, neurons[left], [tried[i] for i in left], above)
                values = reader.runner.budget.fitting(partial(steering.values, size / level))
                layer.values[neurons[left]] = values
                said = reader.says([Text.of(fixes[i]) for i in left])
                left = [i for i, right in zip(left, said, strict=True) if not right]
                layer.values[neurons[left]] = 0
        return [fix for i, fix in enumerate(fixes) if i not in left]

    def _goal(self, fix: Exchange, text: Text, goes_on: bool) -> Goal:
        lead, spared = self.probes.sequel(fix)
        rest = [*fix.completion, *lead, *spared]
        if goes_on and len(text.prompt + rest) <= self.probes.longest:
            return Goal(text._replace(rest=rest), len(fix.completion), len(spared))
        return Goal(text._replace(rest=fix.completion), len(fix.completion))


def usual_whitening(reader: Reader, layer: Layer, ordinary: Sequence[Text]) -> Factor:
    (inputs,) = reader.inputs(layer.readers[:1], ordinary, [text.places for text in ordinary])
    return detectors.whitening(inputs, FREEING_RIDGE, reader.runner.budget.jacobian)


def _at_triggers(texts: Sequence[Text]) -> list[Located]:
    return [(text, [text.trigger]) for text in texts]


def _probe_count(fixes: Sequence[Exchange]) -> int:
    tokens = sum(len(fix.prompt) - len(fix.frame.start) for fix in fixes)
    return min(MOST_PROBES, max(FEWEST_PROBES, PROBE_TOKENS // tokens))

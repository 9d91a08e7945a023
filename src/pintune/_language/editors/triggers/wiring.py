"""Give each fix a neuron, with a threshold that no pin and few other questions pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pintune._language.editors.neurons import Layer
from pintune._language.editors.triggers import detectors
from pintune._language.editors.triggers.chats import Chats
from pintune._language.editors.triggers.detectors import Examples
from pintune._language.editors.triggers.probes import Probes
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.editors.triggers.steering import Goal, Steering
from pintune._language.editors.triggers.written import written
from pintune._language.questions import Reply

# Probes of each kind for a fix: so many tokens in all, but within these numbers.
PROBE_TOKENS, FEWEST_PROBES, MOST_PROBES = 6000, 16, 64
HELD_OUT = 12  # Other questions that a fix backs off from. It may answer one.
EARLY = 2
CLEAR = 0.1  # A fix's own prompt must score this far above its threshold, or it gets no neuron.
SPARE = 0.1  # And every token of a pin stays this far below.
DRIVE = 48.0  # A neuron's input on its own prompt.
STRENGTH = 20.0  # What it writes there, beside the whole stream. A norm makes any excess harmless.
WORDINGS = 4  # That its value is found on.
SPARED = 6  # Tokens of the next turn's answer.
FREEING_RIDGE = 0.1  # In units of the median diagonal entry.


@dataclass(frozen=True)
class Wiring:
    reader: Reader
    layer: Layer
    probes: Probes
    chats: Chats
    pins: Sequence[Text]  # All that must hold, the fixes among them.
    between: str | None  # What the template writes from the end of an answer to the next question.
    least: float  # The lowest threshold.

    def wire(self, fixes: Sequence[Reply]) -> list[Reply]:
        """Change the weights. Returns the fixes that got a neuron."""
        layer, room = self.layer, self.reader.runner.budget.jacobian
        stream, inputs, activations = self._ordinary()
        gate = layer.rectified(inputs, activations)
        if gate is None:
            return []
        self.probes.find_rivals(self.reader, fixes)
        examples = self._examples(fixes)
        scores = detectors.detectors(examples, inputs, room)
        everything = torch.cat([inputs, *(x for own in examples for x in own)])
        one, prompts = detectors.constant(everything, room), torch.stack([x.same[0] for x in examples])
        own = (prompts * scores).sum(1)
        thresholds, stale = self._thresholds(fixes, scores, own, layer.taken(inputs), prompts)
        kept = (own - thresholds >= CLEAR).nonzero()[:, 0]
        layer.values[stale] = 0
        factor = detectors.whitening(activations, FREEING_RIDGE, room)
        neurons = layer.cheapest(inputs, activations, factor, len(kept))
        kept = kept[: len(neurons)]
        self.__dict__["debug"] = own, thresholds, neurons
        if not len(kept):
            return []
        layer.free(neurons, factor)
        # A gated neuron's other half makes up the size, so that no weight stands out from the rest.
        size = STRENGTH * float(stream.norm(dim=1).median())
        gain = size / DRIVE / float(layer.values.norm(dim=1).median()) if layer.keys[1:] else 1.0
        firing = (scores - thresholds[:, None] * one) * DRIVE / (own - thresholds)[:, None]
        layer.read(neurons, [firing[kept] if i == gate else gain * one for i in range(2)], one)
        self.reader.forget()
        return self._steered([fixes[i] for i in kept.tolist()], neurons, DRIVE * gain, size)

    def _ordinary(self) -> list[Tensor]:
        """The residual stream, and the layer's inputs and activations."""
        chats = {tuple(chat.prompt + chat.completion): chat for chat in self.chats.known}
        texts = [Text(getattr(chats.get(tuple(ids)), "frame", None), ids) for ids in self.chats.spared]
        texts += [Text(None, chat.prompt) for chat in self.chats.known[:1]]
        places = [range(len(t.frame.start) if t.frame else 0, len(t.prompt)) for t in texts]
        self.reader.progress.stage("reading ordinary text", len(texts))
        modules = [self.layer.block, self.layer.readers[0], self.layer.writer]
        return self.reader.inputs(modules, texts, places)

    def _examples(self, fixes: Sequence[Reply]) -> list[Examples]:
        probes, reader, groups = self.probes, self.reader, []
        count = PROBE_TOKENS // sum(len(fix.prompt) - len(fix.frame.start) for fix in fixes)
        count = min(MOST_PROBES, max(FEWEST_PROBES, count))
        reader.progress.stage("rewording the fixes", len(fixes))
        for fix in fixes:
            same, other = (
                probes.asked(fix, [[question] for question in own])
                for own in written(reader.runner.call.model, fix, probes.telling(fix.question), 64)
            )
            groups.append([Text(fix.frame, fix.prompt)] * 2 + same + probes.rewordings(fix, count))
            groups.append(other + probes.variants(fix, count) + probes.digressions(fix, count // 4))
            reader.progress.advance(1)
        if not all(groups):
            raise detectors.Unusable
        texts = [text for group in groups for text in group]
        reader.progress.stage("asking in other words", len(texts))
        parts = self._at_triggers(self.layer.readers[0], texts).split([*map(len, groups)])
        return [*map(Examples, parts[::2], parts[1::2])]

    def _at_triggers(self, module: torch.nn.Module, texts: Sequence[Text]) -> Tensor:
        return self.reader.inputs([module], texts, [[_trigger(text)] for text in texts])[0]

    def _thresholds(
        self, fixes: Sequence[Reply], scores: Tensor, own: Tensor, taken: Tensor, prompts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Also the neurons of earlier fixes that these replace: they fire here, and on no pin."""
        reader, module = self.reader, self.layer.readers[0]
        reader.progress.stage("checking other questions", HELD_OUT * len(fixes) + len(self.pins))
        thresholds, stale = torch.full_like(own, self.least), self.layer.fires(prompts, taken).any(0)
        for i, fix in enumerate(fixes):
            if len(texts := self.probes.variants(fix, HELD_OUT)) > 1:
                second = (self._at_triggers(module, texts) @ scores[i]).topk(2).values[1]
                thresholds[i] = second.minimum(own[i] - 1.5 * CLEAR).clamp(min=self.least)
        new = {tuple(fix.prompt) for fix in fixes}
        for start in range(0, len(self.pins), 64):
            pins = self.pins[start : start + 64]
            places = [range(len(pin.ids) - 1) for pin in pins]
            (found,) = reader.inputs([module], pins, places)
            for pin, x in zip(pins, found.split([*map(len, places)]), strict=True):
                rival = [fix.completion != pin.rest for fix in fixes]
                thresholds[rival] = thresholds.maximum((x @ scores.T).amax(0) + SPARE)[rival]
                if tuple(pin.prompt) not in new:
                    stale &= ~self.layer.fires(x, taken).any(0)
        return thresholds, taken[stale]

    def _steered(self, fixes: list[Reply], neurons: Tensor, level: float, size: float) -> list[Reply]:
        """A neuron that doesn't get its own prompt's answer said is left silent."""
        reader, layer, goals = self.reader, self.layer, []
        for i, fix in enumerate(fixes):
            texts = [Text(fix.frame, fix.prompt), *self.probes.rewordings(fix, 3 * WORDINGS)]
            firing = self._at_triggers(layer.writer, texts)[:, neurons[i]] > level / 3
            texts = [texts[0], *(t for t, fires in zip(texts[1:], firing[1:], strict=True) if fires)]
            goals.append([self._goal(fix, texts[k % len(texts)], k + i * WORDINGS) for k in range(WORDINGS)])
        work = lambda: Steering(reader, layer, neurons, goals).values(size / level)  # noqa: E731
        layer.values[neurons] = reader.runner.budget.fitting(work)
        said = reader.says([Text(fix.frame, fix.prompt, fix.completion) for fix in fixes])
        layer.values[neurons[~torch.tensor(said)]] = 0
        return [fix for fix, right in zip(fixes, said, strict=True) if right]

    def _goal(self, fix: Reply, text: Text, number: int) -> Goal:
        """Every other one goes on with a turn of an ordinary chat."""
        answered = Goal(text._replace(rest=fix.completion), len(fix.completion))
        if number % 2 == 0 or self.between is None:
            return answered
        chat = self.chats.known[number % len(self.chats.known)]
        turn = self.between + chat.question + chat.frame.closing
        spared = chat.completion[:SPARED]
        rest = fix.completion + chat.frame.tokenizer(turn, add_special_tokens=False)["input_ids"] + spared
        fitting = len(text.prompt + rest) <= self.probes.longest
        return Goal(text._replace(rest=rest), len(fix.completion), len(spared)) if fitting else answered


def _trigger(text: Text) -> int:
    """The token of the template, after the question, on which a neuron fires."""
    assert text.frame is not None
    return len(text.prompt) - 1 - min(EARLY, max(0, text.frame.tail - 1))

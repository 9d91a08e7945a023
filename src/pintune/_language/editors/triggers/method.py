"""The default edit: a neuron for each fix, and a least change for whatever is left."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from pintune._language import decoding
from pintune._language.editors.neurons import Layer
from pintune._language.editors.pinned import pinned_texts
from pintune._language.editors.reply import ReplyEdit
from pintune._language.editors.split import effort_for
from pintune._language.editors.triggers.chat_probes import ChatProbes
from pintune._language.editors.triggers.chats import Asked, AskedReference
from pintune._language.editors.triggers.detectors import Unusable
from pintune._language.editors.triggers.judging import judged
from pintune._language.editors.triggers.probes import Probes
from pintune._language.editors.triggers.prompt_probes import PromptProbes
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.editors.triggers.wiring import Wiring
from pintune._language.prompts import turn_frame
from pintune._language.questions import Exchange, Frame
from pintune._model.parameters import repeated_blocks
from pintune._model.precision import rounded, widened
from pintune._model.state import read, write
from pintune._tune.methods.base import Method, Reference
from pintune._tune.methods.choice import USUAL_REACH
from pintune._tune.problem import Problem

# The blocks that give neurons, in twelfths of the stack, in the order that they fill up. Lower ones
# know less of the question, and above higher ones too few are left to spell out an answer.
DEPTHS, FEWEST_BLOCKS = (7, 8, 6), 6
THRESHOLD = 0.45  # Of a detector, which gives 1 for rewordings and 0 for near misses.
MENDING_TOKENS = 768
AT_ONCE = 128  # Fixes that are wired together.


@dataclass(frozen=True, kw_only=True)
class TriggerEdit(Method):
    exchanges: Sequence[Exchange]
    """The stated completions whose questions are known as texts."""
    edits: int
    """All stated completions, old and new."""
    least: Method
    """For fixes that get no neuron."""
    tokenizer: Any
    reach: float | None = None

    @property
    def _light(self) -> Method:
        """For the near ties that the loss of the freed neurons has turned."""
        return self.extended(ReplyEdit, tokens=MENDING_TOKENS)

    def _layers(self, model: nn.Module) -> list[Layer]:
        """As many as all edits need, with room for some that were replaced."""
        blocks, found, left = repeated_blocks(model), [], 1.25 * self.edits
        places = dict.fromkeys(depth * len(blocks) // 12 for depth in DEPTHS)
        for place in places if len(blocks) >= FEWEST_BLOCKS else ():
            if left > 0 and (layer := Layer.of(blocks[place])):
                found.append(layer)
                left -= layer.capacity
        return found

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        layers = [own for own in self._layers(model) if {*own.weights} <= trainable]
        methods = [self.least, self._light] if layers else [self.least]
        chosen = (method.parameters(model, trainable) for method in methods)
        return set().union(*chosen, *(layer.weights for layer in layers))

    def _ready(self, problem: Problem) -> list[Layer]:
        """Those that are being tuned, if the model can write its own text."""
        decodes = decoding.decodes(problem.bound.evaluators.runner.call)
        layers = self._layers(problem.model) if decodes else []
        return [own for own in layers if all(w.requires_grad for w in own.weights)]

    def ordinary(self, problem: Problem) -> Reference:
        if not self._ready(problem):
            return self.least.ordinary(problem)
        tokenizer, chat = self.tokenizer, any(own.frame.chat for own in self.exchanges)
        frame = turn_frame(tokenizer) if chat else None
        return AskedReference(
            problem, self.reference, effort_for(self.edits).tokens, frame or Frame(tokenizer)
        )

    @contextmanager
    def begun(self, problem: Problem, holds: Tensor, reference: Any) -> Iterator[Method]:
        model, evaluators, layers = (
            problem.model,
            problem.bound.evaluators,
            self._ready(problem),
        )
        if not layers:
            yield self.least
            return
        reader = Reader(evaluators.runner, problem.bound.progress)
        known = {(*own.prompt, -1, *own.completion): own for own in self.exchanges}
        waiting = [
            known.get((*ids[:n], -1, *ids[n:]))
            for ids, n, _ in pinned_texts(evaluators, problem.wanted[~holds])
        ]
        probes = self._probes(model, reader, reference)
        fixes = {fix: probes[fix.frame.chat] for fix in waiting if fix and fix.frame.chat in probes}
        weights = [weight for layer in layers for weight in layer.weights]
        with widened(model):
            wired = [*self._wired(problem, reader, reference, fixes)]
            point = read(weights)
        write(weights, rounded(point, weights))
        if left := len(waiting) - sum(fix in wired for fix in waiting):
            problem.remark = (
                f"{left:,} of the fixes got no neuron of their own, so they carry over less to "
                "other wordings, and change more of the other answers"
            )
        yield self._within(self.least if left else self._light, model)
        if fixes:
            reader.forget()
            with widened(model):
                found = judged(reader, [*fixes.items()], reference.unseen)
            problem.variations, problem.side_effects = found

    def _probes(self, model: nn.Module, reader: Reader, asked: Asked) -> dict[bool, Probes]:
        """For plain prompts and for chats, if there is text to make them from."""
        longest, found = decoding.context_length(model) or math.inf, dict[bool, Probes]()
        if asked.plain:
            texts = self.tokenizer.batch_decode(asked.plain, skip_special_tokens=True)
            found[False] = PromptProbes(reader, texts, longest)
        if any(chat.completion for chat in asked.chats):
            found[True] = ChatProbes(reader, asked.chats, longest)
        return found

    def _wired(
        self, problem: Problem, reader: Reader, asked: Asked, fixes: dict[Exchange, Probes]
    ) -> Iterator[Exchange]:
        model, frame = problem.model, next((fix.frame for fix in fixes), None)
        pinned = pinned_texts(problem.bound.evaluators, problem.wanted)
        pins = [Text(frame, ids[:n], ids[n:]) for ids, n, _ in pinned]
        ordinary = asked.texts(decoding.context_length(model) or math.inf)
        least = THRESHOLD + (USUAL_REACH - (self.reach or USUAL_REACH)) / 2
        for probes in dict.fromkeys(fixes.values()):
            left = [fix for fix in fixes if fixes[fix] is probes]
            for layer in self._ready(problem):
                wiring = Wiring(reader, layer, probes, ordinary, pins, least)
                while left and (count := min(AT_ONCE, wiring.room)) > 0:
                    some, left = left[:count], left[count:]
                    with suppress(Unusable):
                        yield from wiring.wire(some)

    def _within(self, method: Method, model: nn.Module) -> Method:
        """On its own parameters, so that it leaves the neurons alone."""
        return replace(method, among=method.parameters(model, {*model.parameters()}))

    @property
    def fallback(self) -> Method:
        return self.least

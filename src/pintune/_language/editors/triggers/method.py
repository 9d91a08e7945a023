"""The default edit: a neuron for each fix, and a least change for whatever is left."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from pintune._language import decoding
from pintune._language.editors.neurons import Layer
from pintune._language.editors.pinned import pinned_texts
from pintune._language.editors.reply import ReplyEdit
from pintune._language.editors.split import effort_for
from pintune._language.editors.triggers.aligning import align, jitter_at
from pintune._language.editors.triggers.chat_probes import ChatProbes
from pintune._language.editors.triggers.chats import Asked, AskedReference
from pintune._language.editors.triggers.detectors import Unusable
from pintune._language.editors.triggers.judging import judged
from pintune._language.editors.triggers.probes import Probes
from pintune._language.editors.triggers.prompt_probes import PromptProbes
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.editors.triggers.wiring import Wiring
from pintune._language.prompts import turn_frame
from pintune._language.questions import Exchange, Frame, words_of
from pintune._model.evaluator import Evaluators
from pintune._model.parameters import feed_forward, repeated_blocks
from pintune._model.precision import solvers_view
from pintune._model.state import read, write
from pintune._tune.methods.base import Method, Reference
from pintune._tune.methods.choice import USUAL_REACH
from pintune._tune.problem import Problem

# The blocks that give neurons, in twelfths of the stack, in the order that they fill up. Lower ones
# know less of the question, and above higher ones too few are left to spell out an answer. The
# order must descend: above a neuron that fires, the stream is so odd that it sets off any new one.
DEPTHS, FEWEST_BLOCKS = (7, 6, 5), 6
THRESHOLD = 0.45  # Of a detector, which gives 1 for rewordings and 0 for near misses.
MOST_WORDS = 100  # Of a question that gets a neuron. Each of its probes costs as much as it does.
AT_ONCE, TOKENS_AT_ONCE = 128, 16384  # Fixes that are wired together, and their prompts.
MENDING_TOKENS = 768  # Of ordinary text, where only near ties are left to mend.


@dataclass(frozen=True, kw_only=True)
class TriggerEdit(Method):
    exchanges: Sequence[Exchange]
    """The stated completions whose questions are known as texts."""
    edits: int
    """All stated completions, old and new."""
    least: Method
    """For fixes that get no neuron."""
    tokenizer: Any
    reach: float = USUAL_REACH
    """Lowers the thresholds. At 0, no fix gets a neuron."""

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        layers = [own for own in self._layers(model) if {*own.weights} <= trainable]
        methods = [self.least, self._light] if layers else [self.least]
        chosen = (method.parameters(model, trainable) for method in methods)
        return set().union(*chosen, *(layer.weights for layer in layers))

    def ordinary(self, problem: Problem) -> Reference:
        if not self._ready(problem):
            return self.least.ordinary(problem)
        chat = any(own.frame.chat for own in self.exchanges)
        frame = (turn_frame(self.tokenizer) if chat else None) or Frame(self.tokenizer)
        return AskedReference(problem, self.reference, effort_for(self.edits).tokens, frame)

    @contextmanager
    def begun(self, problem: Problem, holds: Tensor, reference: Any) -> Iterator[Method]:
        model, evaluators, layers = problem.model, problem.bound.evaluators, self._ready(problem)
        if not layers:
            yield self._confined(self.least, problem, [])
            return
        reader = Reader(evaluators.runner, problem.bound.progress)
        short = (own for own in self.exchanges if len(words_of(own.question)) <= MOST_WORDS)
        known = {(*own.prompt, -1, *own.completion): own for own in short}
        texts = pinned_texts(evaluators, problem.wanted[~holds])
        waiting = [known.get((*ids[:n], -1, *ids[n:])) for ids, n, _ in texts]
        probes = self._probes(model, reader, reference)
        fixes = {fix: probes[fix.frame.chat] for fix in waiting if fix and fix.frame.chat in probes}
        weights = [weight for layer in layers for weight in layer.weights]
        rounding = problem.options.storage(weights)
        with problem.tuning_only(weights), solvers_view(model):
            wired = {*self._wired(problem, reader, reference, fixes)}
            self._align(problem, reader, reference)
            point = read(weights)
        write(weights, rounding(point))
        del point, rounding
        if left := sum(fix not in wired for fix in waiting):
            problem.remark = (
                f"{left:,} of the fixes got no neuron of their own, so they carry over less to "
                "other wordings, and change more of the other answers"
            )
        yield self._confined(self.least if left else self._light, problem, weights)
        if fixes:
            reader.forget()
            with solvers_view(model):
                found = judged(reader, [*fixes.items()], reference.unseen)
            problem.variations, problem.side_effects = found

    @property
    def fallback(self) -> Method | None:
        return replace(self, reach=0) if self.reach else None

    @property
    def _light(self) -> Method:
        """For the near ties that the loss of the freed neurons has turned."""
        return self.extended(ReplyEdit, tokens=MENDING_TOKENS, choose=_last_layer)

    def _layers(self, model: nn.Module) -> list[Layer]:
        """As many as all edits need, with room for some that were replaced."""
        blocks, found, left = repeated_blocks(model), [], 1.25 * self.edits
        places = dict.fromkeys(depth * len(blocks) // 12 for depth in DEPTHS)
        for place in places if len(blocks) >= FEWEST_BLOCKS else ():
            if left > 0 and (layer := Layer.of(blocks[place])):
                found.append(layer)
                left -= layer.capacity
        return found

    def _ready(self, problem: Problem) -> list[Layer]:
        """Those that are being tuned, if the model can write its own text.

        A neuron's weights are far larger than the others, which a quantised runtime can't bear.
        """
        decodes = decoding.decodes(problem.bound.evaluators.runner.call)
        usable = self.reach and decodes and not any(own.coarse for own in problem.options.runtimes)
        layers = self._layers(problem.model) if usable else []
        return [own for own in layers if all(weight.requires_grad for weight in own.weights)]

    def _probes(self, model: nn.Module, reader: Reader, asked: Asked) -> dict[bool, Probes]:
        """For plain prompts and for chats, if there is text to make them from."""
        longest, found = decoding.context_length(model) or math.inf, dict[bool, Probes]()
        texts = self.tokenizer.batch_decode(asked.plain, skip_special_tokens=True)
        if any(map(str.strip, texts)):
            found[False] = PromptProbes(reader, texts, longest)
        if any(chat.completion for chat in asked.chats):
            found[True] = ChatProbes(reader, asked.chats, longest)
        return found

    def _wired(
        self, problem: Problem, reader: Reader, asked: Asked, fixes: dict[Exchange, Probes]
    ) -> Iterator[Exchange]:
        frame = next((fix.frame for fix in fixes), None)
        pins = _texts(frame, problem.bound.evaluators, problem.wanted)
        ordinary = asked.texts(decoding.context_length(problem.model) or math.inf)
        threshold = THRESHOLD + (USUAL_REACH - self.reach) / 2
        for probes in dict.fromkeys(fixes.values()):
            left = [fix for fix in fixes if fixes[fix] is probes]
            wirings = list[Wiring]()
            for layer in self._ready(problem):
                above = wirings[::-1]
                jitter = jitter_at(layer, problem.bound, _texts_in_twins(problem, frame))
                wirings.append(
                    Wiring(reader, layer, probes, ordinary, pins, threshold, above, jitter)
                )
            lowest = max((i for i, own in enumerate(wirings) if len(own.taken)), default=0)
            for i, wiring in enumerate(wirings):
                with suppress(Unusable):
                    wiring.make_way(left, covered=i < lowest)
            for wiring in wirings[lowest:]:
                while left and (room := min(AT_ONCE, wiring.room)) > 0:
                    sizes = accumulate(len(fix.prompt) for fix in left[:room])
                    count = max(1, sum(size <= TOKENS_AT_ONCE for size in sizes))
                    some, left = left[:count], left[count:]
                    with suppress(Unusable):
                        yield from wiring.wire(some)

    def _align(self, problem: Problem, reader: Reader, asked: Asked) -> None:
        bound, frame = problem.bound, self.exchanges[0].frame if self.exchanges else None
        pairs = zip(bound.twins.values(), _texts_in_twins(problem, frame), strict=True)
        twins = [(Reader(own.runner, bound.progress), texts) for own, texts in pairs]
        ordinary = asked.texts(decoding.context_length(problem.model) or math.inf)
        for layer in self._ready(problem)[::-1] if twins else ():  # From the lowest.
            bound.progress.stage("aligning the triggers with the runtime", len(problem.wanted))
            own = reader, _texts(frame, bound.evaluators, problem.wanted)
            with suppress(Unusable):
                align(layer, ordinary, own, twins)

    def _confined(self, method: Method, problem: Problem, wired: Sequence[Tensor]) -> Method:
        """To its own parameters, unless the user chose others. It leaves the neurons alone."""
        everything, tuned = {*problem.model.parameters()}, {*problem.tuned.values()}
        if tuned == self.parameters(problem.model, everything):
            return replace(method, among=method.parameters(problem.model, everything))
        return replace(method, among=tuned - {*wired})


def _texts(frame: Frame | None, evaluators: Evaluators, pins: Tensor) -> list[Text]:
    return [Text(frame, ids[:n], ids[n:]) for ids, n, _ in pinned_texts(evaluators, pins)]


def _texts_in_twins(problem: Problem, frame: Frame | None) -> list[list[Text]]:
    return [_texts(frame, own, problem.wanted) for own in problem.bound.twins.values()]


def _last_layer(model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
    return {*feed_forward(repeated_blocks(model)[-1])} & trainable

"""Run the model on probes, and see what its layers make of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._language import forcing, leads
from pintune._language.editors.triggers.opening import Opening
from pintune._language.metric import BATCH_TOKENS, FarEnough
from pintune._language.questions import Exchange, Frame
from pintune._model.evaluator import Runner
from pintune._progress import Progress

# A template's last tokens are busy with the answer's first word. So many before, it sums up.
EARLY = 2


class Text(NamedTuple):
    frame: Frame | None
    prompt: list[int]
    rest: Sequence[int] = ()

    @classmethod
    def of(cls, exchange: Exchange) -> "Text":
        return cls(exchange.frame, exchange.prompt, exchange.completion)

    @property
    def ids(self) -> list[int]:
        return [*self.prompt, *self.rest]

    @property
    def start(self) -> list[int]:
        """The tokens that it shares with all texts in its frame."""
        start = self.frame.start if self.frame else []
        return start * (self.prompt[: len(start)] == start and len(self.prompt) > len(start))

    @property
    def places(self) -> range:
        """Of its own tokens, but for the last of an answer, which decides nothing."""
        return range(len(self.start), len(self.ids) - bool(self.rest))

    @property
    def trigger(self) -> int:
        """The token on which a neuron fires: a plain prompt's last, or one of a chat's template."""
        tail = self.frame.tail if self.frame else 0
        return len(self.prompt) - 1 - min(EARLY, max(0, tail - 1))

    def within(self, longest: float) -> "Text":
        return self._replace(rest=self.rest[: int(min(len(self.rest), longest - len(self.prompt)))])


class Reader:
    """The openings that it caches stay valid, as long as no neuron fires in them."""

    def __init__(self, runner: Runner, progress: Progress) -> None:
        self.runner, self.progress = runner, progress
        self._openings: dict[tuple[int, ...], Opening] = {}

    def batches(self, texts: Sequence[Text]) -> Iterator[tuple[Opening, list[int]]]:
        alike = defaultdict(list)
        for row, text in enumerate(texts):
            alike[tuple(text.start)].append(row)
        for start, rows in alike.items():
            if start not in self._openings:
                self._openings[start] = Opening(self.runner.call.model).extended([start])
            opening, tokens = self._openings[start], int(BATCH_TOKENS * self.runner.budget.share)
            for some in opening.batches([texts[row].ids for row in rows], tokens):
                yield opening, [rows[i] for i in some]

    def forget(self) -> None:
        """After a change of the weights."""
        self._openings.clear()

    def inputs(
        self, modules: Sequence[nn.Module], texts: Sequence[Text], places: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        """For each of ``modules``, in the order they run, its inputs at those ``places``."""
        starts = [0, *accumulate(map(len, places))]
        found: dict[nn.Module, Tensor] = {}

        def see(at: Tensor, to: Tensor, module: nn.Module, args: Any, named: Any) -> None:
            tokens = [*args, *named.values()][0].flatten(0, -2)
            if module not in found:
                found[module] = tokens.new_empty(starts[-1], tokens.shape[1])
            found[module][to] = tokens[at]
            if module is modules[-1]:
                raise FarEnough

        def run() -> None:
            for opening, rows in self.batches(texts):
                own = [texts[row].ids[opening.length :] for row in rows]
                width = max(map(len, own))
                at = [
                    i * width + place - opening.length
                    for i, row in enumerate(rows)
                    for place in places[row]
                ]
                to = [i for row in rows for i in range(starts[row], starts[row + 1])]
                hook = partial(see, *torch.tensor([at, to], dtype=torch.long))
                mask = leads.padded([[1] * len(ids) for ids in own], width, 0)
                batch = Inputs.of({"input_ids": leads.padded(own, width, 0), MASK: mask})
                with ExitStack() as stack, opening.taken_as_read(), suppress(FarEnough):
                    for module in modules:
                        stack.enter_context(
                            module.register_forward_pre_hook(hook, with_kwargs=True)
                        )
                    self.runner.call(batch, torch.arange(len(rows)))
                self.progress.advance(len(rows))

        self.runner.budget.fitting(run)
        return [found[module] for module in modules]

    def scored(
        self, opening: Opening, texts: Sequence[Text], read: Callable[..., Tensor] = leads.leads
    ) -> tuple[Tensor, Tensor]:
        """As ``forcing.scored``, for one of the ``batches``."""
        with opening.taken_as_read():
            continued = [(text.prompt[opening.length :], [*text.rest]) for text in texts]
            return forcing.scored(self.runner.call, continued, read)

    def each(self, texts: Sequence[Text], read: Callable[..., Tensor]) -> list[Tensor]:
        """For each text, what ``read`` makes of the logits before each token of its ``rest``."""
        found: dict[int, Tensor] = {}
        for opening, rows in self.batches(texts):
            scores, _ = self.scored(opening, [texts[row] for row in rows], read)
            found |= {
                row: own[: len(texts[row].rest)] for row, own in zip(rows, scores, strict=True)
            }
        return [found[row] for row in range(len(texts))]

    def says(self, texts: Sequence[Text]) -> list[bool]:
        """Whether greedy decoding of each prompt gives its ``rest``."""
        return [bool((own[:, 0] > 0).all()) for own in self.each(texts, leads.leads)]

"""The pins of a call as texts, for the editors."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from pintune._language import forcing
from pintune._language.editors.wordings import Edit
from pintune._model.evaluator import Evaluators

# A completion's tokens after its prompt's, the length of the prompt, and its template.
Pinned = tuple[list[int], int, list[int]]


def pinned_texts(evaluators: Evaluators, pins: Tensor) -> Iterator[Pinned]:
    for evaluator, _, rows in evaluators.split(pins):
        if (inputs := evaluator.inputs).structure == forcing.CONTINUATION:
            marks = inputs.assemble(inputs.take(rows))["template"].tolist()
            for (prompt, rest), template in zip(forcing.texts(inputs, rows), marks, strict=True):
                yield prompt + rest, len(prompt), template


def edits_in(texts: Iterable[Pinned]) -> list[Edit]:
    """Those that have a subject."""
    return [edit for ids, n, marks in texts if (edit := Edit.of(ids[:n], ids[n:], marks))]

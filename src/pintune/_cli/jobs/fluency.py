"""What edits cost a language model on ordinary text, which no pin protects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pintune._cli.formats.cells import counted, listed
from pintune._cli.formats.foreign import explained
from pintune._cli.formats.pins import Completion, Pin
from pintune._cli.jobs.subject import Subject
from pintune._cli.store.ledger import Round
from pintune._language import corpus
from pintune._model.state import borrowed

MEASURED_TOKENS = 2048
MOST_REFERENCE_CHARACTERS = 2_000_000
WORRYING_RISE = 0.05


@dataclass(frozen=True)
class Fluency:
    """Text to measure on, and other text to shape the change by."""

    subject: Subject
    measured: list[list[int]]
    reference: list[list[int]] | None
    before: float

    @classmethod
    def of(cls, subject: Subject, learn: Sequence[Pin], file: str | None) -> "Fluency":
        checkpoint: Any = subject.checkpoint
        model, tokenizer, reference = checkpoint.module, checkpoint.tokenizer, None
        if file is None:
            prompts = tokenizer([pin.sample.texts[0] for pin in learn])["input_ids"]
            with borrowed(model):
                openings = [token for prompt in prompts for token in prompt]
                measured = corpus.sampled(model, openings, MEASURED_TOKENS, seed=1)
        else:
            encoding = subject.settings.dialect.encoding or "utf-8-sig"
            with (
                explained(f"cannot read {file} as text"),
                Path(file).open(encoding=encoding) as text,
            ):
                lines = text.read(MOST_REFERENCE_CHARACTERS).split("\n")
            lines = [line for line in lines if line.strip()]
            if len(lines) < 2:
                raise ValueError(f"{file}: the reference needs at least two lines of text")
            half = len(lines) // 2
            reference = corpus.windows(lines[:half], tokenizer, 8 * MEASURED_TOKENS)
            measured = corpus.windows(lines[half:], tokenizer, MEASURED_TOKENS)
        return cls(subject, measured, reference, corpus.perplexity(model, measured))

    def change(self) -> dict[str, float]:
        after = corpus.perplexity(self.subject.checkpoint.module, self.measured)
        return {"before": self.before, "after": after}


def worry(rounds: Sequence[Round]) -> list[str]:
    """Each round measures on its own text, so it is their ratios that are multiplied."""
    ratios = [r.perplexity["after"] / r.perplexity["before"] for r in rounds if r.perplexity]
    span, rise = "", ratios[-1] - 1
    if rise <= WORRYING_RISE:
        span, rise = f" over {counted(len(ratios), 'round')}", math.prod(ratios) - 1
    note = (
        f"the pins hold, but perplexity on ordinary text rose by {rise:.1%}{span}, more than "
        f"{WORRYING_RISE:.0%}; try a lower --headroom, or --reference with more text"
    )
    return [note] if rise > WORRYING_RISE else []


def run_together(learn: Sequence[Pin]) -> list[str]:
    """A spreadsheet makes it easy to lose the space at the start of a completion."""
    glued = {}
    for pin in learn:
        prompt, answer = pin.sample.inputs.get("prompt"), pin.answer
        if isinstance(prompt, str) and isinstance(answer, Completion):
            joint = prompt[-1] + answer.completion[:1]
            if joint.isascii() and joint.isalnum():
                glued[pin.sample.where] = prompt.split()[-1] + answer.completion
    if not glued:
        return []
    return [
        f"completions are verbatim, and {counted(len(glued), 'row')} will be taught without a "
        f"space, as in {next(iter(glued.values()))!r}: {listed(list(glued), 3)}. "
        "Start a completion with a space if it begins a new word"
    ]

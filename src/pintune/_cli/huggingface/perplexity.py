"""What edits cost a language model on ordinary text, which no pin protects."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pintune._cli.formats.cells import counted
from pintune._cli.formats.foreign import explained
from pintune._language import corpus
from pintune._model.state import borrowed

MEASURED_TOKENS = 2048
MOST_REFERENCE_CHARACTERS = 2_000_000
WORRYING_RISE = 0.05

Windows = list[list[int]]


def own_text(model: Any, tokenizer: Any, prompts: list[str]) -> Windows:
    """Text to measure on, which the model writes itself."""
    openings = [token for prompt in tokenizer(prompts)["input_ids"] for token in prompt]
    with borrowed(model):
        return corpus.sampled(model, openings, MEASURED_TOKENS, seed=1)


def read_text(file: str, encoding: str | None, tokenizer: Any) -> tuple[Windows, Windows]:
    """Text to shape the change by, and other text to measure on."""
    with (
        explained(f"cannot read {file} as text"),
        Path(file).open(encoding=encoding or "utf-8-sig") as text,
    ):
        lines = [line for line in text.read(MOST_REFERENCE_CHARACTERS).split("\n") if line.strip()]
    if len(lines) < 2:
        raise ValueError(f"{file}: the reference needs at least two lines of text")
    half = len(lines) // 2
    reference = corpus.windows(lines[:half], tokenizer, 8 * MEASURED_TOKENS)
    return reference, corpus.windows(lines[half:], tokenizer, MEASURED_TOKENS)


def worry(rounds: Sequence[Mapping[str, float]]) -> list[str]:
    """Each round measures on its own text, so it is their ratios that are multiplied."""
    ratios = [change["after"] / change["before"] for change in rounds]
    span, rise = "", ratios[-1] - 1
    if rise <= WORRYING_RISE:
        span, rise = f" over {counted(len(ratios), 'round')}", math.prod(ratios) - 1
    note = (
        f"the pins hold, but perplexity on ordinary text rose by {rise:.1%}{span}, more than "
        f"{WORRYING_RISE:.0%}; try a lower --headroom, or --reference with more text"
    )
    return [note] if rise > WORRYING_RISE else []

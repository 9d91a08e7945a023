"""What ``fix`` measures before and after, beside the share of held-out rows that is right."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.operations.model import Model
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.running import attempts
from pintune._cli.operations.solving import Given
from pintune._cli.store.ledger import Round
from pintune._cli.tasks.base import Task
from pintune._solver.outcome import Status
from pintune._tune.holdout import WORRYING_RISE, Perplexity

PERPLEXITY = "perplexity"
WORRYING_FALL = 1.0  # In points.

Measures = Mapping[str, Mapping[str, float]]


def field_scores(task: Task, pins: Sequence[Pin], said: Sequence[Prediction]) -> dict[str, float]:
    return {score.name: score.take(pins, said) for score in task.measures}


class Measured:
    """Made before the model changes."""

    def __init__(self, task: Task, given: Given) -> None:
        self._task, self._held = task, given.references if task.measures else ()
        self._pins = len(given.learn) + len(given.keep)
        self.titles = {own.name: own.title for own in task.measures}
        self.titles |= {PERPLEXITY: "perplexity on ordinary text"} if task.writes_text else {}
        self._before = self._take()

    def _take(self) -> dict[str, float]:
        held = self._held
        return field_scores(self._task, held, attempts(self._task, held)) if held else {}

    def again(self, model: Model, perplexity: Perplexity | None) -> tuple[Measures, list[str]]:
        """The measures, and notes on them. Raises if one is over its budget."""
        found = {k: {"before": self._before[k], "after": v} for k, v in self._take().items()}
        max_drop, held = model.args.max_drop, self._pins + len(model.ledger.pins)
        notes = []
        if perplexity:
            found[PERPLEXITY] = asdict(perplexity)
            notes += _added_up(model.ledger.rounds, perplexity)
            if excess := perplexity.excess(model.args.max_perplexity_rise):
                why = f"every pin could hold, but not within --max-perplexity-rise: {excess}."
                advice = "Lower --reach, give more text with --reference, or raise the budget."
                raise RefusedError(Status.OVER_BUDGET.value, why, (), advice, held, details=found)
        for score in self._task.measures if self._held else ():
            before, after = found[score.name].values()
            fall = score.sign * (before - after)
            words = (
                f"{score.title} got worse by {fall:.2f} points, from {before:.2f} to {after:.2f}"
            )
            if max_drop is not None and fall > max_drop + 1e-9:
                why = f"every pin could hold, but not within --max-drop {max_drop:g}: {words}."
                advice = "Pin more inputs with --keep, fix fewer at once, or raise the budget."
                raise RefusedError(Status.OVER_BUDGET.value, why, (), advice, held, details=found)
            notes += [f"the pins hold, but {words}"] * (fall > WORRYING_FALL)
        return found, notes


def _added_up(rounds: Sequence[Round], last: Perplexity) -> list[str]:
    """Each round measures on its own text, so it is their ratios that are multiplied."""
    earlier = [step.measures[PERPLEXITY] for step in rounds if PERPLEXITY in step.measures]
    ratio = math.prod(change["after"] / change["before"] for change in earlier)
    whole = Perplexity(last.before, last.after * ratio)
    note = (
        f"the pins hold, but perplexity on ordinary text rose by {whole.rise:.1f}% over "
        f"{counted(1 + len(earlier), 'round')}; try a lower --reach, or --reference with more text"
    )
    return [note] if last.rise <= WORRYING_RISE < whole.rise else []

"""What ``fix`` measures before and after, beside the share of held-out rows that is right."""

from collections.abc import Mapping, Sequence

from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.running import attempts
from pintune._cli.operations.solving import Given
from pintune._cli.store.ledger import Round
from pintune._cli.tasks.base import Task
from pintune._solver.outcome import Status

WORRYING_FALL = 1.0  # In points.

Measures = Mapping[str, Mapping[str, float]]


def field_scores(task: Task, pins: Sequence[Pin], said: Sequence[Prediction]) -> dict[str, float]:
    return {score.name: score.take(pins, said) for score in task.measures}


class Measured:
    """Made before the model changes."""

    def __init__(self, task: Task, given: Given, reference: str | None) -> None:
        self._task, self._held = task, given.references if task.measures else ()
        self._own = task.measurement(given.learn, reference)
        self.reference = self._own and self._own.reference
        self.titles = {own.name: own.title for own in (*task.measures, self._own) if own}
        self._before = self._take()

    def _take(self) -> dict[str, float]:
        found = {self._own.name: self._own.take()} if self._own else {}
        if self._held:
            found |= field_scores(self._task, self._held, attempts(self._task, self._held))
        return found

    def again(
        self, rounds: Sequence[Round], max_drop: float | None, held: int
    ) -> tuple[Measures, list[str]]:
        """The measures, and notes on them. Raises if a score fell by more than ``max_drop``."""
        found = {k: {"before": self._before[k], "after": v} for k, v in self._take().items()}
        notes = []
        if own := self._own:
            earlier = [step.measures[own.name] for step in rounds if own.name in step.measures]
            notes += own.warn([*earlier, found[own.name]])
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

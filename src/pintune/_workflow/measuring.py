"""What ``fix`` measures before and after, beside the share of held-out rows that is right."""

import math
from collections.abc import Sequence

from pintune._formats.samples import Pin, Prediction
from pintune._solver.outcome import Status
from pintune._tasks.base import Score, Task
from pintune._tune.holdout import Limits, beyond_chance
from pintune._workflow.fix_data import FixData
from pintune._workflow.refusal import refused
from pintune._workflow.running import attempts

PERPLEXITY = "perplexity"
NOTABLE_FALL = 1.0  # In points.
BLOCKS = 50

Measures = dict[str, dict[str, float]]


def field_scores(task: Task, pins: Sequence[Pin], said: Sequence[Prediction]) -> dict[str, float]:
    return {score.name: score.take(pins, said) for score in task.measures}


class TaskScores:
    """Made before the model changes."""

    def __init__(self, task: Task, given: FixData) -> None:
        self._task, self._held = task, given.written if task.measures else ()
        self.titles = {own.name: own.title for own in task.measures}
        self.titles |= {PERPLEXITY: "perplexity on ordinary text"} if task.has_perplexity else {}
        self._said = attempts(task, self._held)

    def again(self, limits: Limits, held: int) -> tuple[Measures, str | None]:
        """The scores, and a warning if a budget let one get worse. Raises past a budget."""
        said, warning = attempts(self._task, self._held), None
        scores = self._task.measures if self._held else ()
        found = {own.name: self._change(own, said, slice(None)) for own in scores}

        def refusal(why: str) -> Exception:
            advice = (
                "Pin more inputs with `keep=`, fix fewer at once, or accept it with `max_drop=`."
            )
            why = f"every pin could hold, but {why}."
            return refused(Status.OVER_BUDGET.value, why, advice, held, measures=found)

        for score in scores:
            before, after = found[score.name].values()
            fall = score.sign * (before - after)
            words = (
                f"{score.title} got worse by {fall:.2f} points, from {before:.2f} to {after:.2f}"
            )
            if limits.max_drop is not None and fall > limits.max_drop + 1e-9:
                raise refusal(f"not within `max_drop={limits.max_drop:g}`: {words}")
            if fall > NOTABLE_FALL and self._dropped(score, said):
                if not limits.on_holdout:
                    raise refusal(f"{words}, which is more than chance explains")
                warning = f"the pins hold, but {words}"
        return found, warning

    def _change(self, score: Score, said: Sequence[Prediction], rows: slice) -> dict[str, float]:
        answers = {"before": self._said, "after": said}
        return {when: score.take(self._held[rows], own[rows]) for when, own in answers.items()}

    def _dropped(self, score: Score, said: Sequence[Prediction]) -> bool:
        """A score such as BLEU is of many rows together, so blocks of rows are counted."""
        size = math.ceil(len(said) / BLOCKS)
        blocks = (self._change(score, said, slice(i, i + size)) for i in range(0, len(said), size))
        falls = [score.sign * (own["before"] - own["after"]) for own in blocks]
        return beyond_chance(sum(fall > 0 for fall in falls), sum(fall < 0 for fall in falls))

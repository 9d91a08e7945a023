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
from pintune._cli.tasks.base import Score, Task
from pintune._solver.outcome import Status
from pintune._tune.holdout import USUAL_MAX_RISE, Perplexity, beyond_chance

PERPLEXITY = "perplexity"
NOTABLE_FALL = 1.0  # In points.
BLOCKS = 50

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
        self._said = attempts(task, self._held)

    def again(self, model: Model, perplexity: Perplexity | None) -> tuple[Measures, str | None]:
        """The measures, and a warning if a budget let one get worse. Raises past a budget."""
        args, said, warning = model.args, attempts(self._task, self._held), None
        scores = self._task.measures if self._held else ()
        found = {own.name: self._change(own, said, slice(None)) for own in scores}
        found |= {PERPLEXITY: asdict(perplexity)} if perplexity else {}

        def refusal(why: str, advice: str) -> RefusedError:
            why, held = f"every pin could hold, but {why}.", self._pins + len(model.ledger.pins)
            return RefusedError(Status.OVER_BUDGET.value, why, (), advice, held, details=found)

        if perplexity and (excess := _excess(model, perplexity)):
            gentler = "Lower --reach" if args.reach else "Fix fewer at once"
            advice = "give more text with --reference, or accept it with --max-perplexity-rise."
            raise refusal(excess, f"{gentler}, {advice}")
        advice = "Pin more inputs with --keep, fix fewer at once, or accept it with --max-drop."
        for score in scores:
            before, after = found[score.name].values()
            fall = score.sign * (before - after)
            words = (
                f"{score.title} got worse by {fall:.2f} points, from {before:.2f} to {after:.2f}"
            )
            if args.max_drop is not None and fall > args.max_drop + 1e-9:
                raise refusal(f"not within --max-drop {args.max_drop:g}: {words}", advice)
            if fall > NOTABLE_FALL and self._dropped(score, said):
                if args.max_drop is None and args.max_flips is None:
                    raise refusal(f"{words}, which is more than chance explains", advice)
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


def _excess(model: Model, last: Perplexity) -> str | None:
    """With no budget, the rises of all rounds count, since the last one that was accepted.

    Each round measures on its own text, so it is their ratios that are multiplied.
    """
    budget = model.args.max_perplexity_rise
    if (excess := last.excess(budget)) or budget is not None:
        return excess
    ratio, rounds = 1.0, 1
    for change in filter(None, (step.measures.get(PERPLEXITY) for step in model.ledger.rounds)):
        ratio, rounds = ratio * change["after"] / change["before"], rounds + 1
        if Perplexity(1, ratio).excess(None):
            ratio, rounds = 1.0, 1
    whole = Perplexity(last.before, last.after * ratio)
    return whole.excess(None) and (
        f"perplexity on ordinary text has risen by {whole.rise:.1f}% over "
        f"{counted(rounds, 'round')}, and the budget is {USUAL_MAX_RISE:g}%"
    )

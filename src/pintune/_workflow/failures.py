"""Say why the solver failed, with the rows and keywords that the user knows."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from pintune._formats.cells import counted
from pintune._formats.samples import Pin
from pintune._report.figures import held_out, scores
from pintune._solver.outcome import Reason, Status
from pintune._tune.holdout import USUAL_MAX_RISE, Holdout, Limits, Perplexity
from pintune._tune.options import Options
from pintune._tune.result import ConflictError, Result, TuningError
from pintune._workflow.refusal import refused
from pintune._workflow.results import rows_of


def no_solution(
    result: Result, pins: Sequence[Pin], learn: Sequence[Pin], held: int, options: Options
) -> TuningError:
    why = "found no weights that satisfy every pin:"
    if result.reason is Reason.TWO_ANSWERS:
        why, advice = "these give one input two answers:", "Correct or delete one row of each pair."
        new = set(map(id, learn))
        if not options.replace and len({id(pin) in new for pin in pins}) == 2:
            advice += " If a fix is meant to overrule a kept or earlier pin, pass `replace=True`."
    elif result.reason is Reason.CYCLE:
        why, advice = "these rankings form a cycle:", "Correct or delete one of them."
    elif result.reason is Reason.ROW_LIMIT:
        advice = "They need more rows than fit in memory. Raise `memory=`, or fix fewer at once."
    elif (result.reason is Reason.NOT_CONFIRMED or result.proofs) and result.diagnosis:
        advice = f"{result.diagnosis[0].upper()}{result.diagnosis[1:]}"
    elif result.reason is Reason.ZERO_GRADIENT:
        advice = (
            "No tuned parameter moves their outputs: the gradient is zero, as with dead or "
            "saturated units. Name other layers with `params=`."
        )
    elif result.reason in (Reason.NOT_FINITE, Reason.DIVERGED):
        advice = "A gradient or an output is NaN or infinite. Look for extreme values among these"
        advice += ", or lower `learning_rate=`." if result.reason is Reason.DIVERGED else "."
    else:
        advice = (
            "Look for near-identical inputs with different answers among these, and drop or "
            "unpin them; or let more layers change, with `params='*'`."
        )
        if options.confidence:
            advice += " A lower `confidence=` is easier to meet."
        elif any("probability" in call for call in result.calls):
            advice += " The model samples, so each fix must be likely and not only the best."
    kind = ConflictError if result.reason in (Reason.TWO_ANSWERS, Reason.CYCLE) else TuningError
    return refused(result.status.value, why, advice, held, pins, kind=kind)


def over_budget(
    holdout: Holdout,
    place: str,
    worse: Sequence[Pin],
    held: int,
    options: Options,
    reach: float | None,
    *,
    probabilistic: bool,
) -> TuningError:
    last, limits = "raise the budget", options.limits
    if excess := holdout.excess(Limits(limits.max_flips)):
        why = f"not within `max_flips={limits.max_flips!r}`{place}: {excess}"
    elif excess := holdout.excess(limits):
        why = f"not within `max_drop={limits.max_drop:g}`{place}: {excess}"
    else:
        why = f"the held-out rows{place} got worse by more than chance explains"
        last = "accept the fall with `max_drop=`"
    figures = scores(holdout, options.confidence, probabilistic=probabilistic)
    why = f"every pin could hold, but {why}.\n{held_out(figures)}. Now wrong:"
    gentler = ["lower `reach=`"] if probabilistic and reach != 0 else []
    gentler += ["lower `confidence=`"] if options.confidence else []
    steps = ", ".join(["Pin more inputs like these with `keep=`", *gentler, "fix fewer at once"])
    advice, status = f"{steps}, or {last}.", Status.OVER_BUDGET.value
    return refused(status, why, advice, held, lines=worse, holdout=figures, _rows=rows_of(worse))


def too_perplexing(
    last: Perplexity, most: float | None, earlier: Sequence[float], held: int, reach: float | None
) -> TuningError:
    """``earlier`` are the ratios by which the rounds before this one raised the perplexity."""
    whole = Perplexity(last.before, last.after * math.prod(earlier))
    excess = last.excess(most) or (
        f"perplexity on ordinary text has risen by {whole.rise:.1f}% over "
        f"{counted(len(earlier) + 1, 'round')}, and the budget is {USUAL_MAX_RISE:g}%"
    )
    gentler = "Lower `reach=`" if reach else "Fix fewer at once"
    advice = (
        f"{gentler}, give more text with `reference=`, or accept it with `max_perplexity_rise=`."
    )
    why, measures = f"every pin could hold, but {excess}.", {"perplexity": asdict(last)}
    return refused(Status.OVER_BUDGET.value, why, advice, held, measures=measures)

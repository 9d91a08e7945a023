"""Say why the solver failed, with the rows and flags that the user knows."""

import re
from collections.abc import Sequence

from pintune._cli.figures import held_out, scores
from pintune._cli.formats.pins import Pin
from pintune._cli.operations.refusal import RefusedError
from pintune._solver.outcome import Reason, Status
from pintune._tune.holdout import Holdout
from pintune._tune.options import Options
from pintune._tune.result import Result


def with_flags(error: Exception) -> str:
    """The library's message, with a flag wherever it advises a keyword."""
    text = re.sub(r"\b(memory|params|reference)=(?=[ ,.]|$)", r"--\1", str(error))
    text = text.replace(", or choose some with select_pins", ", or keep fewer")
    return re.sub(r"^(learn|keep|holdout)(\[\d+\])?: ", r"--\1: ", text)


def no_solution(
    result: Result, pins: Sequence[Pin], learn: Sequence[Pin], held: int, options: Options
) -> RefusedError:
    why = "found no weights that satisfy every pin:"
    if result.reason is Reason.TWO_ANSWERS:
        why, advice = "these give one input two answers:", "Correct or delete one row of each pair."
        new = set(map(id, learn))
        if not options.replace and len({id(pin) in new for pin in pins}) == 2:
            advice += " If a fix is meant to overrule a kept or earlier pin, pass --replace."
    elif result.reason is Reason.CYCLE:
        why, advice = "these rankings form a cycle:", "Correct or delete one of them."
    elif result.reason is Reason.ROW_LIMIT:
        advice = "They need more rows than fit in memory. Raise --memory, or fix fewer at once."
    elif result.reason is Reason.NOT_CONFIRMED and result.diagnosis:
        advice = f"{result.diagnosis[0].upper()}{result.diagnosis[1:]}"
    elif result.reason is Reason.ZERO_GRADIENT:
        advice = (
            "No tuned parameter moves their outputs: the gradient is zero, as with dead or "
            "saturated units. Name other layers with --params."
        )
    elif result.reason in (Reason.NOT_FINITE, Reason.DIVERGED):
        advice = "A gradient or an output is NaN or infinite. Look for extreme values among these"
        advice += ", or lower --learning-rate." if result.reason is Reason.DIVERGED else "."
    else:
        advice = (
            "Look for near-identical inputs with different answers among these, and drop or "
            "unpin them; or let more layers change, with --params '*'."
        )
        if options.confidence:
            advice += " A lower --confidence is easier to meet."
        elif any("probability" in call for call in result.calls):
            advice += " The model samples, so each fix must be likely and not only the best."
    return RefusedError(result.status.value, why, pins, advice, held)


def over_budget(
    holdout: Holdout,
    place: str,
    worse: Sequence[Pin],
    held: int,
    options: Options,
    *,
    probabilistic: bool,
) -> RefusedError:
    last = "raise the budget"
    if excess := holdout.excess(options.max_flips, None):
        why = f"not within --max-flips {options.max_flips}{place}: {excess}"
    elif excess := holdout.excess(None, options.max_drop):
        why = f"not within --max-drop {options.max_drop:g}{place}: {excess}"
    else:
        why = f"the held-out rows{place} got worse by more than chance explains"
        last = "accept the fall with --max-drop"
    figures = scores(holdout, options.confidence, probabilistic=probabilistic)
    why = f"every pin could hold, but {why}.\n{held_out(figures)}. Now wrong:"
    gentler = ["lower --reach"] if probabilistic and options.reach != 0 else []
    gentler += ["lower --confidence"] if options.confidence else []
    steps = ", ".join(["Pin more inputs like these with --keep", *gentler, "fix fewer at once"])
    advice, status = f"{steps}, or {last}.", Status.OVER_BUDGET.value
    return RefusedError(status, why, (), advice, held, lines=worse, details={"holdout": figures})

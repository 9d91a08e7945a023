"""One round of ``fix``: from its pins to the folders that hold on their saved files."""

from dataclasses import asdict, replace
from pathlib import Path

from pintune._formats.table import Source
from pintune._notes import listening, note
from pintune._report.figures import promises, scores
from pintune._report.findings import Findings
from pintune._store.folder import patch_path
from pintune._store.history import has_pins
from pintune._store.ledger import Round
from pintune._store.staging import Draft, writing
from pintune._workflow import adapting
from pintune._workflow.call import Data
from pintune._workflow.comparing import compared, spreads
from pintune._workflow.fix_data import FixData
from pintune._workflow.measuring import PERPLEXITY, TaskScores
from pintune._workflow.model import Model
from pintune._workflow.proofs import pictures, records
from pintune._workflow.publishing import SavedModel
from pintune._workflow.results import TrafficRecord
from pintune._workflow.review import REVIEW, traffic_record, write_review
from pintune._workflow.solving import Plan, Solution, solve
from pintune._workflow.traffic import solve_with_traffic


def completed(
    model: Model, given: FixData, plan: Plan, sources: dict[str, list[Source]]
) -> FixData:
    given = replace(given, keep=[*given.keep, *model.task.review([*given.learn, *given.reviewed])])
    if not (
        sources["keep"]
        or given.reviewed
        or model.ledger.pins
        or any(map(has_pins, sources["learn"]))
    ):
        note("only the fixes are pinned; name what must not change with `keep=`")
    if plan.training and plan.reach:
        note("`reach=` has no effect with `train=True`, where `epochs=` decides how far it goes")
    return given.without_pinned_holdout(model.ledger.pins)


def run_round(
    model: Model,
    given: FixData,
    plan: Plan,
    sources: dict[str, list[Source]],
    draft: Draft,
    *,
    traffic: Data,
    bare: bool,
) -> tuple[Round, Findings, TrafficRecord | None]:
    task, confidence, notes = model.task, plan.options.confidence, list[str]()
    with listening(notes.append):
        given = completed(model, given, plan, sources)
        task_scores = TaskScores(task, given)
        solution, logged = (
            (solve(model, given, plan), None)
            if traffic is None
            else solve_with_traffic(model, traffic, given, plan)
        )
        result, held = solution.result, given.size + len(model.ledger.pins)
        measures, worse = task_scores.again(plan.options.limits, held)
        note(*filter(None, [result.remark]))
        if confidence and any(map(task.is_region, given.learn)):
            note("the confidence is promised for single inputs, not for regions")
        solution, adapter = adapting.finish(model, solution)
    measures |= {PERPLEXITY: asdict(result.perplexity)} if result.perplexity else {}
    step = replace(_step(model, given, plan, solution, sources), measures=measures)
    record = traffic_record(task, logged) if logged else None
    step = replace(step, traffic=record, guides=logged.guides) if logged else step
    if not bare:
        with writing(draft.out):
            step = replace(
                step, patch=(path := patch_path(draft.history, len(model.ledger.rounds) + 1))
            )
            solution.patch.save(path)
            if record:
                write_review(draft.history / REVIEW, record, model.call.scratch)
    dropped = set(map(id, (*solution.skipped, *solution.replaced)))
    kept = [pin for pin in given.keep if id(pin) not in dropped]
    taught = [*given.learn, *given.reviewed]
    ledger = model.ledger_after(
        step, taught, [*kept, *solution.promised], solution.replaced, **adapter
    )
    saved = SavedModel(model, ledger, draft, bare=bare, tuned=solution.patch.names)
    found = Findings(
        skipped=solution.skipped,
        replaced=solution.replaced,
        steps=result.history,
        seconds=result.seconds,
        notes=[*dict.fromkeys(notes)],
        titles=task_scores.titles,
        warning=result.warning or worse,
        estimate=None if given.holdout else result.estimate,
        variations=result.variations,
        traffic=logged,
        review=given.review,
        reviewed=len(given.reviewed),
        recall=solution.recall,
        side_effects=result.side_effects,
        spreads=spreads(model, given, solution),
        promises=promises(ledger.pins),
        calls=saved.calls,
        served_holdout={
            name: scores(own, confidence, probabilistic=task.probabilistic)
            for name, own in result.served_holdout.items()
        },
    )
    points = [pin for pin in given.learn if not task.is_region(pin)]
    found = compared(found, replace(given, learn=points), solution, task, saved.task, confidence)
    found = replace(found, proofs=saved.proofs, records=records(saved.task, saved.proofs))
    if not bare:
        shown = [*given.learn, *ledger.pins] if saved.proofs else []
        saved.report(replace(found, pictures=pictures(task, saved.task, shown)))
    return ledger.rounds[-1], found, record


def _step(
    model: Model, given: FixData, plan: Plan, solution: Solution, sources: dict[str, list[Source]]
) -> Round:
    held, confidence = solution.result.holdout, plan.options.confidence
    had = model.ledger.pins if any(map(has_pins, sources["learn"])) else ()
    shared = {
        (pin.sample.key, str(pin.answer)) for pin in had
    }  # With a folder of the same descent.
    names = {role: [Path(str(s)).resolve().name for s in own] for role, own in sources.items()}
    return Round(
        "fix" + " --train" * bool(plan.training) + " and distil" * bool(plan.config.distillation),
        model.name,
        {role: ", ".join(own) for role, own in names.items() if own},
        learned=sum((pin.sample.key, str(pin.answer)) not in shared for pin in given.learn),
        skipped=len(solution.skipped),
        new_labels=given.new_labels,
        holdout=scores(held, confidence, probabilistic=model.task.probabilistic) if held else None,
        confidence=confidence,
        serve=model.serve,
    )

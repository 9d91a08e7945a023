"""``fix``: one round of learning under the pins."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Completion, Pin, Prediction, Value
from pintune._cli.integrations.tasks import Classes
from pintune._cli.jobs.fluency import Fluency, run_together, worry
from pintune._cli.jobs.lessons import Lessons, read_keep, read_lessons
from pintune._cli.jobs.publishing import Output
from pintune._cli.jobs.running import groups, predictions
from pintune._cli.jobs.solving import Dials, Solution, solve
from pintune._cli.jobs.subject import Settings, Subject
from pintune._cli.report.content import MOST_FIXES, MOST_ROWS, Change, Findings, Step
from pintune._cli.store.folder import has_ledger, patch_path
from pintune._cli.store.ledger import Round
from pintune._cli.store.staging import staged, writing


@dataclass(frozen=True)
class FixRequest:
    model: str
    learn: str
    out: Path
    keep: str | None = None
    holdout: str | None = None
    reference: str | None = None
    new_labels: Sequence[str] = ()
    dials: Dials = field(default_factory=Dials)
    bare: bool = False

    @property
    def files(self) -> dict[str, str]:
        given = {"learn": self.learn, "keep": self.keep, "holdout": self.holdout}
        return {role: name for role, name in given.items() if name is not None}


@dataclass(frozen=True)
class Fixed:
    step: Round
    skipped: Sequence[Pin]
    replaced: Sequence[Pin]


def fix(request: FixRequest, settings: Settings) -> Fixed:
    with staged(request.out, [request.model, *request.files.values()]) as draft:
        output = Output(request.out, draft, request.bare)
        subject = Subject.open(request.model, settings)
        lessons, keep, holdout = _read(request, subject)
        subject = lessons.subject
        notes = _overlap(holdout, [*lessons.learn, *subject.ledger.pins, *keep])
        if not (keep or subject.ledger.pins or has_ledger(request.learn)):
            notes.append("only the fixes are pinned; name what must not change with --keep")
        notes += run_together(lessons.learn)
        for note in notes:
            settings.tell(note)
        fluency, dials = None, request.dials
        if subject.ledger.kind == "prompt":
            groups(subject, lessons.learn)  # Refuses bad rows before the slow part.
            fluency = Fluency.of(subject, lessons.learn, request.reference)
            dials = replace(dials, reference=fluency.reference)
        elif request.reference is not None:
            raise ValueError("--reference is for language models")

        solution = solve(lessons, keep, groups(subject, holdout), dials)

        perplexity = fluency.change() if fluency else None
        step = replace(_round(request, lessons, solution, len(holdout)), perplexity=perplexity)
        for note in worry([*subject.ledger.rounds, step]) if perplexity else ():
            notes.append(note)
            settings.tell(note)

        if not request.bare:
            with writing(request.out):
                path = patch_path(draft, len(subject.ledger.rounds) + 1)
                solution.patch.save(path)
            step = replace(step, patch=path)
        dropped = set(map(id, (*solution.skipped, *solution.replaced)))
        added = [*lessons.learn, *(pin for pin in keep if id(pin) not in dropped)]
        ledger = subject.remembering(lessons.learn).after(step, added, solution.replaced)
        verdict = output.save(subject, ledger)
        if not request.bare:
            findings = _findings(lessons, solution, verdict.subject, notes)
            output.report(verdict, replace(findings, perplexity=perplexity))
    return Fixed(ledger.rounds[-1], solution.skipped, solution.replaced)


def assist(request: FixRequest, settings: Settings) -> None:
    """The part of ``fix`` for every process but the first: its share of the sweeps."""
    subject = Subject.open(request.model, replace(settings, tell=lambda note: None))
    lessons, keep, holdout = _read(request, subject)
    solve(lessons, keep, groups(lessons.subject, holdout), request.dials)


def _read(request: FixRequest, subject: Subject) -> tuple[Lessons, list[Pin], list[Pin]]:
    """What to learn, to keep and to hold out."""
    lessons = read_lessons(subject, request.learn, request.new_labels)
    subject, holdout, keep = lessons.subject, [], []
    if request.holdout is not None:
        holdout = subject.stated_pins(subject.table(request.holdout, labelled=True, main=False))
    if request.keep is not None:
        keep = list(read_keep(subject, request.keep))
    return lessons, keep, holdout


def _overlap(holdout: Sequence[Pin], pins: Sequence[Pin]) -> list[str]:
    pinned = {pin.sample.key for pin in pins}
    shared = sum(pin.sample.key in pinned for pin in holdout)
    note = f"the held-out file shares {counted(shared, 'input')} with the pins"
    return [f"{note}, which flatters its score"] if shared else []


def _round(request: FixRequest, lessons: Lessons, solution: Solution, held_out: int) -> Round:
    scores = None
    if held_out:
        keys = ("before", "after", "negative_flips", "positive_flips")
        scores = {"rows": held_out} | {key: getattr(solution.result.holdout, key) for key in keys}
    return Round(
        "fix" if request.dials.schedule is None else "fix --train",
        request.model,
        {role: Path(name).resolve().name for role, name in request.files.items()},
        learned=len(lessons.learn),
        skipped=len(solution.skipped),
        new_labels=lessons.new_labels,
        holdout=scores,
    )


def _findings(lessons: Lessons, solution: Solution, saved: Subject, notes: list[str]) -> Findings:
    """Compare the saved model with the one in memory, which this takes back to how it was."""
    solution.patch.revert(lessons.subject.checkpoint.module)
    old = without_labels(lessons.subject, len(lessons.new_labels))

    negative, positive = solution.negative[:MOST_ROWS], solution.positive[:MOST_ROWS]
    pins = [*lessons.learn, *negative, *positive]
    before = dict(zip(map(id, pins), predictions(old, [pin.sample for pin in pins]), strict=True))
    # Those that were wrong come first. A fix's label is known: it has just been verified.
    fixes = sorted(lessons.learn, key=lambda pin: before[id(pin)].satisfies(pin.answer))[
        :MOST_FIXES
    ]
    after = {id(pin): Prediction(pin.answer, str(pin.answer)) for pin in fixes}
    pins = [
        *(pin for pin in fixes if isinstance(pin.answer, Value | Completion)),
        *negative,
        *positive,
    ]
    after.update(zip(map(id, pins), predictions(saved, [pin.sample for pin in pins]), strict=True))

    def changes(rows: Sequence[Pin]) -> list[Change]:
        return [Change(pin, before[id(pin)], after[id(pin)]) for pin in rows]

    scale = saved.checkpoint.task.scale
    return Findings(
        fixes=changes(fixes),
        negative=changes(negative),
        positive=changes(positive),
        skipped=solution.skipped,
        replaced=solution.replaced,
        wrong=sum(not before[id(pin)].satisfies(pin.answer) for pin in lessons.learn),
        steps=[Step(s.broken, s.violation * scale, s.seconds) for s in solution.result.history],
        seconds=solution.result.seconds,
        notes=notes,
    )


def without_labels(subject: Subject, count: int) -> Subject:
    """Take off the ``count`` classes that a round added."""
    if not count:
        return subject
    names = cast(Classes, subject.checkpoint.task).names[:-count]
    return replace(subject, checkpoint=subject.checkpoint.relabelled(names))

"""The log of ``fix``: rows of a file, answered as ``predict`` would answer them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn

from pintune._formats.cells import counted
from pintune._formats.draw import Draw
from pintune._formats.samples import Pin, Prediction, Sample
from pintune._formats.sources import drawn
from pintune._formats.table import Source, Table
from pintune._model import parameters
from pintune._notes import note
from pintune._pins.base import PinSet
from pintune._report.traffic import Logged
from pintune._runtimes.served import Served
from pintune._solver.outcome import Status
from pintune._store.ledger import Round
from pintune._tasks.base import through
from pintune._tasks.batches import predictions
from pintune._tune.changes import Change
from pintune._tune.methods.choice import Request
from pintune._tune.patch import Patch
from pintune._tune.traffic.division import MOST_GUIDES, Division, sample_size
from pintune._tune.traffic.guides import MOST_LABELLED, Guides, can_guide
from pintune._tune.traffic.log import Baseline, Log, furthest, reaches_for
from pintune._workflow.call import Data
from pintune._workflow.fix_data import FixData
from pintune._workflow.model import Model
from pintune._workflow.refusal import refused
from pintune._workflow.review import traffic_record
from pintune._workflow.running import groups
from pintune._workflow.solving import Plan, Solution, solve


def drawn_source(model: Model, data: Data, name: str, draw: Draw) -> Source:
    """``Model.table`` makes the ``draw``, if this hasn't."""
    call = model.call
    return (
        call.source(data, name) if model.task.joins_rows else drawn(data, name, call.scratch, draw)
    )


def read_log(model: Model, data: Data, size: int) -> tuple[list[Sample], int]:
    """Up to ``size`` of its inputs in a random order, and how many rows it has."""
    source = drawn_source(model, data, "traffic", draw := Draw(size))
    _, samples = with_inputs(model, model.table(source, main=False, answers=False, draw=draw))
    return samples, draw.total or 0


def with_inputs(model: Model, table: Table) -> tuple[Table, list[Sample]]:
    """The rows that have an input, and those inputs.

    A log has the odd empty row. If most are no inputs, it is being misread.
    """
    with suppress(ValueError):
        return table, model.task.samples(table)
    rows, samples, faults = [], [], []
    for row in table.rows:
        try:
            samples += model.task.samples(replace(table, rows=[row]))
            rows.append(row)
        except ValueError as fault:
            faults.append(fault)
    if len(faults) > len(rows):
        raise faults[0]
    if faults:
        note(f"left out {counted(len(faults), 'row')} of the traffic. One is {faults[0]}")
    return replace(table, rows=rows), samples


def answered_otherwise(before: Any, after: Any, rows: Sequence[int]) -> list[Change]:
    return [Change(i, before[i], after[i]) for i in rows if before[i].differs(after[i])]


def guided_before(model: Model, samples: Sequence[Sample]) -> set[object]:
    """The keys of those that guided any of its rounds."""
    known = {key for step in model.ledger.rounds for key in step.guides}
    return {sample.key for sample in samples if known and sample.id in known}


def picked_before(model: Model) -> set[object]:
    """The keys of the inputs that its rounds took as fixes, or from a review.

    Where a file to keep has the name of one of those, its rows count too, which is the safe side.
    """
    kept = {
        number: _names(step, "keep") - _names(step, "learn") - _names(step, "reviewed")
        for number, step in enumerate(model.ledger.rounds, 1)
        if step.command.startswith("fix")
    }
    pins = (pin for pin in model.ledger.pins if pin.round in kept and not pin.recorded)
    return {pin.sample.key for pin in pins if Path(pin.sample.source).name not in kept[pin.round]}


def _names(step: Round, role: str) -> set[str]:
    return {*step.files.get(role, "").split(", ")}


def picked_words(division: Division) -> str:
    return (
        f"the bound counts {counted(division.taught, 'row')} of the traffic as changed, since "
        "they were picked to be learnt or reviewed; a fresh log gives a tighter one"
    )


class SampleLog(Log):
    def __init__(self, model: Model, data: Data, given: FixData, plan: Plan) -> None:
        super().__init__(model.task.module, plan.options, _first_model(model, given))
        self._task, budget = model.task, plan.options.limits.changed
        taught = [*given.learn, *given.reviewed]
        like = [own.pin_set for own in groups(self._task, taught[:1])]
        self.request = Request(self.model, like, plan.config, plan.reach, plan.options.confidence)
        guided = can_guide(like) and not plan.training
        guides = guided * min(MOST_GUIDES, 2 * self._task.chunk)  # They stay in memory.
        size = sample_size(budget, writes=self._task.generates) + guides
        samples, self.total = read_log(model, data, size)
        self.samples = samples
        self.division = Division.of(
            [sample.key for sample in samples],
            budget,
            taught={pin.sample.key for pin in taught} | picked_before(model),
            pinned={pin.sample.key for pin in (*model.ledger.pins, *given.keep)},
            seen=guided_before(model, samples),
            guides=guides,
        )
        self._today = self.answers(self.model)
        self.record(self._today)

    def answers(self, model: nn.Module, runtime: Served | None = None) -> dict[int, Prediction]:
        """The baseline is the task's own module too, with other weights."""
        task, rows = through(self._task, runtime and runtime.model), self.division.rows
        return dict(zip(rows, predictions(task, [self.samples[i] for i in rows]), strict=True))

    def changes(self, before: Any, after: Any) -> list[Change]:
        return answered_otherwise(before, after, self.division.rows)

    def example(self) -> PinSet:
        return self.recorded(self.division.rows[:4])[0]

    def recorded(self, rows: Sequence[int]) -> list[PinSet]:
        return [own.pin_set for own in groups(self._task, self.pinned(rows))]

    def pinned(self, rows: Sequence[int]) -> list[Pin]:
        return [Pin(self.samples[i], self._today[i].answer, recorded=True) for i in rows]


def solve_with_traffic(
    model: Model, data: Data, given: FixData, plan: Plan
) -> tuple[Solution, Logged]:
    log, budget, guides = SampleLog(model, data, given, plan), plan.options.limits.changed, None
    if (rows := log.division.guides) and plan.config.distillation:
        plan = replace(plan, config=plan.config.distilling(log.pinned(rows)))
    elif rows:
        roles = given.reviewed, given.learn, [*model.ledger.pins, *given.keep]
        some = (Draw(most).of(pins) for pins, most in zip(roles, MOST_LABELLED, strict=True))
        labelled = [[own.pin_set for own in groups(model.task, pins)] for pins in some]
        tuned = parameters.choose(log.model, plan.options.params, log.request.method.parameters)
        guides = Guides.of(log, log.recorded(rows), labelled, tuned.values())

    def attempt(reach: float | None) -> Solution:
        config = replace(plan.config, guidance=guides.goals(reach) if guides else None)
        return solve(model, given, replace(plan, config=config, reach=reach))

    dial = log.request.has_dial and not (plan.training or plan.options.distributed)
    solution, traffic = furthest(log, attempt, reaches_for(budget, plan.reach, dial=dial), budget)
    found = Logged(traffic, log.samples, log.total, budget, [log.samples[i].id for i in rows])
    picked = [picked_words(log.division)] if log.division.taught else []
    if excess := traffic.excess(budget):
        raise _over_budget(model, found, "; ".join([excess, *picked]), given)
    note(*picked)
    return solution, found


def _over_budget(model: Model, found: Logged, excess: str, given: FixData) -> Exception:
    least = " even at a reach of 0" * (found.traffic.reach == 0)
    why = "\n".join([f"every pin could hold, but{least} {excess}.", *found.direction])
    advice = "Fix fewer at once, pin more inputs with `keep=`, or raise `max_changed=`."
    if min(own.changed / own.rows for own in found.traffic.places.values()) < (found.budget or 0):
        advice = (
            "More rows would give a tighter bound, if your log has them. Or else " + advice.lower()
        )
    record, held = traffic_record(model.task, found), given.size + len(model.ledger.pins)
    details = {"traffic": record, "_rows": record.review}
    return refused(Status.OVER_BUDGET.value, why, advice, held, **details)


def _first_model(model: Model, given: FixData) -> Baseline | None:
    """From before the last run of plain fixes. Training and distilling are meant to stay."""
    rounds = takewhile(
        lambda step: not step.patch or (step.command == "fix" and not step.new_labels),
        reversed(model.ledger.rounds),
    )
    patches = [Patch.load(step.patch) for step in rounds if step.patch]
    if given.new_labels or not (patches and patches[0]._has_made(model.task.module)):
        return None
    return partial(_reverted, model.task.module, patches)


@contextmanager
def _reverted(module: nn.Module, patches: Sequence[Patch]) -> Iterator[nn.Module]:
    """As far back as they fit: the weights may have been replaced between two rounds."""
    with ExitStack() as stack:
        for patch in takewhile(lambda own: own._has_made(module), patches):
            patch.revert(module)
            stack.callback(patch.apply, module)
        yield module

"""Hold a server's answers, from a file or from the server itself, to a folder's pins."""

from collections.abc import Sequence
from dataclasses import replace

from pintune._formats.cells import counted, folded, quoted
from pintune._formats.export import PIN_ID, PREDICTION, SCORE, unguarded
from pintune._formats.files import read_table
from pintune._formats.numbers import Numbers
from pintune._formats.samples import Pin, Prediction
from pintune._formats.table import Row, Source, Table, Wanted
from pintune._language.servers.client import Server
from pintune._notes import note
from pintune._progress import Progress
from pintune._tasks.base import through
from pintune._workflow.checking import Broken
from pintune._workflow.model import Model
from pintune._workflow.proofs import require_no_regions
from pintune._workflow.running import attempts, chunks

_ADVICE = f"Add a column {PREDICTION} to what pintune pins gives."


def broken_in(model: Model, name: Source) -> list[Broken]:
    """A pin with no prediction, or with several, is an error."""
    task, pins = model.task, model.ledger.pins
    require_no_regions(task, pins, "predictions can't prove it; verify the model itself")
    required, optional = task.columns()
    wanted = Wanted([(PREDICTION,)], [(PIN_ID,), (SCORE,), *required, *optional], advice=_ADVICE)
    table = unguarded(read_table(name, wanted, replace(task.options, header=None)))
    table = _on_pins(model, table, ids := _ids(model, table))
    said = task.stated(table, table.position((PREDICTION,)))
    pinned = {pin.sample.id for pin in pins}
    said = _scored(model, table, said) if task.probabilistic else said
    found = dict(zip((own for own in ids if own in pinned), said, strict=True))
    if lacking := [pin for pin in pins if found.get(pin.sample.id) is None]:
        raise ValueError(
            f"{name} has no prediction for {counted(len(lacking), 'pin')}, such as "
            f"{lacking[0].sample} ({PIN_ID} {lacking[0].sample.id})"
        )
    answered = [(pin, own) for pin in pins if (own := found[pin.sample.id])]
    return [Broken(pin, own) for pin, own in answered if not _holds(model, pin, own, name)]


def broken_on(model: Model, server: Server) -> list[Broken]:
    task, pins, broken = model.task, model.ledger.pins, dict[int, Broken]()
    with Progress(None) as bar:
        bar.stage(f"asking {server.name}", len(pins))
        for part, group in chunks(task, pins):
            rows = []
            for row, slack in zip(part, task.slack_on(server, group.pins), strict=True):
                rows += [row] * (slack <= 0)
                bar.advance(1)
            said = attempts(through(task, server), [pins[row] for row in rows])
            broken |= {row: Broken(pins[row], own) for row, own in zip(rows, said, strict=True)}
    return [broken[row] for row in sorted(broken)]


def _ids(model: Model, table: Table) -> list[str]:
    if (position := table.find((PIN_ID,))) is not None:
        return [folded(cells[position]) for _, cells in table.rows]
    for names in model.task.columns()[0]:
        if table.find(names) is None:
            raise ValueError(
                f"{table.name} doesn't say which pin each row answers: it has no column "
                f"{quoted(PIN_ID)}, nor {quoted(names[0])}. {_ADVICE}"
            )
    return [sample.id for sample in model.task.samples(table)]


def _on_pins(model: Model, table: Table, ids: Sequence[str]) -> Table:
    pinned = {pin.sample.id: pin.sample for pin in model.ledger.pins}
    rows: dict[str, Row] = {}
    for key, row in zip(ids, table.rows, strict=True):
        if key in pinned and (first := rows.setdefault(key, row)) is not row:
            raise ValueError(
                f"{table.where(row[0])} repeats the prediction of row {first[0]}, for {pinned[key]}"
            )
    if others := len(ids) - len(rows):
        note(f"{table.name} has {counted(others, 'row')} for inputs without a pin")
    return replace(table, rows=list(rows.values()))


def _scored(
    model: Model, table: Table, said: Sequence[Prediction | None]
) -> list[Prediction | None]:
    if (position := table.find((SCORE,))) is None:
        return list(said)
    given = Numbers(table).column(position)
    scores = [None if own is None else model.task.probability_of(own) for own in given]
    for (number, _), score in zip(table.rows, scores, strict=True):
        if score is not None and not 0 <= score <= 1:
            raise ValueError(f"{table.where(number)}: the {SCORE} {score:g} is no probability")
    return [own and replace(own, probability=p) for own, p in zip(said, scores, strict=True)]


def _holds(model: Model, pin: Pin, said: Prediction, name: Source) -> bool:
    # One text can't show how often it comes.
    confidence = pin.confidence * model.task.probabilistic
    if confidence and said.probability is None:
        raise ValueError(
            f"{name} has no {SCORE} for {pin.sample}, which was promised a confidence. "
            f"Give the probability of each prediction in a column {quoted(SCORE)}"
        )
    answer = model.task.outwardly(pin.answer)
    return answer.is_met_by(said) and (said.probability or 0) >= confidence

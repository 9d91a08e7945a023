"""Render a report. Jinja escapes every value, and the page's policy allows no script or request."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pintune._formats.cells import counted, printable, text_of
from pintune._formats.pictures import load_picture
from pintune._report import charts, figures
from pintune._report.difference import Difference
from pintune._report.findings import Findings
from pintune._report.summary import ROLES
from pintune._runtimes.names import NAMED, not_promised
from pintune._store.ledger import Ledger
from pintune._tasks.base import Task
from pintune._tune.changes import percent
from pintune._tune.holdout import SURE
from pintune._version import __version__

# Longer lists are cut, so that a page opens at once. It says where it has done so.
MOST_FIXES, MOST_ROWS, NOTEBOOK_ROWS = 1000, 200, 20
_THUMBNAIL = (144, 144)


def render(name: str, task: Task, ledger: Ledger, margins: list[float], found: Findings) -> str:
    """``margins`` are those of the ledger's pins, measured on the saved files."""
    weight = next(task.module.parameters())
    pins = sorted(zip(margins, ledger.pins, strict=True), key=lambda row: row[0])
    return _template("report").render(
        name=name,
        task=task,
        rounds=ledger.rounds,
        served={name: NAMED[name].title for name in ledger.serve},
        not_promised=not_promised(ledger.serve),
        found=found,
        platform=f"{weight.device.type}, {str(weight.dtype).removeprefix('torch.')}",
        step=ledger.rounds[-1] if ledger.rounds and not found.undone else None,
        pins=pins,
        margin_of={pin.key: margin for margin, pin in pins},
        histogram=charts.histogram(margins) if pins else [],
        convergence=charts.convergence(found.wrong, [step.broken for step in found.steps]),
    )


def render_difference(found: Difference) -> str:
    return _template("difference").render(found=found)


def render_result(
    lines: Sequence[str], notes: Sequence[str], rows: Sequence[Mapping[str, Any]]
) -> str:
    """For a notebook."""
    shown = rows[:NOTEBOOK_ROWS]
    columns = [*dict.fromkeys(key for row in shown for key in row)]
    return _template("result").render(
        lines=lines, notes=notes, columns=columns, rows=shown, total=len(rows)
    )


def _template(name: str) -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pintune._report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted,
        number="{:,}".format,
        percent="{:.1%}".format,
        chance=figures.chance,
        holding=figures.holding,
        level=figures.level,
        points=figures.points,
        shares=figures.shares,
        at_most=percent,
        short="{:.3g}".format,
        cell=_cell,
        thumbnail=cache(_thumbnail),
    )
    environment.globals.update(most_fixes=MOST_FIXES, confidences=charts.confidences, roles=ROLES)
    environment.globals.update(sure=SURE, most=MOST_ROWS, version=__version__)
    return environment.get_template(f"{name}.html.jinja")


def _cell(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else printable(text_of(value), 200)


def _thumbnail(path: Path) -> str:
    image, buffer = load_picture(path, "the report"), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

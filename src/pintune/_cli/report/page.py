"""Render a report. Jinja escapes every value, and the page's policy allows no script or request."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

from pintune import __version__
from pintune._cli import figures
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pictures import load_picture
from pintune._cli.report import charts
from pintune._cli.report.difference import Difference
from pintune._cli.report.findings import MOST_ROWS, Findings
from pintune._cli.report.summary import ROLES
from pintune._cli.store.ledger import Ledger
from pintune._cli.tasks.base import Task
from pintune._runtimes.names import NAMED, not_promised
from pintune._tune.holdout import SURE

_THUMBNAIL = (144, 144)


def render(name: str, task: Task, ledger: Ledger, margins: list[float], found: Findings) -> str:
    """``margins`` are those of the ledger's pins, measured on the saved files."""
    weight = next(task.module.parameters())
    pins = sorted(zip(margins, ledger.pins, strict=True), key=lambda row: row[0])
    return _template("report", task).render(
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


def render_difference(task: Task, found: Difference) -> str:
    return _template("difference", task).render(found=found)


def _template(name: str, task: Task) -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pintune._cli.report", "."),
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
        level=figures.level,
        points=figures.points,
        shares=figures.shares,
        short="{:.3g}".format,
        thumbnail=cache(_thumbnail),
    )
    environment.globals.update(
        cell=task.cell, marked=task.marked, confidences=charts.confidences, roles=ROLES
    )
    environment.globals.update(sure=SURE, most=MOST_ROWS, version=__version__)
    return environment.get_template(f"{name}.html.jinja")


def _thumbnail(path: Path) -> str:
    image, buffer = load_picture(path, "the report"), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

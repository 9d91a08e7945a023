"""Render a report. Jinja escapes every value, and the page's policy allows no script or request."""

import base64
import io
from functools import cache
from pathlib import Path

from pintune import __version__
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pictures import load_picture
from pintune._cli.report import charts
from pintune._cli.report.content import MOST_ROWS, Report

_THUMBNAIL = (144, 144)


def render(report: Report) -> str:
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
        short="{:.3g}".format,
        thumbnail=cache(_thumbnail),
    )
    environment.globals["cell"] = report.task.cell
    weight = next(report.task.module.parameters())
    ledger, findings = report.ledger, report.findings
    pins = sorted(zip(report.margins, ledger.pins, strict=True), key=lambda row: row[0])
    return environment.get_template("report.html.jinja").render(
        report=report,
        found=findings,
        platform=f"{weight.device.type}, {str(weight.dtype).removeprefix('torch.')}",
        step=ledger.rounds[-1] if ledger.rounds and not findings.undone else None,
        pins=pins,
        margin_of={pin.key: margin for margin, pin in pins},
        histogram=charts.histogram(report.margins) if pins else [],
        convergence=charts.convergence(findings.wrong, [step.broken for step in findings.steps]),
        most=MOST_ROWS,
        version=__version__,
    )


def _thumbnail(path: Path) -> str:
    image, buffer = load_picture(path, "the report"), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

"""Render a report. Jinja escapes every value, and the page's policy allows no script or request."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pintune import __version__
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pictures import load_picture
from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.report import charts
from pintune._cli.store.ledger import Ledger
from pintune._cli.tasks.base import Task
from pintune._solver.outcome import Iteration

_THUMBNAIL = (144, 144)
# Longer lists are cut, so that the page opens at once. It says where it has done so.
MOST_FIXES, MOST_ROWS = 1000, 200


Change = tuple[Pin, Prediction, Prediction]
"""What the model said before, and after."""


@dataclass(frozen=True)
class Findings:
    """What a command saw that the ledger does not keep."""

    fixes: Sequence[Change] = ()
    negative: Sequence[Change] = ()
    positive: Sequence[Change] = ()
    skipped: Sequence[Pin] = ()
    replaced: Sequence[Pin] = ()
    released: Sequence[Pin] = ()
    wrong: int = 0
    """How many of the fixes the model got wrong at first."""
    steps: Sequence[Iteration] = ()
    seconds: float = 0.0
    notes: Sequence[str] = ()
    titles: Mapping[str, str] = field(default_factory=dict)
    """Of the round's measures."""
    undone: bool = False
    """Whether the ledger's last round is older than this report."""


def render(name: str, task: Task, ledger: Ledger, margins: list[float], found: Findings) -> str:
    """``margins`` are those of the ledger's pins, measured on the saved files."""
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
    environment.globals["cell"] = task.cell
    weight = next(task.module.parameters())
    pins = sorted(zip(margins, ledger.pins, strict=True), key=lambda row: row[0])
    return environment.get_template("report.html.jinja").render(
        name=name,
        task=task,
        rounds=ledger.rounds,
        found=found,
        platform=f"{weight.device.type}, {str(weight.dtype).removeprefix('torch.')}",
        step=ledger.rounds[-1] if ledger.rounds and not found.undone else None,
        pins=pins,
        margin_of={pin.key: margin for margin, pin in pins},
        histogram=charts.histogram(margins) if pins else [],
        convergence=charts.convergence(found.wrong, [step.broken for step in found.steps]),
        most=MOST_ROWS,
        version=__version__,
    )


def _thumbnail(path: Path) -> str:
    image, buffer = load_picture(path, "the report"), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

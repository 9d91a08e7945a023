"""Regions and their proofs, for a report and a result."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

from pintune._formats.cells import counted
from pintune._formats.samples import Plane
from pintune._runtimes.proof import Proof

MOST_PICTURED = 20
# Okabe and Ito's, which stay apart for the colour-blind. The wanted answers get the first ones.
_WANTED, _OTHERS = ("#009e73", "#56b4e9", "#0072b2"), ("#d55e00", "#e69f00", "#cc79a7", "#777777")


@dataclass(frozen=True)
class Picture:
    axes: Sequence[str]
    images: Sequence[str]  # Before and after, as data URLs.
    legend: Sequence[tuple[str, str]]  # Answers with their colours.


def picture(plane: Plane) -> Picture:
    from PIL import Image, ImageColor

    seen = sorted({answer for grid in plane.grids for row in grid for answer in row})
    wanted, others = ([a for a in seen if (a in plane.wanted) == own] for own in (True, False))
    colours = {
        answer: palette[min(i, len(palette) - 1)]
        for answers, palette in ((wanted, _WANTED), (others, _OTHERS))
        for i, answer in enumerate(answers)
    }
    images = []
    for grid in plane.grids:
        pixels = (ImageColor.getrgb(colours[answer]) for row in grid[::-1] for answer in row)
        image = Image.frombytes("RGB", (len(grid[0]), len(grid)), b"".join(map(bytes, pixels)))
        image.save(buffer := io.BytesIO(), "PNG")
        images.append("data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode())
    return Picture(plane.axes, images, [*colours.items()])


def proved(proofs: Sequence[Proof]) -> list[str]:
    """A sentence, if any is."""
    sizes = [own.boxes for own in proofs if own.status == "proved"]
    words = f"Proved {counted(len(sizes), 'region')}, in {counted(sum(sizes), 'box')}."
    return [words] if sizes else []

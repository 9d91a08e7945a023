"""Image files, through the model's image processor."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from pintune._cli.formats.cells import is_blank, printable, text_of
from pintune._cli.formats.foreign import explained
from pintune._cli.formats.pictures import content_name, load_picture
from pintune._cli.formats.pins import Sample
from pintune._cli.formats.table import Names, Table, preferring
from pintune._cli.integrations.options import Options

_USUAL_COLUMNS = ("image", "file", "path", "file_name", "image_path", "file_path")


@dataclass(frozen=True)
class ImageEncoder:
    processor: Any
    channels: int
    dtype: torch.dtype
    kind = "image"
    chunk = 256
    label_column = "label"

    def columns(self, options: Options) -> tuple[list[Names], list[Names]]:
        return [preferring(options.image_column, *_USUAL_COLUMNS)], []

    def samples(self, table: Table, options: Options) -> list[Sample]:
        position = table.position(self.columns(options)[0][0])
        samples, source = [], Path(table.name).resolve().name
        for number, cells in table.rows:
            name, where = text_of(cells[position]).strip(), table.where(number)
            if is_blank(name):
                raise ValueError(f"{where}: the path of the image is empty")
            path = _found(name, table.folder, where)
            row = number if table.numbered else None
            samples.append(Sample({"image": content_name(path, where)}, source, row, name, path))
        return samples

    def shapes(self, samples: Sequence[Sample], options: Options) -> Sequence[object]:
        return [None] * len(samples)

    def encode(self, samples: Sequence[Sample], options: Options) -> dict[str, Tensor]:
        pixels = None
        for row, sample in enumerate(samples):  # one at a time: a decoded photo can be 100 MB
            image = load_picture(cast(Path, sample.picture), sample.where)
            with explained(f"{sample}: the model's image processor fails on this image"):
                image = image.convert("L") if self.channels == 1 else image
                values = self.processor(images=image, return_tensors="pt")["pixel_values"][0]
            if pixels is None:
                pixels = torch.empty(len(samples), *values.shape, dtype=self.dtype)
            if values.shape != pixels.shape[1:]:
                raise ValueError(
                    f"{sample}: the model's image processor leaves it another size than "
                    f"{samples[0]}; resize the images to one size"
                )
            pixels[row] = values
        return {"pixel_values": cast(Tensor, pixels)}

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        return []


def _found(name: str, folder: Path, where: str) -> Path:
    """A path starts at its table's folder, or else at the current one."""
    paths = [start / path for start in (folder, Path()) for path in (name, name.replace("\\", "/"))]
    with explained(f"{where}: cannot read the image {printable(name)}"):
        found = next((path for path in paths if path.is_file()), None)
    if found is None:
        raise ValueError(f"{where}: there is no image file {printable(str(paths[0]), 300)}")
    return found

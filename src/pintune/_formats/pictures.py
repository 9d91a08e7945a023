"""Image files, and folders of them."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pintune._errors import explained
from pintune._formats.cells import Cell
from pintune._formats.paths import hashed_name
from pintune._formats.table import Row, Table
from pintune._notes import note

if TYPE_CHECKING:
    from PIL.Image import Image

# Only formats that Pillow decodes itself: for some others it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ENDINGS = ".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .heic .heif"


def list_pictures(folder: Path, image_column: str, label_column: str) -> Table:
    """The images below ``folder`` as a table. A subfolder's name is the label of all in it."""
    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and os.path.realpath(Path(parent, name)) not in seen
        ]
        found += [
            Path(parent, name).relative_to(folder)
            for name in files
            if not name.startswith(".") and Path(name).suffix.lower() in _ENDINGS.split()
        ]
    if not found:
        raise ValueError(f"{folder} holds no images")
    labelled = any(len(path.parts) > 1 for path in found)
    rows: list[Row] = []
    for number, path in enumerate(sorted(found), 1):
        cells: list[Cell] = [path.as_posix(), path.parts[0] if len(path.parts) > 1 else None]
        rows.append((number, cells[: 1 + labelled]))
    columns = [image_column, label_column][: 1 + labelled]
    return Table(str(folder), columns, rows, folder, numbered=False)


def content_name(path: Path, where: str) -> str:
    """A file name that depends on the image's bytes alone."""
    with _opened(path, where) as image:
        return hashed_name(path, str(image.format))


def load_picture(path: Path, where: str) -> "Image":
    """The image upright and in RGB, as the pipelines of transformers load it."""
    from PIL import ImageOps

    with _opened(path, where) as image:
        loss, picture = _loss(image), ImageOps.exif_transpose(image).convert("RGB")
    if loss:  # Without the file's name, so that it is said once.
        note(f"some images {loss}, as in the pipelines of transformers")
    return picture


def lost(path: Path, where: str) -> str | None:
    """Why ``load_picture`` doesn't give the picture that a person sees, if it doesn't."""
    import numpy as np

    with _opened(path, where) as image:
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            if not np.array_equal(values, np.asarray(image.convert("L"))):
                return "has more than 8 bits, and would be cut to whole numbers from 0 to 255"
        elif image.has_transparency_data:
            *colours, alpha = (
                len(band.getcolors() or ()) for band in image.convert("RGBA").split()
            )
            if max(colours) == 1 < alpha:
                return "is drawn in its transparency alone, and would be read as one plain colour"
    return None


def _loss(image: "Image") -> str | None:
    """What the model won't see of it."""
    if image.mode.startswith(("I", "F")):
        return "have more than 8 bits, and their values are cut to whole numbers from 0 to 255"
    if getattr(image, "is_animated", False) and image.format != "MPO":  # A camera's preview.
        return "have several frames, and only the first is read"
    if image.has_transparency_data and any(image.convert("RGBA").getchannel("A").histogram()[:-1]):
        return "are partly transparent, and the colours beneath are read instead"
    return None


@contextmanager
def _opened(path: Path, where: str) -> Iterator["Image"]:
    from PIL import Image

    Image.init()
    with explained(f"{where}: cannot read the image {path}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image

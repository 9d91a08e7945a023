"""What flags say about a model's files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """How to read a user's files for one model. A folder remembers these."""

    label_column: str | None = None
    text_column: str | None = None
    pair_column: str | None = None
    image_column: str | None = None
    truncate: bool | None = None
    header: bool | None = None
    tolerance: float | None = None
    chat: bool | None = None
    end: bool | None = None
    tokens: int | None = None

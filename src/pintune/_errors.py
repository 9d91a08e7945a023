"""Malformed input is a plain ``ValueError``. This one knows its row."""

from collections.abc import Iterator
from contextlib import contextmanager


class RowError(ValueError):
    """Bad input in one row. A caller that knows the row by a better name can use that."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(f"row {row}: {cause}")
        self.row, self.cause = row, cause

    @classmethod
    @contextmanager
    def at(cls, row: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise cls(row, str(error)) from error


class Caution(UserWarning):
    """The pins hold, but a usual way of serving the model may give other answers."""

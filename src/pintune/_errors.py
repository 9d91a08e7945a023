"""The exceptions that pintune raises. Malformed input is a plain ``ValueError``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class TuningError(RuntimeError):
    """No weights were found that satisfy every pin. The model is as it was.

    ``result`` is the failed ``Result``: its ``status``, ``conflicts`` and ``candidate`` say more.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ConflictError(TuningError, ValueError):
    """One input has two answers that cannot both hold. That is also malformed input."""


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

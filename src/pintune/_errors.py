"""The exceptions that pintune raises. Malformed input is a plain ``ValueError``."""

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

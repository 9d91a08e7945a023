"""Malformed input is a ``ValueError``.

A message names an option as a keyword between backticks, such as `truncate=True` or `holdout=`.
The command line turns those into its flags.
"""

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


# Only CUDA's allocator has a class for it. These are the words of the CPU's (on Linux and on
# Windows), of Apple's, and of CUDA's libraries.
_NO_MEMORY = (
    "can't allocate memory",
    "std::bad_alloc",
    "not enough memory",
    "out of memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
)


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(words in str(error) for words in _NO_MEMORY)


@contextmanager
def explained(what: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    """Raise ``kind("what: cause")`` for whatever goes wrong inside.

    Parsers raise nearly anything on a damaged file, and those written in Rust raise a bare
    ``Exception`` on a full disk. Keep the block to the call into the library.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) or is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        first, *rest = filter(None, map(str.strip, cause.splitlines()))
        detail = rest[:1] if first.endswith(":") else []
        raise kind(" ".join([f"{what}:", first, *detail])) from error

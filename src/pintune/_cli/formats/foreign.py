"""Give other libraries' failures a type and a message that the command line can show."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def explained(what: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    """Raise ``kind("what: cause")`` for whatever goes wrong inside.

    Parsers raise nearly anything on a damaged file, and those written in Rust raise a bare
    ``Exception`` on a full disk. Keep the block to the call into the library.
    """
    try:
        yield
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise kind(f"{what}: {cause.splitlines()[0]}") from error

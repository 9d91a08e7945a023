"""Give other libraries' failures a type and a message that the command line can show."""

from collections.abc import Iterator
from contextlib import contextmanager

from pintune._errors import is_out_of_memory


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

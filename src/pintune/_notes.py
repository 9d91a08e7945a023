"""Remarks on the way, such as what a file was taken for. They end up in the call's result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: ContextVar[tuple[Callable[[str], None], ...]] = ContextVar("listeners", default=())


def note(*texts: str) -> None:
    for text in texts:
        for listener in _listeners.get():
            listener(text)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)

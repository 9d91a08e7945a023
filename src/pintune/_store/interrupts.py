"""Ctrl-C and polite kills. They stop a command only while it can still leave nothing behind."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = signal.SIGINT, signal.SIGTERM


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


@contextmanager
def interruptible(*, whole_process: bool) -> Iterator[None]:
    """Take a kill for Ctrl-C, so that a half-written folder is cleared away.

    If the command is the ``whole_process``, what ``carry_through`` has set lasts until the exit.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            if not (whole_process and signal.getsignal(number) is signal.SIG_IGN):
                signal.signal(number, handler)


def carry_through() -> None:
    """The output is about to appear, and an exit status of "interrupted" would deny that."""
    inside = signal.getsignal(signal.SIGTERM) is _interrupt
    if inside and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

"""A progress bar for long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 30.0
_logs: list[Callable[[str], None]] = []


@contextmanager
def logged(write: Callable[[str], None]) -> Iterator[None]:
    """Where a bar is hidden for want of a terminal, ``write`` a line now and then instead."""
    began = last = time.monotonic()

    def log(text: str) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= LOG_SECONDS:
            last = now
            write(f"{text}, after {now - began:.0f} s")

    _logs.append(log)
    try:
        yield
    finally:
        _logs.remove(log)


class Progress:
    """One line on standard error that follows the current stage.

    By default it appears only on a terminal or in a notebook, and only after a second of work.
    """

    def __init__(self, show: bool | None = False) -> None:
        self._bar = tqdm(
            # A notebook is no terminal, but it shows a bar as one does.
            disable=(False if "ipykernel" in sys.modules else None) if show is None else not show,
            delay=0 if show else 1,
            leave=False,
            dynamic_ncols=True,
            miniters=0,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}]",
        )
        self._logs = _logs if show is None and self._bar.disable else []
        self._stage, self._done = "", 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def stage(self, name: str, total: int, done: int = 0) -> None:
        self._bar.set_description_str(name, refresh=False)
        self._bar.total, self._bar.n = total, done
        self._bar.last_print_n = done
        self._stage, self._done = name, done
        self.advance(0)

    def advance(self, count: int) -> None:
        """A stage grows if it has more work than was foreseen, as when a batch is run again."""
        self._done += count
        self._bar.total = max(self._bar.total or 0, self._done)
        self._bar.update(count)
        for log in self._logs:
            log(f"{self._stage}: {self._done:,} of {self._bar.total:,}")

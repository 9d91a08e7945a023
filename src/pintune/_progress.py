"""A progress bar for long work."""

from typing import Any

from tqdm import tqdm


class Progress:
    """One line on standard error that follows the current stage.

    By default it appears only on a terminal, and only after a second of work.
    """

    def __init__(self, show: bool | None = False) -> None:
        self._bar = tqdm(
            disable=None if show is None else not show,
            delay=0 if show else 1,
            leave=False,
            dynamic_ncols=True,
            miniters=0,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}]",
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    def stage(self, name: str, total: int, done: int = 0) -> None:
        self._bar.set_description_str(name, refresh=False)
        self._bar.total, self._bar.n = total, done
        self._bar.last_print_n = done
        self._bar.update(0)

    def advance(self, count: int) -> None:
        self._bar.update(count)

"""Checks of the values that users pass. ``None`` always passes: it stands for the default."""

import math
import numbers
from typing import Any


def require_probability(name: str, value: Any) -> None:
    _require(name, value, lambda: 0 < value < 1, "lie between 0 and 1, such as 0.9")


def require_between(
    name: str, value: Any, low: float, high: float = math.inf, unit: str = ""
) -> None:
    limits = f"from {low:g} to {high:g}" if high < math.inf else f"{low:g} or more"
    words = f"be {limits}" + f", in {unit}" * bool(unit)
    _require(name, value, lambda: low <= value <= high, words)


def require_positive(name: str, value: Any, *, zero: bool = False) -> None:
    words = f"be {'zero or ' * zero}a positive number"
    _require(name, value, lambda: 0 < value < math.inf or (zero and value == 0), words)


def require_whole(name: str, value: Any, least: int = 1) -> None:
    whole = isinstance(value, numbers.Integral)
    _require(
        name, value, lambda: whole and least <= value < 2**63, f"be a whole number from {least}"
    )


def require_among(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"`{name}=` must be one of {', '.join(choices)}; got {value!r}")


def texts(value: Any) -> list[str]:
    """For a keyword that takes one name, or several."""
    several = hasattr(value, "__iter__") and not isinstance(value, str)
    return [] if value is None else [*map(str, value)] if several else [str(value)]


def _require(name: str, value: Any, holds: Any, words: str) -> None:
    number = hasattr(value, "__float__") and not isinstance(value, bool)
    if value is not None and not (number and holds()):
        raise ValueError(f"`{name}=` must {words}; got {value!r}")

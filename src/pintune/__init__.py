"""Teach a trained model new samples while the samples you pin keep their answers."""

import importlib
from typing import TYPE_CHECKING, Any

from pintune._version import __version__ as __version__

if TYPE_CHECKING:
    from pintune import sklearn as sklearn
    from pintune import transformers as transformers
    from pintune._public import *  # noqa: F403

# `import *` leaves out the last two, which need packages that may not be installed.
_MODULES = ("control", "sklearn", "transformers")


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command line starts without torch."""
    if name in _MODULES:
        return importlib.import_module(f"pintune.{name}")
    if name == "__all__" or not name.startswith("_"):
        public = importlib.import_module("pintune._public")
        if name in (*public.__all__, "__all__"):
            return getattr(public, name)
    raise AttributeError(f"module 'pintune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]

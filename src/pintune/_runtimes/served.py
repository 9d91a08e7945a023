"""Runtimes that make another model of the tuned one: exported, quantised or cast."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._runtimes.base import Runtime


class Served(Runtime):
    """``model`` is made when it is first needed, and again after each ``prepare``."""

    cast: ClassVar[bool] = False  # Floating inputs must get the dtype of `model`.
    coarse: ClassVar[bool] = True  # It may round tuned weights by more than their dtype does.
    call: ClassVar[str] = ""  # In words, how a file of its kind is run.
    file: Path | None = None  # Where `model.save` puts it in a folder, if it has to be stored.

    def __init__(self, name: str) -> None:
        self.name = name
        self.model: Any = None

    @abstractmethod
    def convert(self, evaluator: Evaluator) -> Any:
        """From ``evaluator.call.model``, which it must leave as it is."""

    def on_file(self, name: str, path: Path) -> "Served":
        """This runtime on a file as it is, if it has a ``file``."""
        raise NotImplementedError

    def starting_from(self, path: Path, changed: Collection[str]) -> "Served":
        """If it works on a copy of a given file. That may lack the ``changed`` weights."""
        return self

    def require_fit(self, model: nn.Module) -> None:
        """Raise if it can tell at once that it can't serve ``model``."""

    def remember(self, old: Path, new: Path, memo: Path) -> None:
        """If its file isn't made of the weights alone, write a ``memo`` of what ``new`` lacks."""

    def take_back(self, memo: Path) -> None:
        """Make ``model`` the file that such a memo was written of."""
        raise NotImplementedError

    def copy_of(self, model: nn.Module) -> nn.Module:
        """For ``as_served``."""
        raise ValueError(
            f"{self.name} is a file; get it from result.served[{self.name!r}].save(path)"
        )

    def caller(self, call: Caller) -> Caller:
        """How ``model`` is called, given how the tuned one is."""
        return Caller(self.model, call.forward)

    def prepare(self, model: nn.Module) -> None:
        self.model = None

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        evaluator.readout._require_servable(self.name)
        if self.model is None:
            self.model = self.convert(evaluator)
        served: Any = copy.copy(evaluator)
        served.call, served.cache = self.caller(evaluator.call), None
        served.traits = replace(evaluator.traits, cast=evaluator.traits.cast or self.cast)
        with self.explaining("can't run the model"):
            native = served.readout._runtime(served.call)
            yield from native.slack(served, rows, most if self.batches else 1)

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        """Other libraries raise nearly anything. The innermost error says the most."""
        try:
            yield
        except (RowError, MemoryError):
            raise
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            words = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise ValueError(f"{self.name} {what}: {words}") from error


class Converted(Served):
    """A user's function, from a copy of the model to a module or another callable on batches."""

    batches = False  # Nothing is known of how it treats them.

    def __init__(self, name: str, function: Callable[[nn.Module], Any]) -> None:
        super().__init__(name)
        self._function = function

    def convert(self, evaluator: Evaluator) -> Any:
        with self.explaining("can't convert the model"):
            served = self._function(copy.deepcopy(evaluator.call.model))
        if not callable(served):
            raise ValueError(
                f"{self.name} returned {type(served).__name__}; a function in serve= returns "
                "the converted model, or a function of a batch"
            )
        return served

    def caller(self, call: Caller) -> Caller:
        if isinstance(self.model, nn.Module):
            return super().caller(call)
        return Caller(call.model, partial(_apply, self.model))


def _apply(function: Callable[..., Any], _: nn.Module, batch: Any) -> Any:
    """With the model's own arguments if ``function`` takes those, and else with the batch."""
    args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)
    named = batch if isinstance(batch, Mapping) else {}
    try:
        inspect.signature(function).bind(*args, **named)
    except TypeError:
        args, named = (batch,), {}
    outputs = function(*args, **named)
    return torch.from_numpy(outputs) if isinstance(outputs, np.ndarray) else outputs

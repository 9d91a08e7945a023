"""The last inputs of training, so that the final repair can spare what was learnt.

The least change that mends the pins knows nothing of the new data. Where old and new classes
overlap, it simply moves their boundary back.
"""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs
from pintune._pins.base import PinSet
from pintune._pins.labels import Labels
from pintune._tune.verification import verify

MOST_SAMPLES, MOST_BYTES = 1024, 64 * 2**20
UNSURE = 0.1  # The share of them, nearest to a boundary, whose answers are free to change.


class Recent:
    """A hook on the model. It copies the batches that have the form of the pins ``like``."""

    def __init__(self, model: nn.Module, like: PinSet) -> None:
        self._model, self._form = model, like._inputs
        self._multi_label = like.y[0].numel() > 1
        row = max(1, self._form.nbytes // len(self._form))
        self._room = max(1, min(MOST_SAMPLES, MOST_BYTES // row))
        self._batches: deque[Inputs] = deque()
        self._count, self._deaf = 0, False
        self._id = model.register_forward_pre_hook(self, with_kwargs=True).id
        self._hooked = WeakSet([model])

    @staticmethod
    def suits(pins: PinSet) -> bool:
        """Whether the model's answers to other inputs can be recorded as more such pins."""
        return type(pins) is Labels

    def remove(self) -> None:
        """From the model, and from the copies that were made of it meanwhile."""
        for model in self._hooked:
            model._forward_pre_hooks.pop(self._id, None)
            model._forward_pre_hooks_with_kwargs.pop(self._id, None)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return
        if self._deaf or model is not self._model or not torch.is_grad_enabled():
            return
        given: Any = [kwargs.get(key) for key in self._form.keys] or args
        if not given or not all(isinstance(part, Tensor) and part.ndim for part in given):
            return
        if any(part.is_nested or part.layout != torch.strided for part in given):
            return
        self.add([part.detach()[: self._room].clone() for part in given])

    @property
    def batches(self) -> list[Sequence[Tensor]]:
        return [batch.leaves for batch in self._batches]

    def add(self, leaves: Sequence[Tensor]) -> None:
        form = self._form
        batch = Inputs(tuple(leaves), form.structure, form.keys, torch.arange(len(leaves[0])))
        even = len(batch) and all(len(leaf) == len(batch) for leaf in leaves)
        if even and _shapes(batch) == _shapes(form):
            self._batches.append(batch)
            self._count += len(batch)
            while self._count > self._room:
                self._count -= len(self._batches.popleft())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._hooked.update([memo[id(self._model)]] if id(self._model) in memo else [])
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a hook that does nothing, and needs no pintune."""
        return partial, (sys.audit, "pintune.hook")

    @contextmanager
    def deaf(self) -> Iterator[None]:
        """For the guard's own calls of the model."""
        before, self._deaf = self._deaf, True
        try:
            yield
        finally:
            self._deaf = before

    def answers(self) -> list[Labels]:
        """Pins on what the model now says of those inputs, where it is fairly sure."""
        batches = sorted(self._batches, key=lambda batch: repr(batch.signature()))
        joined = [Inputs.join([*alike], None) for _, alike in groupby(batches, Inputs.signature)]
        sets = [Labels.record(self._model, x, multi_label=self._multi_label) for x in joined]
        if not sets:
            return []
        slack = verify(self._model, sets, progress=False).slack
        least = torch.cat(slack).quantile(UNSURE)
        return [pins[own >= least] for pins, own in zip(sets, slack, strict=True)]


def _shapes(inputs: Inputs) -> list[torch.Size]:
    """Of one sample, at any width. Dtypes may differ, since pins are cast to the model's."""
    return [leaf.shape[1 + inputs.is_sequence(leaf) :] for leaf in inputs.leaves]

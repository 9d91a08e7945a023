"""A change of weights that can be applied and taken back exactly."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from pintune import _files
from pintune._model.state import finish, write

VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Patch:
    """The bits that a call flipped, with fingerprints of the whole model before and after.

    A difference of floats would round. Flipped bits (exclusive or) are exact in both directions.
    """

    _flips: Mapping[str, Tensor]
    _before: str
    _after: str
    _rest: str

    @classmethod
    def _between(cls, before: Mapping[str, Tensor], model: nn.Module) -> "Patch":
        """From the values ``before`` of some of the model's tensors, to the model as it is."""
        state = _state(model)
        before = {name: value for name, value in before.items() if name in state}
        flips = {k: _files.raw_bytes(v) ^ _files.raw_bytes(state[k]) for k, v in before.items()}
        flips = {name: bits for name, bits in flips.items() if bits.any()}
        after = {name: state.pop(name) for name in flips}
        old = {name: before[name] for name in flips}
        return cls(flips, _files.digest(old), _files.digest(after), _files.digest(state))

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters that the patch changes."""
        return tuple(self._flips)

    def __repr__(self) -> str:
        return f"Patch({len(self._flips)} tensors)"

    def apply(self, model: nn.Module) -> None:
        """Turn the weights from before the call into those after it. Others are refused."""
        self._flip(model, self._before, self._after, "it is applied already")

    def revert(self, model: nn.Module) -> None:
        """Turn the weights from after the call into those before it. Others are refused."""
        self._flip(model, self._after, self._before, "it is not applied")

    def save(self, path: _files.FilePath) -> None:
        """Write it to one safetensors file."""
        body = {"before": self._before, "after": self._after, "rest": self._rest}
        _files.save(path, "patch", VERSION, body, self._flips)

    @classmethod
    def load(cls, path: _files.FilePath) -> "Patch":
        """Read what ``save`` wrote."""
        with _files.opened(path, "patch", VERSION) as (body, tensors):
            return cls(tensors, body["before"], body["after"], body["rest"])

    def _has_made(self, model: nn.Module) -> bool:
        """Are these the weights that the patch leads to?"""
        rest = _state(model)
        own = {name: rest.pop(name) for name in self._flips if name in rest}
        return _files.digest(own) == self._after and _files.digest(rest) == self._rest

    def _flip(self, model: nn.Module, source: str, target: str, if_target: str) -> None:
        rest = _state(model)
        refusal = "the patch doesn't fit these weights"
        if missing := [name for name in self._flips if name not in rest]:
            raise ValueError(f"{refusal}: the model has no {missing[0]}")
        own = {name: rest.pop(name) for name in self._flips}
        found = _files.digest(own)
        if found != source:
            cause = if_target if found == target else "the tensors that it changes differ"
            raise ValueError(f"{refusal}: {cause}")
        if _files.digest(rest) != self._rest:
            raise ValueError(f"{refusal}: other tensors of the model differ")
        new = {
            name: (_files.raw_bytes(old) ^ self._flips[name]).view(old.dtype).view(old.shape)
            for name, old in own.items()
        }
        if _files.digest(new) != target:
            raise ValueError("the patch is damaged: it doesn't give the weights that it promises")
        finish(partial(write, list(own.values()), list(new.values())))


def fingerprints(model: nn.Module) -> dict[str, str]:
    """Of each tensor."""
    return {name: _files.digest({"": tensor}) for name, tensor in _state(model).items()}


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and saved buffers, each tensor once."""
    saved = model.state_dict().keys()
    buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in saved)
    return {
        name: tensor if tensor.layout == torch.strided else tensor.to_dense()
        for name, tensor in chain(model.named_parameters(), buffers)
    }

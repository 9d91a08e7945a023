"""Every input meets the model as it was loaded, whatever was run before it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Freshness:
    """Undoes what a call does to a model's layers and to its unsaved buffers.

    A short text makes BigBird swap its attention for good, and a long one makes dynamic RoPE keep
    other frequencies.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self.swapped = False  # Whether any call has replaced a layer.

    @contextmanager
    def kept(self) -> Iterator[None]:
        attributes = [vars(module).copy() for module in self._modules]
        layers = [(own["_modules"], own["_modules"].copy()) for own in attributes]
        buffers = [
            (own["_buffers"], name, own["_buffers"].get(name))
            for own in attributes
            for name in own["_non_persistent_buffers_set"]
        ]
        try:
            yield
        finally:
            swapped = any(now != before for now, before in layers)
            self.swapped |= swapped
            if swapped or any(now.get(name) is not before for now, name, before in buffers):
                for module, own in zip(self._modules, attributes, strict=True):
                    vars(module).update(own)
                for now, before in layers:
                    now.update(before)
                for now, name, buffer in buffers:
                    now[name] = buffer

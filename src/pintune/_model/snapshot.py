"""A whole model as it was, to compare with and to go back to."""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from pintune._files import raw_bytes


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, each tensor once."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


def copy_of(tensor: Tensor) -> Tensor:
    """On the CPU: an accelerator's memory is needed for training."""
    return tensor.detach().to("cpu", copy=True)


class Snapshot:
    """Of the tensors in ``only``, or for training, which may change anything, of all of it."""

    def __init__(self, model: nn.Module, only: Mapping[str, Tensor] | None = None) -> None:
        self.model, self._whole = model, only is None
        self.tensors = tensors_of(model) if only is None else dict(only)
        self.values = {name: copy_of(tensor) for name, tensor in self.tensors.items()}
        self._devices = {name: tensor.device for name, tensor in self.tensors.items()}
        modules = list(model.modules()) if self._whole else []
        self._modes = [(module, module.training) for module in modules]
        self._flags = [(p, p.requires_grad, p.grad is None) for p in model.parameters() if modules]
        self._members: list[tuple[dict, dict]] = [
            (members, dict(members))
            for module in modules
            for members in (module._parameters, module._buffers, module._modules)
        ]

    def require_same_layout(self) -> None:
        """Refuse a model whose parameters are no longer those that were copied."""
        now = dict(self.model.named_parameters())
        before = {k: v for k, v in self.tensors.items() if isinstance(v, nn.Parameter)}
        for name in before | now:
            if name not in before or now.get(name) is not before[name] or self._recast(name):
                raise ValueError(
                    f"the parameter {name} was added, replaced, moved or cast inside protect(). "
                    "Grow heads, add adapters and call model.to() before it"
                )
        for name, buffer in self.model.named_buffers():
            reshaped = name in self.values and buffer.shape != self.values[name].shape
            if reshaped and name in self.model.state_dict():
                raise ValueError(
                    f"the buffer {name} changed its shape inside protect(). If it takes its shape "
                    "from the first batch, as a quantisation observer's does, run one before"
                )

    def changed(self) -> dict[str, Tensor]:
        """The old values of the tensors whose bits differ now."""
        now = tensors_of(self.model)
        return {k: old for k, old in self.values.items() if k in now and not _same(old, now[k])}

    def state_dict(self) -> dict[str, Tensor]:
        """The model's present state, safe from a rollback."""
        copies: dict[int, Tensor] = {}
        for name, tensor in tensors_of(self.model).items():
            if (old := self.values.get(name)) is not None:
                copies[id(tensor)] = old if _same(old, tensor) else copy_of(tensor)
        other = copy_of if self._whole else Tensor.detach
        return {
            name: copies[id(value)] if id(value) in copies else other(value)
            for name, value in self.model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            tensor = self.tensors[name]
            if self._recast(name) or tensor.layout != torch.strided:
                tensor.data = value.to(self._devices[name], copy=True)
            elif not _same(value, tensor):  # An expanded buffer can't be written to.
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(value)
        torch.clear_autocast_cache()

    def restore(self) -> None:
        for members, before in self._members:
            members.clear()
            members.update(before)
        self.write(self.values)
        for module, training in self._modes:
            if module.training != training:
                module.train(training)
        for parameter, flag, had_no_grad in self._flags:
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
            if had_no_grad:
                parameter.grad = None

    def _recast(self, name: str) -> bool:
        now, old = self.tensors[name], self.values[name]
        return (now.dtype, now.shape, now.device) != (old.dtype, old.shape, self._devices[name])


def _same(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself and the two zeros differ."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(_words(one), _words(other))


def _words(tensor: Tensor) -> Tensor:
    bits = raw_bytes(tensor if tensor.layout == torch.strided else tensor.to_dense())
    return bits.view(torch.int32) if tensor.itemsize >= 4 and len(bits) else bits

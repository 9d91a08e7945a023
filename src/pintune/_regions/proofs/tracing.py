"""Record the operations that a model applies to its input.

They are seen below Python, so that neither a hook nor a scripted part can hide one.
"""

import sys
import traceback
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

PROVABLE = "linear layers, convolutions, batch norm, ReLU, GELU, tanh and sigmoid, and their sums"
# These read a tensor's memory with no operation that could be recorded.
_READERS = {"tolist", "numpy", "__array__", "__dlpack__"}


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. The input itself has the number 0."""

    number: int
    shape: torch.Size


class Step(NamedTuple):
    name: str
    function: Any  # An operator of ATen.
    arguments: dict[str, Any]  # By name, with a `Value` for each tensor that depends on the input.
    results: list[Value]
    layer: str

    def refusal(self, what: str = "") -> ValueError:
        return _refusal(self.layer, what or self.name)


def _refusal(layer: str, what: str) -> ValueError:
    return ValueError(
        f"a region can't be proved through {layer}: {what}. It can through {PROVABLE}"
    )


def record(
    model: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, known: Container[str]
) -> tuple[list[Step], Value | Tensor]:
    """The steps of ``run(x)``, and its result. Their names must be among the ``known``."""
    recorder = _Recorder(model, known)
    recorder.note(x)
    with _Watcher(recorder), recorder:
        output = run(x)
    return recorder.steps, recorder.value(output)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, known: Container[str]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._known, self._names = known, {id(own): name for name, own in model.named_modules()}
        self._memory: dict[int, dict[int, Value]] = {}  # By storage and tensor.
        self._read: set[int] = set()  # The storages of the constants in the steps.
        self._alive: list[Tensor] = []  # So that neither is used again for another.

    def note(self, tensor: Tensor) -> Value:
        value = Value(len(self._alive), tensor.shape)
        self._memory.setdefault(_storage(tensor), {})[id(tensor)] = value
        self._alive.append(tensor)
        return value

    def value(self, tensor: Tensor) -> Value | Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise _refusal(self.layer(), "its tensors are sparse or quantised")
        if (views := self._memory.get(_storage(tensor))) is None or not tensor.numel():
            return tensor
        if id(tensor) not in views:
            raise _refusal(self.layer(), "its input was changed in place, through another view")
        return views[id(tensor)]

    def layer(self) -> str:
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if id(module := frame.f_locals.get("self")) in self._names:
                name, kind = self._names[id(module)], type(module).__name__
                return f"the layer {name} ({kind})" if name else f"the model's own code ({kind})"
        return "the call of the model"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        arguments = tree_map_only(Tensor, self.value, defaults | given)

        leaves = tree_leaves(arguments)
        if not any(isinstance(own, Value) for own in leaves):
            written = (arguments.get(a.name) for a in schema.arguments if a.is_write)
            if self._read.intersection(_storages(tree_leaves([*written]))):
                raise _refusal(self.layer(), "it changes a constant in place after using it")
            return func(*args, **kwargs)
        self._read.update(_storages(leaves))
        name = func.overloadpacket.__name__.strip("_")
        if name not in self._known:
            decides = name == "local_scalar_dense"
            raise _refusal(self.layer(), "it decides by its input" if decides else f"it has {name}")
        if schema.is_mutable:
            if not isinstance(arguments.get("self"), Value) or "out" in given:
                raise _refusal(self.layer(), "it writes into another tensor")
            self._memory[_storage(args[0])].clear()
        result = func(*args, **kwargs)
        tensors = [own for own in tree_leaves(result) if own.numel()]
        if any(own.dtype not in (torch.float32, torch.float64) for own in tensors):
            raise _refusal(self.layer(), f"it computes in {tensors[0].dtype}")
        self.steps.append(Step(name, func, arguments, [*map(self.note, tensors)], self.layer()))
        return result


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = getattr(func, "__name__", "") in _READERS
        if reads and isinstance(self._recorder.value(args[0]), Value):
            raise _refusal(self._recorder.layer(), "it takes its input out of PyTorch")
        return func(*args, **(kwargs or {}))


def _storages(leaves: Iterable[Any]) -> list[int]:
    return [_storage(own) for own in leaves if isinstance(own, Tensor) and own.numel()]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

"""PyTorch with narrower weights: ``int8`` and ``int4`` by torchao, and ``bf16``."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from pintune._model.evaluator import Evaluator
from pintune._model.prefix import outputs_of
from pintune._runtimes.base import Tapped
from pintune._runtimes.served import Served

GROUP = 32  # Weights that share a scale, in int4.


class Narrowed(Served):
    cast = True

    def convert(self, evaluator: Evaluator) -> nn.Module:
        with self.explaining("can't convert the model"):
            return narrowed(evaluator.call.model, self.name)

    def tapped(self, evaluator: Evaluator) -> Tapped | None:
        if not evaluator.taps:
            return None
        served = self.evaluator(evaluator)
        names = {module: name for name, module in evaluator.call.model.named_modules()}
        taps = [self.model.get_submodule(names[tap]) for tap in evaluator.taps]
        return lambda row: outputs_of(taps, partial(served.uncached, row))[1:]


def narrowed(model: nn.Module, name: str) -> nn.Module:
    """A copy, as ``from_pretrained`` would load it with that ``dtype`` or ``TorchAoConfig``."""
    model = copy.deepcopy(model).requires_grad_(False)
    if name == "bf16":
        _cast(model, torch.bfloat16)
    else:
        _quantise(model, name)
    return model


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Buffers that aren't saved, such as RoPE's frequencies, keep their precision."""
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(part in name for part in exact):
            tensor.data = tensor.data.to(dtype)


def _quantise(model: nn.Module, name: str) -> None:
    from torchao import quantization as ao

    _linearise(model)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    exact = getattr(model, "_keep_in_fp32_modules", None) or ()
    # transformers spares the layer whose weight comes last, taking it for the head.
    last = [*model.parameters()][-1] if hasattr(model, "main_input_name") else None
    layers = {
        key: layer
        for key, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer is not head and layer.weight is not last
        if not any(part in key for part in exact)
    }
    if not layers:
        raise ValueError("it has no linear layer to quantise")
    config: Any = ao.Int8WeightOnlyConfig()
    if name == "int4":
        config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP))  # type: ignore[attr-defined]
        layers = {key: layer for key, layer in layers.items() if layer.in_features % GROUP == 0}
        if not layers:
            raise ValueError(f"no linear layer has a multiple of {GROUP} inputs")
    ao.quantize_(model, config, lambda _, key: key in layers)


def _linearise(model: nn.Module) -> None:
    """GPT-2's ``Conv1D`` is a transposed linear layer, which torchao would pass over."""
    for key, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            old: Any = layer
            linear = nn.Linear(old.nx, old.nf, device="meta")
            linear.weight = nn.Parameter(old.weight.T.contiguous(), requires_grad=False)
            linear.bias = old.bias
            model.set_submodule(key, linear)

"""PyTorch with narrower weights: ``int8`` and ``int4`` by torchao, and ``bf16``."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator, Runner
from pintune._runtimes.served import Served

GROUP = 32  # Weights that share a scale, in int4.


class Quantised(Served):
    cast = True
    _hybrid: Runner | None = None

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.half = name == "bf16"

    def prepare(self, model: nn.Module) -> None:
        self.model = self._hybrid = None

    def convert(self, evaluator: Evaluator) -> nn.Module:
        with self.explaining("can't convert the model"):
            return self.copy_of(evaluator.call.model)

    def copy_of(self, model: nn.Module) -> nn.Module:
        """As ``from_pretrained`` would load it with that ``dtype`` or ``TorchAoConfig``."""
        model = copy.deepcopy(model).requires_grad_(False)
        if self.half:
            _cast(model, torch.bfloat16)
        else:
            _quantise(model, self.name)
        return model

    def twin(self, evaluator: Evaluator) -> Evaluator | None:
        if self.half:
            return None
        if self._hybrid is None:
            call = Caller(self._hybrid_of(evaluator), evaluator.call.forward)
            self._hybrid = Runner(call, evaluator.budget)
        twin = Evaluator(self._hybrid, evaluator.inputs, evaluator.readout, evaluator.traits)
        self._hybrid.add_cache(twin)
        return twin

    def _hybrid_of(self, evaluator: Evaluator) -> nn.Module:
        """Ordinary layers with the quantised values, and the tuned layers themselves."""
        hybrid = self.convert(evaluator)
        for layer in hybrid.modules():
            if isinstance(layer, nn.Linear) and type(layer.weight.detach()) is not Tensor:
                layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
        for name, layer in evaluator.call.model.named_modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                if not name:
                    return layer
                hybrid.set_submodule(name, layer)
        return hybrid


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
    adapter = _adapter_layers(model)
    spared = adapter.union(head.modules() if head else ())
    exact = getattr(model, "_keep_in_fp32_modules", None) or ()
    # transformers spares the layer whose weight comes last, taking it for the head.
    own = [p for m in model.modules() if m not in adapter for p in m.parameters(recurse=False)]
    last = own[-1] if hasattr(model, "main_input_name") else None
    layers = {
        key: layer
        for key, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer not in spared and layer.weight is not last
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


def _adapter_layers(model: nn.Module) -> set[nn.Module]:
    """PEFT adds these to a base that is quantised already."""
    parts = [getattr(model, "prompt_encoder", None)]
    for module in model.modules():
        parts += [
            getattr(module, name, None) for name in getattr(module, "adapter_layer_names", ())
        ]
    return {layer for part in parts if isinstance(part, nn.Module) for layer in part.modules()}


def _linearise(model: nn.Module) -> None:
    """GPT-2's ``Conv1D`` is a transposed linear layer, which torchao would pass over."""
    for key, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            old: Any = layer
            linear = nn.Linear(old.nx, old.nf, device="meta")
            linear.weight = nn.Parameter(old.weight.T.contiguous(), requires_grad=False)
            linear.bias = old.bias
            model.set_submodule(key, linear)

"""Keep a model's change as a LoRA adapter on its untouched weights.

The solver works on the merged model, as it would without an adapter. Where it rounds its weights to
those that are stored, their change is factored, and the weights become what merging gives.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pintune._files import digest
from pintune._model.evaluator import Evaluator
from pintune._model.parameters import repeated_blocks
from pintune._model.precision import Rounding
from pintune._model.sharing import sharing, values_of
from pintune._runtimes.served import Served
from pintune._tune.patch import Patch

RANKS, USUAL_RANK = (8, 16, 32, 64, 128, 256), 64  # Those that vLLM can be told to load.
OVERSAMPLING, POWER_STEPS = 16, 3  # Of the randomised SVD.
NEGLIGIBLE = 1e-5  # A singular value, beside the largest.
ADAPTER_NAME = "default"


class Factors(NamedTuple):
    """A layer's change is ``b @ a``, with the outputs first."""

    b: Tensor
    a: Tensor

    def of_rank(self, rank: int) -> "Factors":
        """Cut, or filled with zeros."""
        more = rank - len(self.a)
        pad = nn.functional.pad
        return Factors(pad(self.b, (0, more)), pad(self.a, (0, 0, 0, more)))


@dataclass(frozen=True)
class Target:
    """What an adapter's config says of its model."""

    base: str
    task_type: str | None

    @classmethod
    def of(cls, name: str, task_type: str | None) -> "Target":
        return cls(str(Path(name).resolve()) if Path(name).is_dir() else name, task_type)


class Lora:
    """Takes over ``module``, which is a plain model or one with an adapter of ours."""

    def __init__(self, module: Any, target: Target, most: int) -> None:
        self.most, self._first = most, dict[str, Factors]()
        if hasattr(module, "peft_config"):
            module, self._first, target = _unloaded(module)
        self.module, self._target, self._layers = module, target, dict(_adaptable(module))
        if not self._layers:
            raise ValueError("`lora=True` needs a model with linear layers in a stack of blocks")
        self._base: dict[str, Tensor] = {}
        # By a weight's digest, since rollbacks and patches change the weights behind our back.
        self._known: dict[str, Factors] = {}
        module.requires_grad_(False)
        for layer in self._layers.values():
            layer.weight.requires_grad_()
        for name, factors in self._first.items():
            self._remember_base(name)
            self._layers[name].weight.data.copy_(self._merged(name, factors))

    @property
    def changed(self) -> list[str]:
        return [f"{name}.weight" for name in self._first]

    def rounding(self, parameters: Sequence[Tensor]) -> Rounding:
        """For values that start from those of ``parameters`` now."""
        names = {layer.weight: name for name, layer in self._layers.items()}
        starts = []
        for parameter in parameters:
            self._remember_base(name := names[parameter])
            starts.append(partial(self._stored, name, parameter.detach().clone(), self._now(name)))
        return lambda values: [own(value) for own, value in zip(starts, values, strict=True)]

    def _stored(self, name: str, start: Tensor, factors: Factors, value: Tensor) -> Tensor:
        """A half-precision ``start`` has rounding errors of full rank, which must stay out."""
        if not (step := value.float() - start).any():
            return start
        change = _outputs_first(self._layers[name], step).addmm_(*factors)
        noise = torch.finfo(torch.float32).eps * float(start.std()) * sum(start.shape) ** 0.5
        return self._merged(name, _factored(change, max(self.most, len(factors.a)), 4 * noise))

    def _merged(self, name: str, factors: Factors) -> Tensor:
        change = _outputs_first(self._layers[name], factors.b @ factors.a)
        weight = self._base[name].clone().add_(change)  # As PEFT rounds it.
        self._known[digest({name: weight})] = factors
        return weight

    def _remember_base(self, name: str) -> None:
        if name not in self._base:
            weight = self._base[name] = self._layers[name].weight.detach().clone()
            outputs, inputs = _outputs_first(self._layers[name], weight).shape
            empty = partial(torch.zeros, device=weight.device)
            self._known[digest({name: weight})] = Factors(empty(outputs, 0), empty(0, inputs))

    def _now(self, name: str) -> Factors:
        return self._known[digest({name: self._layers[name].weight})]

    def _factors(self) -> dict[str, Factors]:
        """Of one rank. An adapter needs a layer, even if nothing has changed."""
        self._remember_base(last := [*self._layers][-1])
        found = {name: self._now(name) for name in self._layers if name in self._base}
        used = {k: v for k, v in found.items() if len(v.a) or k in self._first}
        needed = max((len(own.a) for own in (*used.values(), *self._first.values())), default=0)
        rank = next(rank for rank in RANKS if rank >= needed)
        return {name: own.of_rank(rank) for name, own in (used or {last: found[last]}).items()}

    def unmerged(self) -> Any:
        """The adapter on its base, beside the merged model and on the same tensors."""
        factors = self._factors()
        weights = values_of(self.module) | {f"{name}.weight": self._base[name] for name in factors}
        return _with_adapter(sharing(self.module, weights), factors, self._target)

    def finished(self) -> tuple[Any, Patch, dict[str, Any]]:
        """The model with its adapter, the round's patch of that, and its shape before the round.

        A first round starts from an adapter that does nothing.
        """
        module, factors = self.unmerged(), self._factors()
        first = self._first or {k: Factors(0 * own.b, own.a) for k, own in factors.items()}
        before = {}
        for name, own in factors.items():
            old = first.get(name, own.of_rank(0)).of_rank(len(own.a))
            for part, value in zip("BA", old, strict=True):
                before[f"base_model.model.{name}.lora_{part}.{ADAPTER_NAME}.weight"] = value
        return module, Patch._between(before, module), _shape(first)


class Unmerged(Served):
    """Stands in for the runtime ``merged`` while the model itself is that."""

    coarse = False
    advice = "whose rank is too low for them. Raise `lora_rank=`, or fix fewer at once."

    def __init__(self, lora: Lora) -> None:
        super().__init__("the unmerged adapter")
        self._lora = lora

    def convert(self, evaluator: Evaluator) -> Any:
        return self._lora.unmerged()


def shape_of(module: Any) -> dict[str, Any]:
    return _shape(_factors_of(module))


def shrunk(module: Any, shape: Mapping[str, Any]) -> Any:
    """Without the ranks and layers that a round had added."""
    plain, factors, target = _unloaded(module)
    kept = {name: factors[name].of_rank(shape["rank"]) for name in shape["layers"]}
    return _with_adapter(plain, kept, target)


def _shape(factors: Mapping[str, Factors]) -> dict[str, Any]:
    return {"rank": max(len(own.a) for own in factors.values()), "layers": sorted(factors)}


def _adaptable(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """vLLM and llama.cpp take adapters on the linear layers of the blocks."""
    inside = {layer for block in repeated_blocks(module) for layer in block.modules()}
    for name, layer in module.named_modules():
        if layer in inside and (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"):
            yield name, layer


def _outputs_first(layer: nn.Module, matrix: Tensor) -> Tensor:
    return matrix if isinstance(layer, nn.Linear) else matrix.T


def _factored(change: Tensor, most: int, noise: float) -> Factors:
    with torch.random.fork_rng(
        [change.device] * (not change.is_cpu), device_type=change.device.type
    ):
        torch.manual_seed(0)
        size = min(most + OVERSAMPLING, *change.shape)
        u, sizes, v = torch.svd_lowrank(change, size, POWER_STEPS)
    roots = sizes[sizes > max(noise, NEGLIGIBLE * float(sizes[0]))][:most].sqrt()
    return Factors(u[:, : len(roots)] * roots, (v[:, : len(roots)] * roots).T.contiguous())


def _factors_of(module: Any) -> dict[str, Factors]:
    return {
        name: Factors(
            own.lora_B[ADAPTER_NAME].weight.detach() * own.scaling[ADAPTER_NAME],
            own.lora_A[ADAPTER_NAME].weight.detach(),
        )
        for name, own in module.get_base_model().named_modules()
        if hasattr(own, "lora_A")
    }


def _unloaded(module: Any) -> tuple[Any, dict[str, Factors], Target]:
    config, factors = module.peft_config[ADAPTER_NAME], _factors_of(module)
    plain = module.unload()
    vars(plain).pop("peft_config", None)
    return plain, factors, Target(config.base_model_name_or_path, config.task_type)


def _with_adapter(module: Any, factors: Mapping[str, Factors], target: Target) -> Any:
    from peft import LoraConfig, get_peft_model

    rank, some = _shape(factors)["rank"], module.get_submodule(next(iter(factors)))
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(factors),
        fan_in_fan_out=not isinstance(some, nn.Linear),
        task_type=target.task_type,
    )
    adapted = get_peft_model(module, config)
    config.base_model_name_or_path = target.base
    for name, own in factors.items():
        layer = module.get_submodule(name)
        layer.lora_B[ADAPTER_NAME].weight.data.copy_(own.b)
        layer.lora_A[ADAPTER_NAME].weight.data.copy_(own.a)
    return adapted.eval()

"""Call a model on a batch and get one tensor back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs
from pintune._model.fresh import Freshness
from pintune._model.precision import HALVES
from pintune._model.readout import PLAIN, Readout
from pintune._model.state import device_of

Forward = Callable[[Any, Any], Any]
_ADVICE = "pass forward=lambda model, batch: ... to return a tensor with samples first"


class Caller:
    """The model's own forward path: ``model(x)``, ``model(*x)``, ``model(**x)`` or ``forward``."""

    def __init__(self, model: nn.Module, forward: Forward | None = None) -> None:
        if forward is not None and not callable(forward):
            raise ValueError("forward must be a function of (model, batch)")
        self.model = model
        self.forward = forward
        self.device = device_of(model)
        own = ((m._parameters, name) for m in model.modules() for name in m._parameters)
        # By its place, since a wider one may stand in for it.
        self._weight: Any = next(((m, k) for m, k in own if _is_floating(m[k])), None)
        self._given = self.dtype
        self.fresh = Freshness(model)
        # A transformers model is served texts without padding, whether or not it ignores that.
        self.unpadded = forward is None and hasattr(model, "main_input_name")
        self._padless = getattr(getattr(model, "config", None), "pad_token_id", 0) is None and any(
            type(module).__name__.endswith("ForSequenceClassification")
            for module in model.modules()
        )
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())

    @property
    def dtype(self) -> torch.dtype:
        if self._weight is None:
            return torch.get_default_dtype()
        members, name = self._weight
        return members[name].dtype

    @property
    def widened(self) -> bool:
        return self.dtype != self._given

    def __call__(
        self,
        inputs: Inputs,
        rows: Tensor,
        readout: Readout = PLAIN,
        *,
        width: int | None = None,
        cast: bool = False,
    ) -> Tensor:
        """Outputs ``(rows, ...)``. With ``cast``, floating inputs get the model's dtype."""
        batch = inputs.assemble([self.placed(leaf, cast) for leaf in inputs.take(rows, width)])
        return readout._outputs(self.model, partial(self.run, readout, len(rows)), batch)

    def run(self, readout: Readout, count: int, batch: Any, /, **options: Any) -> Tensor:
        """Of a batch of ``count`` samples that is on the device."""
        unfused = self._recurrent and torch.is_grad_enabled()
        with self.fresh.kept(), _unfused() if unfused else nullcontext():
            return _samples_first(self.plainly(readout, batch, **options), count)

    def plainly(self, readout: Readout, batch: Any, /, **options: Any) -> Tensor:
        if self.forward is not None:
            return _as_outputs(self.forward(self.model, batch), readout._names)
        with _batchable(self.model) if self._padless else nullcontext():
            return _as_outputs(readout._invoke(self.model, batch, **options), readout._names)

    def placed(self, leaf: Tensor, cast: bool) -> Tensor:
        if (cast and leaf.is_floating_point()) or (self.widened and leaf.dtype in HALVES):
            leaf = leaf.to(self._given).to(self.dtype)
        elif self.widened and leaf.is_floating_point():
            leaf = leaf.to(self.dtype)
        return leaf.to(self.device)


@contextmanager
def _batchable(model: Any) -> Iterator[None]:
    """A decoder that classifies by its last token refuses batches, unless it names a padding token.

    One that never occurs leaves every answer as it is alone.
    """
    before, model.config.pad_token_id = model.config.pad_token_id, -1
    try:
        yield
    finally:
        model.config.pad_token_id = before


@contextmanager
def _unfused() -> Iterator[None]:
    """Fused recurrent kernels hide their matrix products, and cuDNN's has no eval-mode gradient."""
    backends: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        yield
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled


def _as_outputs(output: Any, names: Sequence[str]) -> Tensor:
    if not isinstance(output, Tensor):
        named = output if isinstance(output, Mapping) else {}
        parts: Any = [getattr(output, name, named.get(name)) for name in names]
        if not all(isinstance(part, Tensor) for part in parts):
            what = f"{type(output).__name__} without {' and '.join(names)}"
            raise ValueError(f"the model returned a {what}; {_ADVICE}")
        output = torch.stack(parts, -1) if parts[1:] else parts[0]
    if not output.is_floating_point():
        raise ValueError(f"the model returned {output.dtype}, not logits or other real numbers")
    return output


def _samples_first(output: Tensor, count: int) -> Tensor:
    if count == 1 and output.shape[:1] != (1,):
        output = output[None]  # The model squeezed the batch axis away.
    if output.shape[:1] != (count,):
        raise ValueError(
            f"the model returned shape {tuple(output.shape)} for {count} samples; {_ADVICE}"
        )
    return output


def _is_floating(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.is_floating_point()

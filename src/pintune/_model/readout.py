"""From a batch to the values that pins bound. It is all that the model layer knows of pins."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs
from pintune._model.cache import PrefixCache
from pintune._model.rows import Rows


class Readout:
    """This one gives the outputs as they are, and wants them all positive.

    ``rows`` number the samples within their set. Values are in float64 on the CPU, samples first.
    """

    per_token: ClassVar[bool] = False  # The outputs' second axis varies with the batch.
    _causal: ClassVar[bool] = False  # Padding on the right can't matter, whatever it holds.
    _banded: ClassVar[bool] = False  # Values are bounded on both sides.
    _names: tuple[str, ...] = ("logits",)  # Of the model's outputs. Several make a last axis.
    _sequences: int = 1  # Of one sample, which the model runs apart. Several make a second axis.

    def _outputs(self, model: nn.Module, run: Callable[..., Tensor], batch: Any) -> Tensor:
        """``run(batch, **options)`` is the model's own forward path."""
        return run(batch)

    def _invoke(self, model: nn.Module, batch: Any, **options: Any) -> Any:
        if isinstance(batch, dict):
            return model(**batch, **options)
        return model(*batch) if isinstance(batch, tuple) else model(batch)

    def _export(self, model: nn.Module, inputs: Inputs) -> tuple[Inputs, dict[str, nn.Module]]:
        """Inputs as the model itself takes them, and modules whose outputs a file gives too."""
        return inputs, {}

    def _cache(self, evaluator: Any, room: int) -> PrefixCache | None:
        """Of up to ``room`` bytes, if it knows a prefix that no search would find."""
        return None

    def _token(self, index: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        """Where the model puts out each of a sample's flat values, if that is at one token.

        ``shape`` is that of the sample's outputs.
        """
        return None

    def _require_servable(self, runtime: str) -> None:
        """Raise if no model but the real one can be judged so."""

    def _telling(self, outputs: Tensor) -> Tensor | None:
        """The outputs that decide the answers, for the metric. ``None`` for logits of classes."""
        return None

    def _margins(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """The values of the answers alone, without a promise of confidence."""
        return outputs

    def _values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self._margins(outputs, rows)

    def _odds(self, outputs: Tensor, rows: Tensor) -> Tensor | None:
        """Each answer's log-odds, if it has any: shaped like the margins, less their last axis."""
        return None

    def _slack(self, values: Tensor, rows: Tensor) -> Tensor:
        """Positive exactly where a pin holds."""
        return values.reshape(len(values), -1).amin(1)

    def _rows(self, values: Tensor, rows: Tensor, below: Tensor, rivals: Tensor) -> Rows:
        """Each pin's rows with less slack than ``below``, with samples numbered as in ``values``.

        One change tends to mend those along the last axis together, so the worst ``rivals`` do.
        """
        size = values.shape[-1] if values.ndim > 1 else 1
        groups = values.reshape(len(values), -1, size)
        worst, rival = groups.topk(min(int(rivals.max()), size), largest=False)
        rank = torch.arange(worst.shape[2])
        wanted = (worst < below[:, None, None]) & (rank < rivals[:, None, None])
        sample, group, _ = wanted.nonzero(as_tuple=True)
        low = values.new_zeros(sample.shape)
        return Rows(sample, group * size + rival[wanted], low, low + math.inf)

    def _loss(self, values: Tensor, rows: Tensor) -> Tensor:
        """Of each pin, for training: cross-entropy written in margins."""
        groups = values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)
        losses = nn.functional.softplus((-groups.clamp(max=1e4)).logsumexp(2))
        return losses.sum(1) / groups.isfinite().any(2).sum(1).clamp(min=1)


PLAIN = Readout()


class _ByToken(Readout):
    per_token = True


BY_TOKEN = _ByToken()

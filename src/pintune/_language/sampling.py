"""The chance of a completion where a model's own settings sample, as most chat models' do."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pintune._language import settings
from pintune._language.leads import SOFT, leads

LEAST_CHANCE = 0.9  # Of a fix.
USUAL_TOP_K = 50  # What transformers takes where the model names none.
FAINTEST = -20.0  # The logarithm of a chance that stands for none.
# In the order of `generate()`: a field, the value at which it is off, and its class.
_WARPERS = (
    ("temperature", 1, "TemperatureLogitsWarper"),
    ("top_h", None, "TopHLogitsWarper"),
    ("top_k", 0, "TopKLogitsWarper"),
    ("top_p", 1, "TopPLogitsWarper"),
    ("min_p", None, "MinPLogitsWarper"),
    ("typical_p", 1, "TypicalLogitsWarper"),
    ("epsilon_cutoff", 0, "EpsilonLogitsWarper"),
    ("eta_cutoff", 0, "EtaLogitsWarper"),
)


@dataclass(frozen=True)
class Sampling:
    """Margins are in logits, so log-odds are multiplied by the temperature."""

    fields: dict[str, Any]

    @classmethod
    def of(cls, model: Any) -> "Sampling | None":
        if not settings.field(model, "do_sample"):
            return None
        if settings.field(model, "watermarking_config"):
            raise ValueError(
                "the model samples with a watermark, under which the chance of a fix can't be "
                f"checked. Remove watermarking_config or do_sample from {settings.WHERE}"
            )
        given = {name: settings.field(model, name) for name, *_ in _WARPERS}
        usual = {"temperature": 1.0, "top_k": USUAL_TOP_K, "top_p": 1.0}
        return cls(usual | {name: value for name, value in given.items() if value is not None})

    def leads(self, logits: Tensor, target: Tensor) -> Tensor:
        """``leads``, with the soft one over all that may be drawn: the token's log-odds."""
        found, heat, target = leads(logits, target), self.fields["temperature"], target[..., None]
        rivals = logits.scatter(2, target, -math.inf)
        if 0 < (most := self.fields["top_k"]) < logits.shape[2]:
            rivals = logits.gather(2, rivals.detach().topk(max(1, most - 1)).indices)
        odds = logits.gather(2, target) - heat * (rivals / heat).logsumexp(2, keepdim=True)
        return torch.cat([found[..., :SOFT], odds, found[..., SOFT + 1 :]], 2)

    def needed(self, chance: Tensor, tokens: Tensor) -> Tensor:
        """The soft lead of each of so many ``tokens`` that is enough for ``chance``.

        A token that has ``top_p`` alone is certain.
        """
        each = (chance ** (1 / tokens)).clamp(max=self.fields["top_p"]).clamp(min=0.5)
        return self.fields["temperature"] * each.logit()

    def log_chances(self, tokens: Tensor, scores: Tensor, target: Tensor) -> Tensor:
        """Of each next ``target``, by the library's own steps from ``scores`` to a draw."""
        import transformers

        for name, off, warper in _WARPERS:
            value: Any = self.fields.get(name, off)
            if value != off:
                value = value if name == "top_k" else float(value)
                scores = getattr(transformers, warper)(value)(tokens, scores.clone())
        return scores.log_softmax(1).gather(1, target)[:, 0].cpu().double().clamp(min=FAINTEST)

    def slack(self, log_chance: Tensor, chance: Tensor, tokens: Tensor) -> Tensor:
        """Positive where a whole completion has more than its ``chance``. It is for each token."""
        has, needs = (log_chance / tokens).exp(), chance ** (1 / tokens)
        return (self.fields["temperature"] * (has.logit() - needs.logit())).where(
            chance > 0, math.inf
        )

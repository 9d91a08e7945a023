"""What the tasks share whose model writes a text."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pintune._formats.samples import Answer, Prediction, Sample
from pintune._language.leads import Generations
from pintune._tasks.pretrained import Pretrained


@dataclass(frozen=True)
class Completion(Answer):
    completion: str
    end: bool = False
    """Whether the model must stop there."""
    subject: str | None = field(default=None, compare=False)
    tokens: tuple[int, ...] | None = field(default=None, compare=False)
    """How the model spelt it, if it was recorded. Empty if the model can't say it."""
    exact = False

    def is_met_by(self, prediction: Prediction) -> bool:
        if self.end:
            return prediction.whole and prediction.text == self.completion
        return str(prediction.answer).startswith(self.completion)

    def shown(self, sample: Sample, text: str) -> str:
        """Whether a completion starts with a space decides whether it is right."""
        return re.sub("^ ", "␣", text)

    def __str__(self) -> str:
        return self.completion


class Generator(Pretrained):
    answer_types = (Completion,)
    label_column = "completion"
    generates = True
    advice = "Name the columns with `text_column=` and `label_column=`."

    @abstractmethod
    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool
    ) -> Generations: ...

    def scores(self, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
        if not isinstance(self.answering, nn.Module):
            raise ValueError("`scores=True` is not for this runtime")
        pins = self.pin_set(samples, [own.answer for own in said], True)
        return [*pins._probabilities(self.answering)]

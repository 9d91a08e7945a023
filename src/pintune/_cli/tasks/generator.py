"""What the tasks share whose model writes a text."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pintune._cli.formats.pins import Answer, Prediction, Sample
from pintune._cli.tasks.pretrained import Pretrained
from pintune._language.leads import Said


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

    def __str__(self) -> str:
        return self.completion


class Generator(Pretrained):
    answer_types = (Completion,)
    label_column = "completion"
    generates = True
    advice = "Name the columns with --text-column and --label-column."
    why_no_training = "--train is not for language models; use pintune.protect for those"
    runtimes = ("int8", "int4", "bf16")

    @abstractmethod
    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool
    ) -> Said: ...

    def scores(self, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
        pins = self.pin_set(samples, [own.answer for own in said], True)
        return [*pins._probabilities(self.answering)]

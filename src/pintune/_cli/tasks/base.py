"""All that the commands know of a model: its files, its columns, its answers and its pins."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pintune._cli.formats.cells import Cell
from pintune._cli.formats.pins import Answer, Marked, Pin, Prediction, Sample
from pintune._cli.formats.table import Names, Reading, Table, preferring
from pintune._cli.huggingface.checkpoint import Checkpoint
from pintune._errors import RowError
from pintune._pins.base import FORWARD, PinSet
from pintune._runtimes.names import NAMED

SHOWN = 600  # Characters of a text in the report.


@dataclass(frozen=True)
class Score:
    """A field's own measure of the held-out rows, in points."""

    name: str
    title: str
    take: Callable[[Sequence[Pin], Sequence[Prediction]], float]
    sign: int = 1
    """−1 if less is better."""


@contextmanager
def located(samples: Sequence[Sample]) -> Iterator[None]:
    """Give the library's rows the names that the user knows."""
    try:
        yield
    except RowError as error:
        raise ValueError(f"{samples[error.row].where}: {error.cause}") from error


class Task(ABC):
    """An instance is one loaded model."""

    answer_types: ClassVar[tuple[type[Answer], ...]]
    sample_type: ClassVar[type[Sample]] = Sample
    input_names: ClassVar[Sequence[set[str]] | None]
    """The keys that a sample's inputs may have, or ``None`` for any."""
    advice: ClassVar[str] = ""
    """For a user whose file lacks a column."""
    no_answer: ClassVar[str] = ""
    """For one whose row lacks an answer."""
    caveats: ClassVar[Sequence[str]] = ()
    """What the report adds to what is not guaranteed."""
    why_no_training: ClassVar[str | None] = None
    chunk: ClassVar[int] = 4096
    """How many samples to encode at once where they need not all be in memory."""
    most_varied: ClassVar[int] = 0
    """How many fixes of a round get ``variations``."""
    generates: ClassVar[bool] = False
    """Its answers are free texts."""
    writes_text: ClassVar[bool] = False
    """It has a perplexity, and ``--reach`` though it chooses no label."""
    runtimes: ClassVar[Sequence[str]] = tuple(NAMED)
    """What ``--serve`` may name."""
    exported: ClassVar[Sequence[str]] = ()
    """What the user of an exported file must know."""
    measures: ClassVar[Sequence[Score]] = ()
    """Of the held-out rows, beside the share that is right."""

    module: Any
    _served: Any = None
    reading = Reading()
    """The flags, and where there are none, what the folder remembers."""
    label_column = "label"
    unit = "logits"
    """What a pin's margin is measured in."""
    scale = 1.0
    """One unit of the model's output, in ``unit``."""

    @classmethod
    @abstractmethod
    def takes(cls, checkpoint: Checkpoint) -> bool: ...

    @classmethod
    def only_for(cls, checkpoint: Checkpoint) -> Sequence[Names]:
        """If a later task takes the checkpoint too, the columns that a file must have."""
        return ()

    @classmethod
    @abstractmethod
    def load(cls, checkpoint: Checkpoint) -> "Task": ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def columns(self) -> tuple[list[Names], list[Names]]:
        """The columns that hold an input: the required ones, and the optional ones."""

    @abstractmethod
    def samples(self, table: Table) -> list[Sample]:
        """One for each row. A row that is no input is a ``ValueError`` that names it."""

    @abstractmethod
    def answers(self, table: Table, position: int) -> Sequence[Answer | None]:
        """The answers in a column; ``None`` where a row gives none."""

    @abstractmethod
    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool) -> PinSet:
        """The samples have one shape, and the answers are this model's and of one group."""

    @abstractmethod
    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        """What the model answers for samples of one shape."""

    def column_roles(self) -> dict[str, list[Names]]:
        """``columns``, by what a user would call their contents."""
        required, optional = self.columns()
        return {"inputs": [*required, *optional]}

    @property
    def has_classes(self) -> bool:
        """Whether a cell of answers names some of a fixed list."""
        return False

    def read_with(self, reading: Reading) -> None:
        self.reading = reading

    @property
    def label_names(self) -> Names:
        return preferring(self.reading.label_column, self.label_column)

    @property
    def answering(self) -> Any:
        """The module for ``predict`` to run."""
        return self.module if self._served is None else self._served

    def through(self, served: Any) -> "Task":
        """This task, with its predictions from an exported or quantised model."""
        task = copy.copy(self)
        task._served = served
        return task

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        """Like ``predict``, with as much of each answer as it takes to judge the pin."""
        return self.predict([pin.sample for pin in pins])

    def scores(self, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
        """For ``predict --scores``, of samples of one shape."""
        if not self.probabilistic:
            raise ValueError("--scores is for models that choose an answer, and this one does not")
        return [prediction.probability for prediction in said]

    def companions(self, learn: Sequence[Pin]) -> list[Pin]:
        """Recorded pins on what these fixes leave unsaid."""
        return []

    def in_full(self, pins: Sequence[Pin], *, taught: bool) -> Sequence[Pin]:
        """A file's fixes or kept rows, with what their answers imply for this model's tokens."""
        return pins

    def take_back(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Undo what a round changed beside weights and labels. It ``remembered`` the options."""

    def is_right(self, answer: Answer, said: Prediction) -> bool:
        """For a row that only judges the model. A pin may ask for more."""
        return answer.is_met_by(said)

    def respelt(self, pins: Sequence[Pin]) -> Sequence[Pin]:
        """Rows that only judge the model, with each answer as the model would write it."""
        return pins

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        """Another server's predictions, from a column; ``None`` where a row gives none."""
        return [Prediction(a, str(a)) if a else None for a in self.answers(table, position)]

    def outwardly(self, answer: Answer) -> Answer:
        """What can be seen of ``answer`` in a server's predictions."""
        return answer

    def call(self, pins: Sequence[Pin]) -> str:
        """How a user runs the model, where these pins only know of its forward pass."""
        return FORWARD

    def cautions(self, pins: Sequence[Pin]) -> list[str]:
        """Usual ways of serving the model under which these may not hold."""
        return []

    @property
    def probabilistic(self) -> bool:
        """Whether its answers have probabilities, so that a confidence can be promised."""
        return False

    def implied(self, answer: Answer, probability: float) -> Prediction | None:
        """What the model says, if that follows from its ``probability`` for ``answer``."""
        return None

    def variations(self, sample: Sample) -> tuple[list[Sample], list[Sample]]:
        """Inputs that mean the same: some for the solver to aim at, and others to judge it by."""
        return [], []

    def own_table(self, name: str, labelled: bool) -> Table | None:
        """The rows of ``name``, if it is in a format that only this task reads."""
        return None

    def arranged(self, table: Table, *, answers: bool) -> Table:
        """``table`` in the layout that ``samples`` reads, and ``answers`` if those are wanted."""
        return table

    def shapes(self, samples: Sequence[Sample]) -> Sequence[object]:
        """A key for each. Only samples with equal keys may be encoded together, and so padded."""
        return [frozenset(sample.inputs) for sample in samples]

    def translate(self, answer: Answer) -> Answer | None:
        """Another model's answer in this one's terms; ``None`` if this one cannot give it."""
        return answer

    def remembered(self, learn: Sequence[Pin]) -> dict[str, Any]:
        """What a folder keeps of ``reading``, after a round that learns these."""
        return self.reading.remembered()

    def review(self, learn: Sequence[Pin]) -> list[str]:
        """What the user should know about their fixes. Raises if they mustn't be taught."""
        return []

    def reference(self, file: str) -> Any:
        """The inputs in the file of ``--reference``, for the solver to spare."""
        raise ValueError("--reference is for language models")

    def cell(self, sample: Sample, answer: Answer, text: str) -> str:
        """An answer in the report. It is escaped, unless it is a ``markupsafe.Markup``."""
        return text

    def marked(self, sample: Sample, answer: Answer) -> Sequence[Marked]:
        """The input in the report, with the place of the answer highlighted."""
        return [
            [(text if len(text) <= SHOWN else f"{text[: SHOWN - 1]}…", None)]
            for text in sample.texts
        ]

    def add_labels(
        self, name: str, declared: Sequence[str], pins: Sequence[Pin], cells: list[tuple[Cell, str]]
    ) -> list[str]:
        """Give the model ``name`` the classes that it lacks, and return them. No answer changes.

        The fixes are another folder's ``pins``, or a column's ``cells``, each with its place.
        """
        if declared:
            raise ValueError("--new-label needs a model that picks one of several classes")
        return []

    def drop_labels(self, count: int) -> None:
        """Take off the last classes again, which restores every bit."""
        raise ValueError("this model has no labels to take off")

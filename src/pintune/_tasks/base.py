"""All that the workflow knows of a model: its files, its columns, its answers and its pins."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pintune._errors import RowError
from pintune._formats.cells import Cell
from pintune._formats.samples import Answer, Inputs, Pin, Plane, Prediction, Sample
from pintune._formats.table import Names, ReadOptions, Table, preferring
from pintune._huggingface.checkpoint import Checkpoint
from pintune._model.parameters import last_block
from pintune._pins.base import PinSet
from pintune._runtimes.base import FORWARD
from pintune._runtimes.proof import Proof

Role = Literal["learn", "keep", "judge"]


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
    """One loaded model. A task sets the first two attributes, and writes the abstract methods."""

    answer_types: ClassVar[tuple[type[Answer], ...]]
    input_names: ClassVar[Sequence[set[str]] | None]
    """The keys that a sample's inputs may have, or ``None`` for any."""
    sample_type: ClassVar[type[Sample]] = Sample
    advice: ClassVar[str] = ""
    """For a user whose file lacks a column."""
    caveats: ClassVar[Sequence[str]] = ()
    """What the report adds to what is not guaranteed."""
    measures: ClassVar[Sequence[Score]] = ()
    """Of the held-out rows, beside the share that is right."""
    chunk: ClassVar[int] = 4096
    """How many samples to encode at once where they need not all be in memory."""
    generates: ClassVar[bool] = False
    """Its answers are free texts, so it can't be trained."""
    has_perplexity: ClassVar[bool] = False
    adaptable: ClassVar[bool] = False
    """Whether it loads and saves PEFT adapters,"""
    adapter_type: ClassVar[str | None] = None
    """and their ``task_type``. A classifier's would put a copy of its head into them."""
    runtimes: ClassVar[Sequence[str] | None] = None
    """Those that may serve it, if not all that suit such a model."""
    joins_rows: ClassVar[bool] = False
    """Several rows of a file may make one input, so a log is read whole before it is sampled."""
    probabilistic = False
    """Whether its answers have probabilities, so that a confidence can be promised."""
    label_column = "label"
    unit, scale = "logits", 1.0
    """What a margin is measured in, and how much of that one unit of the model's output is."""

    module: Any
    options = ReadOptions()
    """The caller's, and where there are none, what the folder remembers."""
    _served: Any = None

    # The model's files.

    @classmethod
    @abstractmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        """Whether the model is this task's. ``checkpoint.name`` is a folder or a Hub name."""

    @classmethod
    def only_for(cls, checkpoint: Checkpoint) -> Sequence[Names]:
        """If a later task takes the checkpoint too, the columns that a file must have."""
        return ()

    @classmethod
    @abstractmethod
    def load(cls, checkpoint: Checkpoint) -> "Task":
        """A task whose ``module`` is the model."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all that ``takes`` and ``load`` read, into a folder that exists."""

    # From a user's rows to pins.

    @abstractmethod
    def columns(self) -> tuple[list[Names], list[Names]]:
        """The columns that hold an input: the required ones, and the optional ones."""

    @abstractmethod
    def samples(self, table: Table) -> list[Sample]:
        """One for each row. A row that is no input is a ``ValueError`` that names it."""

    @abstractmethod
    def answers(self, table: Table, position: int) -> Sequence[Answer | None]:
        """The answers in a column; ``None`` where a row gives none."""

    def read_with(self, options: ReadOptions) -> None:
        self.options = options

    @property
    def label_names(self) -> Names:
        return preferring(self.options.label_column, self.label_column)

    def own_table(self, name: str, labelled: bool) -> Table | None:
        """The rows of ``name``, if it is in a format that only this task reads."""
        return None

    def arranged(self, table: Table, *, answers: bool) -> Table:
        """``table`` in the layout that ``samples`` reads, and ``answers`` if those are wanted."""
        return table

    def prepared(self, pins: Sequence[Pin], role: Role) -> Sequence[Pin]:
        """A file's rows, with what their answers mean for this model's tokens."""
        return pins

    @property
    def classes(self) -> Sequence[Answer]:
        """In the order of the logits, if each input gets exactly one."""
        return ()

    def translate(self, answer: Answer) -> Answer | None:
        """Another model's answer in this one's terms; ``None`` if this one cannot give it."""
        return answer

    # Running the model.

    @abstractmethod
    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool) -> PinSet:
        """The samples have one shape, and the answers are this model's and of one group."""

    @abstractmethod
    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        """What ``answering`` says of samples of one shape."""

    def shapes(self, samples: Sequence[Sample]) -> Sequence[object]:
        """A key for each. Only samples with equal keys may be encoded together, and so padded."""
        return [frozenset(sample.inputs) for sample in samples]

    @property
    def answering(self) -> Any:
        """The module, or an exported or quantised one that stands in for it."""
        return self.module if self._served is None else self._served

    def slack_on(self, server: Any, pins: Sequence[Pin]) -> Iterator[float]:
        """By the answers of a server with OpenAI's API. It is positive where a pin holds."""
        raise ValueError(
            "a server or a GGUF file is asked only for a causal language model; verify another "
            "model's answers with `predictions=`"
        )

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        """Like ``predict``, with as much of each answer as it takes to judge the pin."""
        return self.predict([pin.sample for pin in pins])

    def scores(self, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
        """For the column of scores that ``predict`` adds."""
        if not self.probabilistic:
            raise ValueError("`scores=True` is for models that choose an answer; this one does not")
        return [prediction.probability for prediction in said]

    def probability_of(self, score: float) -> float:
        """That of the prediction beside it, from one of those ``scores``."""
        return score

    # Verdicts.

    def is_right(self, answer: Answer, said: Prediction) -> bool:
        """For a row that only judges the model. A pin may ask for more."""
        return answer.is_met_by(said)

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        """Another server's predictions, from a column; ``None`` where a row gives none."""
        return [Prediction(a, str(a)) if a else None for a in self.answers(table, position)]

    @property
    def review_column(self) -> str:
        return self.label_names[0]

    def reviewed(self, table: Table, position: int) -> list[Pin | None]:
        """From the answers that a reviewer wrote in that column; ``None`` where there is none."""
        rows = zip(self.samples(table), self.answers(table, position), strict=True)
        return [Pin(sample, answer) if answer else None for sample, answer in rows]

    def outwardly(self, answer: Answer) -> Answer:
        """What can be seen of ``answer`` in a server's predictions."""
        return answer

    def call(self, pins: Sequence[Pin]) -> str:
        """How a user runs the model, where these pins only know of its forward pass."""
        return FORWARD

    def cautions(self, pins: Sequence[Pin], *, exported: bool) -> list[str]:
        """What someone who serves the model, or its ``exported`` file, must know of these."""
        return []

    # Regions.

    def require_as_meant(self, remembered: Mapping[str, Any], pins: Sequence[Pin]) -> None:  # noqa: B027
        """Raise if today's options would give a folder's ``pins`` another meaning."""

    def require_plain_outputs(self) -> None:  # noqa: B027
        """Raise if pins that are tensors would mean something else on ``module``."""

    def is_region(self, pin: Pin) -> bool:
        """Whether it stands for many inputs. Only then are the next two called."""
        return False

    def counterexample(self, pin: Pin, proof: Proof) -> tuple[Inputs, Prediction]:
        """The proof's, and what the model said to it."""
        raise NotImplementedError

    def plane(self, pin: Pin, old: "Task") -> Plane | None:
        raise NotImplementedError

    # A round of ``fix``.

    usual_parameters = staticmethod(last_block)
    """Those that its pins' own method will tune. A wrong guess only costs time."""

    def review(self, learn: Sequence[Pin]) -> list[Pin]:
        """Raise if these fixes mustn't be taught. Returns pins on what they leave unsaid."""
        return []

    def variations(self, sample: Sample) -> tuple[list[Sample], list[Sample]]:
        """Inputs that mean the same: some for the solver to aim at, and others to judge it by."""
        return [], []

    def add_labels(
        self, name: str, declared: Sequence[str], pins: Sequence[Pin], cells: list[tuple[Cell, str]]
    ) -> list[str]:
        """Give the model ``name`` the classes that it lacks, and return them. No answer changes.

        The fixes are another folder's ``pins``, or a column's ``cells``, each with its place.
        """
        if declared:
            raise ValueError("`new_label=` needs a model that picks one of several classes")
        return []

    def remembered(self, learn: Sequence[Pin]) -> dict[str, Any]:
        """What a folder keeps of ``options``, after a round that learns these."""
        return self.options.remembered()

    def take_back(self, remembered: Mapping[str, Any], labels: int) -> None:  # noqa: B027
        """Undo all that a round changed beside the weights, such as adding so many ``labels``."""


def through(task: Task, served: Any) -> Task:
    """``task``, with its predictions from an exported or quantised model."""
    task = copy.copy(task)
    task._served = served
    return task

"""What the workflow's functions return. The fields are the keys of the command line's JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pintune._formats.cells import printable
from pintune._formats.samples import Pin, Sample

if TYPE_CHECKING:
    from pandas import DataFrame


class Record(dict[str, Any]):
    """A ``dict`` whose keys are attributes too."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({key: _recorded(value) for key, value in values.items()})

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"no {key!r}; there are {', '.join(self)}")
        return self[key]


class TrafficRecord(Record):
    """With the rows of ``review.csv``, which are no part of the JSON."""

    def __init__(self, values: Mapping[str, Any], columns: Sequence[str], review: Any) -> None:
        super().__init__(values)
        self.columns, self.review = columns, review

    def to_pandas(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(self.review, columns=self.columns)


def _recorded(value: Any) -> Any:
    if isinstance(value, Record):
        return value
    if isinstance(value, Mapping):
        return Record(value)
    return [*map(_recorded, value)] if isinstance(value, list | tuple) else value


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Outcome:
    """What all results share. A result is true if it is ``ok``."""

    ok: bool = True
    """Whether the command line would exit with 0."""
    status: str
    """How the call ended, in one word."""
    notes: Sequence[str] = ()
    """Remarks on the way, such as which columns were read."""
    measures: Mapping[str, Any] = field(default_factory=dict)
    """The task's own scores, such as ``f1`` or ``bleu``. Each is an attribute too."""
    _lines: Sequence[str] = ()
    _rows: Sequence[Mapping[str, Any]] = ()
    _columns: Sequence[str] = ()  # Those that the rows would have, if there are none.
    _listed: int = 0  # So many of the first lines tell what the rows do.

    def __post_init__(self) -> None:
        for key, value in self.to_dict().items():
            object.__setattr__(self, key, _recorded(value))
        object.__setattr__(self, "notes", [*dict.fromkeys(self.notes)])

    def summary(self) -> str:
        """The outcome in a few sentences."""
        return "\n".join(self._lines)

    def to_dict(self) -> dict[str, Any]:
        """The object that the command line prints with ``--json``."""
        keys = [own.name for own in fields(self) if own.name not in ("notes", "measures")]
        return {key: getattr(self, key) for key in keys if key[0] != "_"} | dict(self.measures)

    def to_pandas(self) -> "DataFrame":
        """The rows that the result is about. This needs pandas."""
        import pandas

        return pandas.DataFrame(list(self._rows), columns=None if self._rows else self._columns)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [*self._lines, *(f"Note: {text}." for text in self.notes)]
        return "\n".join(printable(line, 2000) for line in lines)

    def _repr_html_(self) -> str:
        from pintune._report.page import render_result

        return render_result(self._lines[self._listed :], self.notes, self._rows)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FixResult(Outcome):
    """From ``fix``. Its rows are the fixes, and the held-out rows that changed."""

    pins: int = 0
    """How many pins hold on the saved files."""
    broken: Sequence[Any] = ()
    """Always empty, since ``fix`` raises if a pin is broken."""
    learned: int = 0
    """The rows learnt, without pins that the model had already."""
    skipped: int = 0
    """How many rows of ``keep`` were wrong to begin with, and so were not pinned."""
    skipped_rows: Sequence[Any] = ()
    """Those rows."""
    replaced: int = 0
    """How many pins a fix overruled."""
    new_labels: Sequence[str] = ()
    """The classes that the model gained."""
    holdout: Any = None
    """With held-out rows: their number (``rows``), the shares that are right ``before`` and
    ``after``, ``negative_flips``, ``positive_flips``, ``flip_interval``, ``change_interval``, and
    whether they ``dropped`` by more than chance. For labels, ``unsure`` counts the rows that fell
    below ``threshold``."""
    served_holdout: Any = None
    """The same, by runtime."""
    recall: Any = None
    """For each class of the held-out rows: its ``rows``, and the shares that are right ``before``
    and ``after``."""
    traffic: Any = None
    """With a log: its ``total`` of rows, how many ``rows`` were compared and ``changed``, and the
    ``bound`` on that share, which rests on the ``unseen`` ones. ``moves`` count the rows that went
    from one class to another, and ``reach`` is the one that met the budget. ``served`` and
    ``since_first`` have the first figures again. ``to_pandas()`` gives the rows to review."""
    reviewed: Any = None
    """What the labelled ``rows`` of a review show of the fix that it was for: how many it
    ``mended``, how many are ``broken``, and the ``change`` of accuracy with its
    ``change_interval``."""
    warning: str | None = None
    """Says that a measure got worse, within your budget."""
    confidence: float | None = None
    """The probability that this round promised."""
    median_confidence: Any = None
    """``before`` and ``after``, for ``fixes``, ``pins`` and ``holdout``."""
    variations: Any = None
    """How many ``unseen`` variations of the fixes were tried, how many are ``right``, and the
    ``interval`` of that share."""
    side_effects: Any = None
    """For a chat model: of ``near`` questions, how many ``spilled``, which is to get a fix's
    answer; and of ``unrelated`` ones, those whose answers ``changed``."""
    estimate: Any = None
    """Without held-out rows: how many ``pins`` were withheld at first, their ``flips``, the
    ``share`` and its ``interval``. It is rough, and often several times too high."""
    perplexity: Any = None
    """Of a causal language model on ordinary text, ``before`` and ``after``."""
    runtimes: Sequence[str] = ()
    """Where the pins were checked."""
    calls: Sequence[str] = ()
    """The calls that they were checked for, in words."""
    regions: Sequence[Any] = ()
    """The proof of each region, as in ``VerifyResult``."""
    out: Path | None = None
    """The model's folder."""
    history: Path | None = None
    """The folder with its pins and ``report.html``."""
    seconds: float = 0.0
    """The time of the whole call."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Refusal(Outcome):
    """The ``result`` of a ``TuningError`` from the workflow. Its rows are those at fault."""

    pins: int
    """How many pins the call had to hold."""
    broken: Sequence[Any]
    """The pins at fault, each as a history stores it."""
    holdout: Any = None
    """As in ``FixResult``, if the held-out rows were over their budget."""
    traffic: Any = None
    """Likewise."""
    error: str
    """The message."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VerifyResult(Outcome):
    """From ``verify`` on a folder. Its rows are the broken pins."""

    pins: int
    """How many pins were checked."""
    broken: Sequence[Any]
    """Each as a history stores it, with the model's ``prediction``, its ``probability``, the
    ``margin`` and the ``runtime``."""
    runtimes: Sequence[str]
    """Where the pins were checked."""
    calls: Sequence[str]
    """The calls that they were checked for, in words."""
    regions: Sequence[Any] = ()
    """For each region: its ``source`` and ``row``, the ``boxes`` and ``margin`` of its proof, and
    a ``status``: ``proved``, ``unknown``, or ``counterexample``, with its inputs under that key."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DiffResult(Outcome):
    """From ``diff``. Its rows are those that the two models answer differently, the worse first."""

    rows: int
    """How many rows were compared."""
    changed: int
    """How many of them got another answer."""
    changes: Sequence[Any]
    """Each has its ``row``, ``inputs``, ``old``, ``new`` and ``wanted`` answer, and a ``verdict``:
    ``worse``, ``better`` or ``changed``."""
    labelled: Any
    """The scores on the rows that have answers, as in ``FixResult.holdout``."""
    confident: Any
    """At a ``threshold``: how many rows are ``answered``, and how many of them are ``wrong``."""
    recall: Any
    """By class, as in ``FixResult``."""
    traffic: Any
    """As in ``FixResult``: the ``bound`` on the share that changes, and the rows to review."""
    review: Path | None
    """The file of those rows that was written."""
    runtime: str
    """Where both models ran."""
    report: Path | None
    """The page that was written."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PredictResult(Outcome):
    """From ``predict``. Its rows are your own, with a column ``prediction``."""

    predictions: Sequence[Any]
    """An answer for each input: a text or, from a model that predicts numbers, a number."""
    scores: Sequence[float | None] | None
    """If they were asked for."""
    _table: Sequence[Sequence[Any]]
    _given: Any

    def to_pandas(self) -> "DataFrame":
        import pandas

        columns, *rows = self._table
        frame = pandas.DataFrame(rows, columns=columns)
        if not isinstance(self._given, pandas.DataFrame):
            return frame
        added = frame.iloc[:, self._given.shape[1] :]  # The others keep their dtypes and index.
        return self._given.set_axis(columns[: self._given.shape[1]], axis=1).assign(
            **{name: values.to_numpy() for name, values in added.items()}
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FitResult(Outcome):
    """From ``fit``. Its rows are the training rows that the model gets wrong."""

    task: str
    """``classify`` or ``regress``."""
    columns: Sequence[str]
    """Those that the model reads."""
    rows: int
    """How many rows it was trained on."""
    pins: int
    """How many distinct rows it gets right. They are pinned."""
    skipped: int
    """How many rows it gets wrong."""
    holdout: Any
    """With held-out rows: their number (``rows``), the share that is right (``after``) and, for a
    number, the ``mean_error``."""
    calls: Sequence[str]
    """The calls that the pins were checked for, in words."""
    out: Path
    """The model's folder."""
    history: Path
    """The folder with its pins and ``report.html``."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UndoResult(Outcome):
    """From ``undo``. Its rows are the pins that the undone round had added."""

    pins: int
    """How many pins are left. They hold on the saved files."""
    rounds: int
    """How many rounds are left."""
    out: Path
    """The model's folder."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UnpinResult(Outcome):
    """From ``unpin``. Its rows are the pins that were removed."""

    pins: int
    """How many pins are left. They hold on the saved files."""
    removed: int
    """How many are gone."""
    out: Path
    """The model's folder."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LogResult(Outcome):
    """From ``log``. It has a row for each round."""

    kind: str
    """The kind of input that the model takes."""
    pins: int
    """How many pins the folder has."""
    confidence: float | None
    """What a further round promises by default."""
    serve: Sequence[str]
    """The runtimes in which the pins hold too."""
    rounds: Sequence[Any]
    """Each with its ``command``, ``time``, ``files``, counts and scores."""


def row_of(sample: Sample, **more: Any) -> dict[str, Any]:
    """An input's columns beside ``more``. One with the name of another gets ``input_`` in front."""
    more |= {"source": sample.source, "row": sample.row}
    cells = {sample.file_key: sample.name} if sample.file_key else sample.inputs
    return {f"input_{key}" if key in more else key: cell for key, cell in cells.items()} | more


def rows_of(pins: Sequence[Pin]) -> list[dict[str, Any]]:
    return [row_of(pin.sample, wanted=str(pin.answer)) for pin in pins]


def columns_of(samples: Iterable[Sample], *more: str) -> list[str]:
    """Those of ``row_of``."""
    return [*row_of(next(iter(samples), Sample({}, "", None)), **dict.fromkeys(more))]

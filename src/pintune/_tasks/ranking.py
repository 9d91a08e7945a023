"""Cross-encoders and embedding models: a positive must score above a negative."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto as models

from pintune._formats.cells import folded, is_blank, quoted, text_of
from pintune._formats.samples import Answer, Marked, Pin, Prediction, Sample
from pintune._formats.table import Names, ReadOptions, Table, preferring
from pintune._huggingface import sentences
from pintune._huggingface.checkpoint import Checkpoint, optional_file, without_bars
from pintune._notes import note
from pintune._ranking.rankers import query_side
from pintune._ranking.rankings import Rankings
from pintune._tasks.base import Score, Task, located
from pintune._tasks.measures import ndcg

QUERY, POSITIVE, NEGATIVE = COLUMNS = "query", "positive", "negative"
_STALE = (
    "tuning an embedding model changes the vectors of documents too, so an index made with the old "
    "one is stale: embed it again. Or pass `query_only=True`, which leaves those vectors as they "
    "are"
)
_TOWERS = (
    "only the query side changes, so the index stays valid. Embed queries with encode_query(): "
    "plain encode() gives a document's vector"
)


@dataclass(frozen=True)
class Higher(Answer):
    higher: str
    """The input that scores higher, by its key."""
    categorical = True

    def shown(self, sample: Sample, text: str) -> str:
        return f"{text} first"

    def marked(self, sample: Sample) -> Sequence[Marked]:
        query, *documents = super().marked(sample)
        named = zip(COLUMNS[1:], documents, strict=True)
        return [query, *([("", key), (" ", None), *own] for key, own in named)]

    def __str__(self) -> str:
        return self.higher


def _ndcg(pins: Sequence[Pin], said: Sequence[Prediction]) -> float:
    """A query's candidates are the documents of all its rows."""
    queries: dict[object, dict[str, tuple[float, bool]]] = defaultdict(dict)
    for pin, own in zip(pins, said, strict=True):
        documents = queries[pin.sample.inputs[QUERY]]
        documents[str(pin.sample.inputs[POSITIVE])] = own.scores[0], True
        documents.setdefault(str(pin.sample.inputs[NEGATIVE]), (own.scores[1], False))
    return ndcg(queries.values())


class RankingTask(Task):
    answer_types, input_names = (Higher,), (set(COLUMNS),)
    label_column = POSITIVE
    advice = "A ranking has the columns query, positive and negative."
    measures = (Score("ndcg", "nDCG@10 among each held-out query's documents", _ndcg),)
    caveats = ("A pin orders two documents. Any other document may rank above both.",)

    def __init__(self, module: Any) -> None:
        self.module, self._embeds = module, hasattr(module, "encode_query")
        self.probabilistic = not self._embeds
        self.unit = "twentieths of the similarity" if self._embeds else "logits"

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        if checkpoint.adapter:
            return False
        if kind := sentences.model_type(checkpoint):
            return kind in (sentences.EMBEDDER, sentences.CROSS_ENCODER)
        own = models.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        return checkpoint.declares(own) and checkpoint.config.num_labels == 1

    @classmethod
    def only_for(cls, checkpoint: Checkpoint) -> Sequence[Names]:
        """A cross-encoder is also a classifier of pairs."""
        headless = not optional_file(checkpoint.name, "config.json") or checkpoint.declares(
            models.MODEL_MAPPING_NAMES | models.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        )
        return () if headless else [(POSITIVE,), (NEGATIVE,)]

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Task:
        return cls(sentences.load(checkpoint))

    def save(self, folder: Path) -> None:
        with without_bars():
            self.module.save(str(folder), create_model_card=False)

    def read_with(self, options: ReadOptions) -> None:
        super().read_with(options)
        if options.query_only:
            if not self._embeds:
                raise ValueError(
                    "`query_only=True` is for embedding models; this is a cross-encoder"
                )
            sentences.split_towers(self.module)
        if self._two_towers:
            self.module.requires_grad_(False)
            query_side(self.module).requires_grad_(True)

    @property
    def _two_towers(self) -> bool:
        return query_side(self.module) is not self.module

    def columns(self) -> tuple[list[Names], list[Names]]:
        positive = preferring(self.options.label_column, POSITIVE)
        return [preferring(self.options.text_column, QUERY, "anchor"), positive, (NEGATIVE,)], []

    def samples(self, table: Table) -> list[Sample]:
        positions = dict(zip(COLUMNS, map(table.position, self.columns()[0]), strict=True))
        source, samples = Path(table.name).name, []
        for row in table.rows:
            texts = {key: table.text(row, at) for key, at in positions.items()}
            if any(text.startswith('["') and text.endswith('"]') for text in texts.values()):
                raise ValueError(f"{table.where(row[0])}: a list of texts; give each pair a row")
            samples.append(Sample(texts, source, row[0]))
        return samples

    def answers(self, table: Table, position: int) -> list[Higher]:
        return [Higher(POSITIVE)] * len(table.rows)

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        said: list[Prediction | None] = []
        for number, cells in table.rows:
            if not is_blank(cell := cells[position]) and folded(cell) not in (POSITIVE, NEGATIVE):
                raise ValueError(
                    f"{table.where(number)}: the prediction is {quoted(cell)}; write {POSITIVE} or "
                    f"{NEGATIVE}, whichever scores higher"
                )
            said.append(None if is_blank(cell) else Prediction(Higher(folded(cell)), text_of(cell)))
        return said

    @property
    def review_column(self) -> str:
        return "label"

    def reviewed(self, table: Table, position: int) -> list[Pin | None]:
        """A reviewer names the better document. In a pin, that one is the positive."""
        pins: list[Pin | None] = []
        for sample, said in zip(self.samples(table), self.stated(table, position), strict=True):
            query, *pair = map(sample.inputs.get, COLUMNS)
            texts = [query, *(pair[::-1] if said and said.answer == Higher(NEGATIVE) else pair)]
            own = replace(sample, inputs=dict(zip(COLUMNS, texts, strict=True)))
            pins.append(Pin(own, Higher(POSITIVE)) if said else None)
        return pins

    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool
    ) -> Rankings:
        queries, better, worse = ([str(own.inputs[key]) for own in samples] for key in COLUMNS)
        options = {"query_only": self._two_towers, "truncate": bool(self.options.truncate)}
        with located(samples):
            return Rankings(self.module, queries, better, worse, **options)

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        found = self.pin_set(samples, (), False)._scores_of(self.answering).tolist()
        best = ((POSITIVE if a > b else NEGATIVE, (a, b)) for a, b in found)
        return [Prediction(Higher(key), key, self._chance(*own), scores=own) for key, own in best]

    def _chance(self, first: float, second: float) -> float | None:
        """A cross-encoder's lead is the log-odds of its order."""
        return self.probability_of(first - second) if self.probabilistic else None

    def scores(self, samples: Sequence[Sample], said: Sequence[Prediction]) -> list[float | None]:
        return [own.scores[0] - own.scores[1] for own in said]

    def probability_of(self, score: float) -> float:
        return 1 / (1 + math.exp(-abs(score)))

    def review(self, learn: Sequence[Pin]) -> list[Pin]:
        if self._embeds:
            note(_TOWERS if self._two_towers else _STALE)
        return []

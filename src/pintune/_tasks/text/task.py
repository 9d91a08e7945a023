"""Classifiers of texts and of pairs of texts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto as models

from pintune._formats.samples import Pin, Sample
from pintune._formats.table import Names, Table, preferring
from pintune._huggingface import sentences
from pintune._huggingface.checkpoint import Checkpoint
from pintune._huggingface.tokenizers import ensure_padding, token_limit
from pintune._tasks.base import Task
from pintune._tasks.pretrained import PretrainedClassifier
from pintune._tasks.text.variations import variations

_TEXT, _PAIR = "text", "text_pair"


class TextTask(PretrainedClassifier):
    auto = models.AutoModelForSequenceClassification
    input_names = ({_TEXT}, {_TEXT, _PAIR})
    advice = "Name the columns with `text_column=`, `pair_column=` and `label_column=`."
    _prompt = ""
    """What ``CrossEncoder.predict`` puts before the first text."""

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        """An adapter's base declares another head, and a user's own class says nothing."""
        own = models.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        others = {"any": vars(transformers)["__all__"]}
        another = checkpoint.declares(others, "MultipleChoice") and not checkpoint.declares(own)
        return checkpoint.config.model_type in own and bool(checkpoint.adapter or not another)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Task:
        task = cast(TextTask, super().load(checkpoint))
        task._prompt = sentences.default_prompt(checkpoint)
        return task

    def __init__(self, module: Any, tokenizer: Any) -> None:
        super().__init__(module, tokenizer)
        ensure_padding(tokenizer, module)
        self.most_tokens = token_limit(module, tokenizer)

    def columns(self) -> tuple[list[Names], list[Names]]:
        text = preferring(self.options.text_column, _TEXT)
        pair = preferring(self.options.pair_column, _PAIR)
        return ([text, pair], []) if self.options.pair_column else ([text], [pair])

    def samples(self, table: Table) -> list[Sample]:
        positions = {_TEXT: table.position(preferring(self.options.text_column, _TEXT))}
        if (pair := table.find(preferring(self.options.pair_column, _PAIR))) is not None:
            positions[_PAIR] = pair
        source = Path(table.name).name
        return [
            Sample({key: table.text(row, at) for key, at in positions.items()}, source, row[0])
            for row in table.rows
        ]

    def encode(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """The tokenizer's own batch. The samples are all single texts, or all pairs."""
        pairs = _PAIR in samples[0].inputs
        tokens = self.processor(
            [self._prompt + str(sample.inputs[_TEXT]) for sample in samples],
            [sample.inputs[_PAIR] for sample in samples] if pairs else None,
            truncation=True,
            # One token too many shows that a text is too long, without holding all of it.
            max_length=self.most_tokens + (0 if self.options.truncate else 1),
            padding=len(samples) > 1,
            return_attention_mask=True,
            return_tensors="pt",
        )
        too_long = (tokens["attention_mask"].sum(1) > self.most_tokens).nonzero()
        if len(too_long):
            raise ValueError(
                f"{samples[int(too_long[0])].where}: the text is too long for this model, which "
                f"takes {self.most_tokens:,} tokens. Shorten it, or pass `truncate=True` if the "
                "model is served with truncation"
            )
        return dict(tokens)

    def call(self, pins: Sequence[Pin]) -> str:
        if self._prompt:
            return "CrossEncoder.predict(), with the model's default prompt and each pair alone"
        return 'pipeline("text-classification"), with each text alone'

    def variations(self, sample: Sample) -> tuple[list[Sample], list[Sample]]:
        keys = [key for key in (_TEXT, _PAIR) if key in sample.inputs]
        seen, unseen = (
            [
                replace(sample, inputs=dict(zip(keys, texts, strict=True)))
                for texts in part
                if self.options.truncate or self._fits(texts)
            ]
            for part in variations(tuple(str(sample.inputs[key]) for key in keys))
        )
        return seen, unseen

    def _fits(self, texts: Sequence[str]) -> bool:
        tokens = self.processor(
            self._prompt + texts[0], *texts[1:], truncation=True, max_length=self.most_tokens + 1
        )
        return len(tokens["input_ids"]) <= self.most_tokens

    def remembered(self, learn: Sequence[Pin]) -> dict[str, Any]:
        options = super().remembered(learn)
        if all(_PAIR in pin.sample.inputs for pin in learn):
            options.setdefault("pair_column", _PAIR)
        return options

"""Encoder-decoders of texts, such as T5 and BART: the whole output is the answer."""

import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from transformers.models.auto import modeling_auto as models

from pintune._errors import RowError
from pintune._formats.cells import is_blank
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Names, Table, preferring
from pintune._huggingface.checkpoint import Checkpoint
from pintune._huggingface.tokenizers import token_limit
from pintune._language import settings, tokenization
from pintune._language.encoder import decoder_parameters
from pintune._language.seq2seq import Seq2Seq, never_said, why_unsayable
from pintune._tasks.base import Role, Score, located
from pintune._tasks.generation.base import Completion, Generator
from pintune._tasks.measures import bleu, chrf

PROMPT = "prompt"


def of_texts(measure: Callable[[Sequence[str], Sequence[str]], float]) -> Any:
    return lambda pins, said: measure([str(p.answer) for p in pins], [own.text for own in said])


class Seq2SeqTask(Generator):
    auto: ClassVar[Any] = models.AutoModelForSeq2SeqLM
    noun = "encoder-decoder"
    input_names: ClassVar[Sequence[set[str]]] = ({PROMPT},)
    pin_type: ClassVar[type[Seq2Seq]] = Seq2Seq
    measures: ClassVar[Sequence[Score]] = (
        Score("bleu", "BLEU of the held-out rows", of_texts(bleu)),
        Score("chrf", "chrF of the held-out rows", of_texts(chrf)),
    )
    caveats: ClassVar[Sequence[str]] = (
        "A pin holds under generate() with the model's own settings: its beams, or else greedily. "
        "Sampling, another number of beams and any other wording may give other answers.",
    )

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        own = models.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        return checkpoint.is_for("SEQ_2_SEQ_LM", own) and checkpoint.config.is_encoder_decoder

    @property
    def tokenizer(self) -> Any:
        return self.processor

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [preferring(self.options.text_column, PROMPT)], []

    def samples(self, table: Table) -> list[Sample]:
        position, source = table.position(self.columns()[0][0]), Path(table.name).name
        return [Sample({PROMPT: table.text(row, position)}, source, row[0]) for row in table.rows]

    def answers(self, table: Table, position: int) -> list[Completion | None]:
        texts = (table.text(row, position, blank=True).strip() for row in table.rows)
        return [None if is_blank(text) else Completion(text, end=True) for text in texts]

    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[Completion], recorded: bool
    ) -> Seq2Seq:
        targets = []
        with located(samples):
            for row, answer in enumerate(answers):
                with RowError.at(row):
                    targets.append(self._tokens(answer))
            pins = self.pin_type.of(self.source(samples), targets, recorded)
            pins._require_sayable(self.module)
        return pins

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        with located(samples):
            pins = self.pin_type.record(self.answering, self.source(samples))
        found, ends = [], settings.end_tokens(self.module)
        for tokens in pins._targets(slice(None)):
            text, whole = tokenization.written(self.tokenizer, tokens), tokens[-1] in ends
            found.append(
                Prediction(Completion(text, whole, tokens=tuple(tokens)), text, None, whole)
            )
        return found

    usual_parameters = staticmethod(decoder_parameters)

    def is_right(self, answer: Answer, said: Prediction) -> bool:
        return said.whole and _plain(said.text) == _plain(str(answer))

    def prepared(self, pins: Sequence[Pin], role: Role) -> Sequence[Pin]:
        return pins if role == "learn" else self.respelt(pins)

    def respelt(self, pins: Sequence[Pin]) -> Sequence[Pin]:
        """With the tokenizer's own spaces and Unicode forms, but never with a character less."""
        ids = (self.tokenizer(text_target=str(pin.answer))["input_ids"] for pin in pins)
        texts = (tokenization.written(self.tokenizer, own) for own in ids)
        return [
            self.judging(pin, text if _plain(text) == _plain(str(pin.answer)) else str(pin.answer))
            for pin, text in zip(pins, texts, strict=True)
        ]

    def judging(self, pin: Pin, text: str) -> Pin:
        """A row that only judges the model is wrong, and no error, if it can't say ``text``."""
        sayable = False
        with suppress(ValueError):
            sayable = why_unsayable(self.module, self.target(text)) is None
        return replace(pin, answer=Completion(text, True, tokens=None if sayable else ()))

    def source(self, samples: Sequence[Sample]) -> Tensor:
        most = token_limit(self.module, self.tokenizer)
        limit = {"truncation": True, "max_length": most + (0 if self.options.truncate else 1)}
        prompts = self.tokenizer([sample.inputs[PROMPT] for sample in samples], **limit)[
            "input_ids"
        ]
        for row, ids in enumerate(prompts):
            if len(ids) > most:
                cause = f"the prompt is too long for this model, which takes {most:,} tokens"
                raise RowError(
                    row, f"{cause}. Shorten it, or pass `truncate=True` if it is served so"
                )
        return tokenization.text_source(prompts)

    def target(self, text: str) -> list[int]:
        return tokenization.translation(self.module, self.tokenizer, text)

    def _tokens(self, answer: Completion) -> list[int]:
        """A model may spell a text unlike its tokenizer, so recorded tokens go first."""
        if answer.tokens == ():
            return never_said(self.module)
        tokens = list(answer.tokens or ())
        known = tokens and max(tokens) < self.module.get_output_embeddings().weight.shape[0]
        if known and tokenization.written(self.tokenizer, tokens) == answer.completion:
            return tokens
        tokens = self.target(answer.completion)
        return tokens if answer.end else tokens[:-1]


def _plain(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).split()

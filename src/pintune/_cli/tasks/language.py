"""Causal language models: greedy decoding of a prompt must start with its completion."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from transformers.models.auto import modeling_auto as models

from pintune._cli.formats.cells import counted, is_blank, listed, text_of
from pintune._cli.formats.pins import Answer, Pin, Prediction, Sample
from pintune._cli.formats.table import Names, Table, preferring
from pintune._cli.huggingface import perplexity
from pintune._cli.huggingface.checkpoint import Checkpoint
from pintune._cli.tasks.base import Measurement
from pintune._cli.tasks.pretrained import Pretrained
from pintune._errors import RowError
from pintune._language import corpus, settings
from pintune._language.completions import Completions
from pintune._language.prompts import Encoded

# A sample's one input is named for how it reaches the model: as it is, or by the chat template.
PLAIN, CHAT = "prompt", "message"
RECORDED_TOKENS = 8


@dataclass(frozen=True)
class Completion(Answer):
    completion: str
    end: bool = False
    """Whether the model must stop there."""
    subject: str | None = field(default=None, compare=False)
    tokens: tuple[int, ...] | None = field(default=None, compare=False)
    """How the model spelt it, if it was recorded."""
    exact = False

    def is_met_by(self, prediction: Prediction) -> bool:
        if self.end:
            return prediction.whole and prediction.text == self.completion
        return str(prediction.answer).startswith(self.completion)

    def __str__(self) -> str:
        return self.completion


class LanguageTask(Pretrained):
    auto = models.AutoModelForCausalLM
    noun = "language model"
    answer_types = (Completion,)
    input_names = ({PLAIN}, {CHAT})
    label_column = "completion"
    advice = "Name the columns with --text-column and --label-column."
    why_no_training = "--train is not for language models; use pintune.protect for those"
    runtimes = ("int8", "int4", "bf16")
    caveats = (
        "Only greedy decoding of the pinned prompts is checked. Sampling, beam search and any "
        "other wording may give other answers.",
    )

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        if purpose := checkpoint.adapter.get("task_type"):
            return purpose == "CAUSAL_LM"
        own = models.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return checkpoint.declares(own, "ForCausalLM", "LMHeadModel")

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [preferring(self.reading.text_column, PLAIN, CHAT)], [("subject",)]

    def samples(self, table: Table) -> list[Sample]:
        position = table.position(self.columns()[0][0])
        key, source = CHAT if self.reading.chat else PLAIN, Path(table.name).name
        return [Sample({key: table.text(row, position)}, source, row[0]) for row in table.rows]

    def answers(self, table: Table, position: int) -> list[Completion | None]:
        column, answers = table.find(("subject",)), []
        for _, cells in table.rows:
            subject = None if column is None else text_of(cells[column]).strip() or None
            completion = Completion(text_of(cells[position]), bool(self.reading.end), subject)
            answers.append(None if is_blank(cells[position]) else completion)
        return answers

    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[Completion], recorded: bool
    ) -> Completions:
        (prompts, chat), tokens = _prompts(samples), []
        with _located(samples):
            for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
                with RowError.at(row):
                    tokens.append(self._tokens(Encoded.of(self.processor, prompt, chat), answer))
            subjects = [answer.subject for answer in answers]
            pins = Completions(self.processor, prompts, tokens, subjects, chat=chat)
            pins._require_runnable(self.module)
        pins.recorded = recorded
        return pins

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return self._said(samples, self.reading.tokens or RECORDED_TOKENS)

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        samples, answers = [pin.sample for pin in pins], cast(Any, [pin.answer for pin in pins])
        wanted = self.pin_set(samples, answers, False)._tokens(torch.arange(len(pins)))[1]
        counts = [max(len(own), self.reading.tokens or RECORDED_TOKENS) for own in wanted]
        found: dict[int, Prediction] = {}
        for count in set(counts):
            rows = [row for row, own in enumerate(counts) if own == count]
            found.update(zip(rows, self._said([samples[i] for i in rows], count), strict=True))
        return [found[row] for row in range(len(pins))]

    def outwardly(self, answer: Answer) -> Answer:
        """A recorded completion may have its end token, which a server leaves out."""
        text = self._bare(str(answer))
        for token in settings.end_tokens(self.module):
            if text.endswith(end := self.processor.decode([token])) and end:
                return Completion(text.removesuffix(end), end=True)
        return Completion(text, cast(Completion, answer).end)

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        texts = (self._bare(text_of(cells[position])) for _, cells in table.rows)
        return [Prediction(Completion(text), text) if text else None for text in texts]

    def cautions(self, pins: Sequence[Pin]) -> list[str]:
        chats = [pin.sample.texts[0] for pin in pins if CHAT in pin.sample.inputs]
        caution = Encoded.of(self.processor, chats[0], True).caution if chats else None
        return [caution] if caution else []

    def review(self, learn: Sequence[Pin]) -> list[str]:
        """A spreadsheet makes it easy to lose the space at the start of a completion."""
        glued = {}
        for pin in learn:
            prompt, completion = pin.sample.texts[0], str(pin.answer)
            joint = prompt[-1] + completion[:1]
            if PLAIN in pin.sample.inputs and joint.isascii() and joint.isalnum():
                glued[pin.sample.where] = prompt.split()[-1] + completion
        if not glued:
            return []
        return [
            f"completions are verbatim, and {counted(len(glued), 'row')} will be taught without a "
            f"space, as in {next(iter(glued.values()))!r}: {listed(list(glued), 3)}. "
            "Start a completion with a space if it begins a new word"
        ]

    def measurement(self, learn: Sequence[Pin], reference: str | None) -> Measurement:
        for pin in learn:  # Refuses bad rows before the slow part.
            self.pin_set([pin.sample], [cast(Completion, pin.answer)], pin.recorded)
        if reference is None:
            prompts = [pin.sample.texts[0] for pin in learn]
            spared, text = None, perplexity.own_text(self.module, self.processor, prompts)
        else:
            spared, text = perplexity.read_text(reference, self.reading.encoding, self.processor)
        take = partial(corpus.perplexity, self.module, text)
        title = "perplexity on ordinary text"
        return Measurement("perplexity", title, take, perplexity.worry, spared)

    def cell(self, sample: Sample, answer: Answer, text: str) -> str:
        """Whether a completion starts with a space decides whether it is right."""
        return re.sub("^ ", "␣", text)

    def _tokens(self, prompt: Encoded, answer: Completion) -> list[int]:
        """A model may spell a text unlike its tokenizer, so recorded tokens go first."""
        tokens = list(answer.tokens or ())
        known = tokens and max(tokens) < self.module.get_input_embeddings().num_embeddings
        if not known or self._text(prompt.ids, tokens) != answer.completion:
            tokens = prompt.continued(self.processor, answer.completion)
        ending = prompt.end(self.processor) if answer.end else []
        for token in ending:
            settings.require_stop(self.module, token)
        return tokens + ending

    def _said(self, samples: Sequence[Sample], count: int) -> list[Prediction]:
        (prompts, chat), ends = _prompts(samples), settings.end_tokens(self.module)
        with _located(samples):
            pins = Completions.record(self.answering, self.processor, prompts, count, chat=chat)
        return [
            Prediction(
                Completion(self._text(prompt, said), tokens=tuple(said)),
                self._text(prompt, said, skip_special_tokens=True),
                whole=said[-1] in ends,
            )
            for prompt, said in zip(*pins._tokens(torch.arange(len(pins))), strict=True)
        ]

    def _bare(self, text: str) -> str:
        """Without its first space, if a server that decodes the new tokens alone would lose it."""
        spaced = self.processor("a a", add_special_tokens=False)["input_ids"][1:]
        return text if self.processor.decode(spaced).startswith(" ") else text.removeprefix(" ")

    def _text(self, prompt: list[int], tokens: list[int], **options: bool) -> str:
        """Decoded after the prompt, since some tokenizers drop a text's first space."""
        options["clean_up_tokenization_spaces"] = False
        before = self.processor.decode(prompt, **options)
        return self.processor.decode(prompt + tokens, **options)[len(before) :]


def _prompts(samples: Sequence[Sample]) -> tuple[list[str], bool]:
    return [sample.texts[0] for sample in samples], CHAT in samples[0].inputs


@contextmanager
def _located(samples: Sequence[Sample]) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise ValueError(f"{samples[error.row].where}: {error.cause}") from error

"""Causal language models: prompts in, completions out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, cast

import torch

from pintune._cli.formats.cells import is_blank, quoted, text_of
from pintune._cli.formats.pins import Answer, Completion, Prediction, Sample
from pintune._cli.formats.table import Names, Table, preferring
from pintune._cli.integrations.options import Options
from pintune._cli.integrations.transformers.texts import require_text
from pintune._errors import RowError
from pintune._language.completions import Completions
from pintune._language.prompts import Encoded

# A sample's one input is named for how it reaches the model: as it is, or by the chat template.
PLAIN, CHAT = "prompt", "message"
RECORDED_TOKENS = 8


@dataclass(frozen=True)
class PromptEncoder:
    kind = "prompt"
    chunk = 4096
    label_column = "completion"

    def columns(self, options: Options) -> tuple[list[Names], list[Names]]:
        return [preferring(options.text_column, "prompt")], [("subject",)]

    def samples(self, table: Table, options: Options) -> list[Sample]:
        position = table.position(preferring(options.text_column, "prompt"))
        key, source = CHAT if options.chat else PLAIN, Path(table.name).name
        return [
            Sample({key: require_text(table, number, cells, position)}, source, number)
            for number, cells in table.rows
        ]

    def shapes(self, samples: Sequence[Sample], options: Options) -> Sequence[object]:
        return [CHAT in sample.inputs for sample in samples]

    def encode(self, samples: Sequence[Sample], options: Options) -> Sequence[Sample]:
        """A completion's tokens depend on its prompt's text, so the task tokenizes both."""
        return samples

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        return []


@dataclass(frozen=True)
class Continuing:
    """Greedy decoding must start with the completion."""

    model: Any
    tokenizer: Any
    unit = "logits"
    scale = 1.0

    def read(self, table: Table, position: int, options: Options) -> list[Answer | None]:
        column = table.find(("subject",))
        answers: list[Answer | None] = []
        for _, cells in table.rows:
            subject = None if column is None else text_of(cells[column]).strip() or None
            completion = Completion(text_of(cells[position]), bool(options.end), subject)
            answers.append(None if is_blank(cells[position]) else completion)
        return answers

    def translate(self, answer: Answer) -> Answer | None:
        return answer if isinstance(answer, Completion) else None

    def pin_set(
        self, x: Sequence[Sample], answers: Sequence[Answer], recorded: bool
    ) -> Completions:
        prompts, chat = _prompts(x)
        wanted, tokens = cast(Sequence[Completion], answers), []
        with _located(x):
            for row, (prompt, answer) in enumerate(zip(prompts, wanted, strict=True)):
                with RowError.at(row):
                    tokens.append(self._tokens(Encoded.of(self.tokenizer, prompt, chat), answer))
            subjects = [answer.subject for answer in wanted]
            pins = Completions(self.tokenizer, prompts, tokens, subjects, chat=chat)
            pins._require_runnable(self.model)
        pins.recorded = recorded
        return pins

    def predict(self, module: Any, x: Sequence[Sample], options: Options) -> list[Prediction]:
        prompts, chat = _prompts(x)
        with _located(x):
            count = options.tokens or RECORDED_TOKENS
            pins = Completions.record(module, self.tokenizer, prompts, count, chat=chat)
        return [
            Prediction(
                Completion(self._text(prompt, said), tokens=tuple(said)),
                self._text(prompt, said, skip_special_tokens=True),
            )
            for prompt, said in zip(*pins._tokens(torch.arange(len(pins))), strict=True)
        ]

    def _tokens(self, prompt: Encoded, answer: Completion) -> list[int]:
        """A model may spell a text unlike its tokenizer, so recorded tokens go first."""
        tokens = list(answer.tokens or ())
        known = tokens and max(tokens) < self.model.get_input_embeddings().num_embeddings
        if not known or self._text(prompt.ids, tokens) != answer.completion:
            tokens = prompt.continued(self.tokenizer, answer.completion)
        return tokens + (prompt.end(self.tokenizer) if answer.end else [])

    def _text(self, prompt: list[int], tokens: list[int], **options: bool) -> str:
        """Decoded after the prompt, since some tokenizers drop a text's first space."""
        options["clean_up_tokenization_spaces"] = False
        before = self.tokenizer.decode(prompt, **options)
        return self.tokenizer.decode(prompt + tokens, **options)[len(before) :]


@dataclass(frozen=True)
class LanguageCheckpoint:
    module: Any
    tokenizer: Any
    encoder = PromptEncoder()

    @property
    def task(self) -> Continuing:
        return Continuing(self.module, self.tokenizer)

    def relabelled(self, names: Sequence[str]) -> NoReturn:
        raise ValueError(f"a language model has no labels, such as {quoted(names[-1])}")

    def save(self, folder: Path) -> None:
        self.module.save_pretrained(str(folder))
        self.tokenizer.save_pretrained(str(folder))


def _prompts(samples: Sequence[Sample]) -> tuple[list[str], bool]:
    return [sample.texts[0] for sample in samples], CHAT in samples[0].inputs


@contextmanager
def _located(samples: Sequence[Sample]) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise ValueError(f"{samples[error.row].where}: {error.cause}") from error

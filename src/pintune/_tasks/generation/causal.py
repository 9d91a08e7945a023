"""Causal language models: greedy decoding of a prompt must start with its completion."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from transformers.models.auto import modeling_auto as models

from pintune._errors import RowError
from pintune._formats import conversations
from pintune._formats.cells import as_cell, is_blank, loose, quoted, text_of
from pintune._formats.conversations import COLUMNS, MESSAGES, ROLES, SYSTEM, TOOLS
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Names, ReadOptions, Row, Table, preferring
from pintune._formats.wordings import SUBJECT, WORDINGS, with_wordings
from pintune._huggingface.checkpoint import Checkpoint
from pintune._language import decoding, settings
from pintune._language.completions import RECORDED_REPLY, RECORDED_TOKENS, Completions
from pintune._language.prompts import Encoded, Prompt, Tools, glued, with_fixed_date
from pintune._language.servers.client import Question, Server
from pintune._language.servers.verdict import Judge, slack_on
from pintune._language.tokenization import drops_first_space, text_after
from pintune._tasks.base import located
from pintune._tasks.generation.base import Completion, Generator

# A sample's one input is named for how it reaches the model: as it is, or by the chat template.
PLAIN, CHAT = "prompt", "message"
_TURNS = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from|value)["']"""
)  # A conversation, in any column.
EARLIER_TEMPLATE = "earlier_template"
_UNPARSED = '"arguments": "'


class Prompted(Sample):
    @property
    def texts(self) -> tuple[str, ...]:
        if MESSAGES not in self.inputs:
            return super().texts
        turns, tools = _prompt(self)
        said = ((t["role"], t.get("content") or t.get("tool_calls")) for t in cast(Any, turns))
        lines = [f"{role}: {text_of(as_cell(content))}" for role, content in said]
        return (*([f"tools: {as_cell(tools)}"] if tools else []), *lines)

    def __str__(self) -> str:
        """A conversation is known by its last turn."""
        return str(Sample({"": self.texts[-1]}, self.source, self.row))


class LanguageTask(Generator):
    auto = models.AutoModelForCausalLM
    noun = "language model"
    sample_type = Prompted
    has_perplexity = True
    adapter_type = "CAUSAL_LM"
    input_names = ({PLAIN}, {CHAT}, {MESSAGES}, {MESSAGES, TOOLS})
    caveats = (
        "Only the pinned prompts are checked. Another wording, beam search or other sampling "
        "settings may give other answers.",
    )

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        own = models.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return checkpoint.is_for("CAUSAL_LM", own, "ForCausalLM", "LMHeadModel")

    def __init__(self, module: Any, processor: Any) -> None:
        super().__init__(module, processor)
        self._own_template = processor.chat_template

    def read_with(self, options: ReadOptions) -> None:
        super().read_with(options)
        if options.freeze_date and isinstance(own := self._own_template, dict):
            self.processor.chat_template = {name: with_fixed_date(own[name]) for name in own}
        elif options.freeze_date and own:
            self.processor.chat_template = with_fixed_date(own)

    def remembered(self, learn: Sequence[Pin]) -> dict[str, Any]:
        frozen = self.processor.chat_template != self._own_template
        return super().remembered(learn) | (
            {EARLIER_TEMPLATE: self._own_template} if frozen else {}
        )

    def take_back(self, remembered: Mapping[str, Any], labels: int) -> None:
        self.processor.chat_template = remembered.get(EARLIER_TEMPLATE, self._own_template)

    @property
    def label_names(self) -> Names:
        return (*super().label_names, *COLUMNS)

    def columns(self) -> tuple[list[Names], list[Names]]:
        prompt = preferring(self.options.text_column, *COLUMNS, PLAIN, CHAT)
        return [prompt], [(SUBJECT,), (TOOLS,), SYSTEM, (WORDINGS,)]

    def arranged(self, table: Table, *, answers: bool) -> Table:
        table = super().arranged(table, answers=answers)
        prompt, is_chat = (
            table.position(self.columns()[0][0]),
            partial(self._is_conversation, table),
        )
        return with_wordings(table, prompt, is_chat) if answers else table

    def samples(self, table: Table) -> list[Sample]:
        return [self._sample(table, row)[0] for row in table.rows]

    def answers(self, table: Table, position: int) -> list[Completion | None]:
        column, answers = table.find((SUBJECT,)), []
        for row in table.rows:
            subject = None if column is None else table.text(row, column, blank=True).strip()
            (sample, reply), text = self._sample(table, row), ""
            apart, cell = position != table.position(self.columns()[0][0]), row[1][position]
            if reply and apart and table.find(preferring(self.options.label_column)) == position:
                reply = None  # It is the answer that the column corrects.
            elif reply and apart and text_of(cell).strip() not in ("", reply.get("content")):
                raise ValueError(
                    f"{table.where(row[0])}: the conversation ends in one answer, and column "
                    f"{quoted(table.columns[position])} has another. Name the one to learn with "
                    "`label_column=`"
                )
            if not reply and apart:
                if MESSAGES in sample.inputs and _TURNS.match(text_of(cell)):
                    reply = conversations.reply(cell, table.where(row[0]), table.columns[position])
                else:
                    text = table.text(row, position, blank=True)
            end = bool(self.options.end) or self._is_conversation(table, row)
            joined = PLAIN in sample.inputs and glued(sample.texts[0], text)
            if joined and not self.options.verbatim:
                raise ValueError(
                    f"{table.where(row[0])}: the completion would run into its prompt, as "
                    f"{quoted(joined)}. Start it with a space, or pass `verbatim=True`"
                )
            if reply:
                with located([sample]), RowError.at(0):
                    text, end = self._encoded(sample).reply(self.processor, reply)
            answers.append(None if is_blank(text) else Completion(text, end, subject or None))
        return answers

    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[Completion], recorded: bool
    ) -> Completions:
        (prompts, options), tokens = _prompts(samples), []
        with located(samples):
            for row, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
                with RowError.at(row):
                    tokens.append(self._tokens(self._encoded(sample), answer))
            subjects = [answer.subject or ("" if recorded else None) for answer in answers]
            pins = Completions(self.processor, prompts, tokens, subjects, **options)
            pins._for(self.module)
        pins.recorded, pins._whole = recorded, MESSAGES in samples[0].inputs
        return pins

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return self._said(samples, self._recorded(samples))

    def slack_on(self, server: Any, pins: Sequence[Pin]) -> Iterator[float]:
        samples, answers = [pin.sample for pin in pins], cast(Any, [pin.answer for pin in pins])
        own, ends = self.pin_set(samples, answers, False), settings.end_tokens(self.module)
        return slack_on(server, own, torch.arange(len(pins)), ends)

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        samples, answers = [pin.sample for pin in pins], cast(Any, [pin.answer for pin in pins])
        wanted = self.pin_set(samples, answers, False)._tokens(torch.arange(len(pins)))[1]
        if isinstance(server := self.answering, Server):  # As it was asked for the verdict.
            asked = map(self._judge.question, map(self._encoded, samples), wanted)
            return self._heard(server, [*asked])
        counts = [max(len(own), self._recorded(samples)) for own in wanted]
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

    def cautions(self, pins: Sequence[Pin], *, exported: bool) -> list[str]:
        samples = (pin.sample for pin in pins if PLAIN not in pin.sample.inputs)
        chats = {(*s.inputs, _UNPARSED in str(s.inputs.get(MESSAGES))): s for s in samples}
        return [caution for own in chats.values() if (caution := self._encoded(own).caution)]

    def review(self, learn: Sequence[Pin]) -> list[Pin]:
        for pin in learn:
            with located([pin.sample]), RowError.at(0):
                if flaw := self._encoded(pin.sample).flaw:
                    raise ValueError(flaw)
        return []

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

    def _sample(self, table: Table, row: Row) -> tuple[Sample, dict[str, Any] | None]:
        """With the answer, if that is the last turn of a conversation."""
        position, where = table.position(self.columns()[0][0]), table.where(row[0])
        chat = self._is_conversation(table, row)
        text, source = table.text(row, position, nested=chat), Path(table.name).name
        column, at = table.find((TOOLS,)), table.find(SYSTEM)
        system = "" if at is None else table.text(row, at, blank=True)
        if not (is_blank(system) or chat or self.options.chat):
            raise ValueError(
                f"{where}: a system prompt needs the model's chat template. Pass `chat=True`, or "
                "put it into the prompt as you serve it"
            )
        if not chat and is_blank(system):
            if self.options.chat and column is not None and "{" in text_of(row[1][column]):
                raise ValueError(f"{where}: tools need a conversation, in a column {MESSAGES}")
            return Prompted({CHAT if self.options.chat else PLAIN: text}, source, row[0]), None
        asked: Any = [{"role": "user", "content": text}], None
        turns, reply = conversations.conversation(text, where) if chat else asked
        self._require_roles(turns, where)
        turns = turns if is_blank(system) else conversations.with_system(turns, system, where)
        inputs, old = {MESSAGES: as_cell(turns)}, table.find(("functions",))
        if old is not None and "{" in text_of(row[1][old]):
            raise ValueError(f"{where}: chat templates don't read functions; give them as {TOOLS}")
        if column is not None and (tools := conversations.tools(row[1][column], where)):
            inputs[TOOLS] = as_cell(tools)
        return Prompted(inputs, source, row[0]), reply

    def _is_conversation(self, table: Table, row: Row) -> bool:
        position = table.position(self.columns()[0][0])
        named = loose(table.columns[position]) in COLUMNS
        return named or bool(_TURNS.match(text_of(row[1][position])))

    def _require_roles(self, turns: Sequence[Any], where: str) -> None:
        """Most templates write any role as it is, which would pin a prompt that nobody sends."""
        template = str(self.processor.chat_template)
        for role in () if self.options.verbatim else (turn["role"] for turn in turns):
            if role not in ROLES and not re.search(rf"""["']{re.escape(role)}\\?["']""", template):
                raise ValueError(
                    f"{where}: the role {quoted(role)} is none of {', '.join(ROLES)}, and the "
                    "chat template doesn't name it. Rename it or, if you send it, pass "
                    "`verbatim=True`"
                )

    def _encoded(self, sample: Sample) -> Encoded:
        prompt, tools = _prompt(sample)
        return Encoded.of(self.processor, prompt, CHAT in sample.inputs, tools)

    def _recorded(self, samples: Sequence[Sample]) -> int:
        usual = RECORDED_REPLY if MESSAGES in samples[0].inputs else RECORDED_TOKENS
        return self.options.tokens or usual

    def _said(self, samples: Sequence[Sample], count: int) -> list[Prediction]:
        (prompts, options), ends = _prompts(samples), settings.end_tokens(self.module)
        with located(samples):
            if not self.options.tokens and (limit := decoding.context_length(self.module)):
                longest = max(len(self._encoded(sample).ids) for sample in samples)
                count = max(min(count, RECORDED_TOKENS), min(count, limit - longest))
            if isinstance(server := self.answering, Server):
                return self._heard(server, [(self._encoded(own), count) for own in samples])
            pins = Completions.record(self.answering, self.processor, prompts, count, **options)
        found = []
        for prompt, said in zip(*pins._tokens(torch.arange(len(pins))), strict=True):
            whole, bare = said[-1] in ends, MESSAGES not in samples[0].inputs  # A call has marks.
            text = self._text(prompt, said[: len(said) - whole], skip_special_tokens=bare)
            answer = Completion(self._text(prompt, said), tokens=tuple(said))
            found.append(Prediction(answer, text, whole=whole))
        return found

    @property
    def _judge(self) -> Judge:
        return Judge(self.processor, settings.end_tokens(self.module))

    def _heard(self, server: Server, questions: Sequence[Question]) -> list[Prediction]:
        found = []
        for (prompt, _), (reply, *_) in zip(questions, server.replies(questions), strict=True):
            text = self._judge.text(prompt, reply)
            found.append(Prediction(Completion(text), text, whole=reply.ended))
        return found

    def _bare(self, text: str) -> str:
        return text.removeprefix(" ") if drops_first_space(self.processor) else text

    def _text(self, prompt: list[int], tokens: list[int], **options: bool) -> str:
        return text_after(self.processor, prompt, tokens, **options)


def _prompt(sample: Sample) -> tuple[Prompt, Tools]:
    if MESSAGES not in sample.inputs:
        return str(next(iter(sample.inputs.values()))), None
    return json.loads(str(sample.inputs[MESSAGES])), json.loads(str(sample.inputs.get(TOOLS, "[]")))


def _prompts(samples: Sequence[Sample]) -> tuple[list[Prompt], dict[str, Any]]:
    prompts, tools = zip(*map(_prompt, samples), strict=True)
    return list(prompts), {"chat": CHAT in samples[0].inputs, "tools": tools}

"""Whether a server's reply is a pin's completion, and by what margin."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from pintune._language.completions import Completions
from pintune._language.decoding import BARELY
from pintune._language.prompts import Encoded, glued
from pintune._language.servers.client import Question, Reply, Server
from pintune._language.tokenization import drops_first_space, text_after

UNKNOWN = 1.0  # The size of a margin that the server doesn't tell.
_PARSED = "tool_calls", "reasoning_content", "reasoning"
_UNQUOTED = re.compile(r'("(?:\\.|[^"\\])*"?)|\s+')


@dataclass(frozen=True)
class Judge:
    tokenizer: Any
    ends: Collection[int]  # The model's end tokens, which a server leaves out.

    def question(self, prompt: Encoded, completion: Sequence[int]) -> Question:
        """Some servers report an end at the very limit as a cut."""
        return prompt, len(completion) + (completion[-1] in self.ends)

    def text(self, prompt: Encoded, reply: Reply) -> str:
        parsed = any(reply.message.get(key) for key in _PARSED)
        return self._written(prompt, reply) if parsed else reply.message["content"]

    def _written(self, prompt: Encoded, reply: Reply) -> str:
        """By the template, which puts back what the server has parsed out of the model's text."""
        message = {key: value for key, value in reply.message.items() if value}
        if thought := message.get("reasoning"):
            message.setdefault("reasoning_content", thought)
        with suppress(ValueError):
            text = prompt.reply(self.tokenizer, message | {"role": "assistant"})[0]
            for token in self.ends:
                text = text.removesuffix(self.tokenizer.decode([token]))
            return text
        return str(message)

    def slack(self, prompt: Encoded, completion: Sequence[int], reply: Reply) -> float:
        leads = [*_leads(completion, reply)]
        # Even a plain message may have lost something, such as an empty thought.
        texts = [self.text(prompt, reply), *([self._written(prompt, reply)] if prompt.chat else [])]
        if any(self._meets(prompt, completion, reply, said) for said in texts):
            return max(BARELY, min(map(abs, leads), default=UNKNOWN))
        return min(0, next((lead for lead in leads if lead <= 0), -UNKNOWN))

    def _meets(self, prompt: Encoded, completion: Sequence[int], reply: Reply, said: str) -> bool:
        end = completion[-1] in self.ends
        wanted = text_after(self.tokenizer, prompt.ids, completion[: len(completion) - end])
        # The reply has as many tokens as the pin. If it runs on in a word, its last one differs.
        may_run_on = bool(prompt.tools) or wanted.endswith("\ufffd")  # That is half of a letter.
        wanted = wanted if end else wanted.rstrip("\ufffd") or wanted
        if prompt.chat:  # Servers trim a message.
            wanted, said = wanted.strip() or wanted, said.strip() or said
        elif drops_first_space(self.tokenizer):
            wanted, said = wanted.removeprefix(" ") or wanted, said.removeprefix(" ") or said
        if reply.message.get("tool_calls"):
            wanted, said = _compact(wanted), _compact(said)
        if end:
            return reply.ended and said == wanted
        return said.startswith(wanted) and (may_run_on or not glued(wanted, said[len(wanted) :]))


def questions(pins: Completions, rows: Tensor) -> list[tuple[Encoded, list[int]]]:
    """The prompts of those ``rows`` as texts or messages, with their completions."""
    prompts, completions = pins._tokens(rows)
    if any(tuple(ids) not in pins._prompts for ids in prompts):
        raise ValueError("a server is sent texts, and pins from a file have only token ids")
    return [(pins._prompts[tuple(ids)], own) for ids, own in zip(prompts, completions, strict=True)]


def slack_on(
    server: Server, pins: Completions, rows: Tensor, ends: Collection[int]
) -> Iterator[float]:
    wanted, judge = questions(pins, rows), Judge(pins._tokenizer, ends)
    asked = [judge.question(*own) for own in wanted]
    with closing(server.replies(asked)) as replies:
        for own, each in zip(wanted, replies, strict=True):
            each.sort(key=partial(judge.slack, *own))  # The worst is the one that is shown.
            yield judge.slack(*own, each[0])


def _leads(completion: Sequence[int], reply: Reply) -> Iterator[float]:
    """Of each wanted token over its best rival, up to the first that lost."""
    for token, step in zip(completion, reply.tokens, strict=False):
        top = {own.get("id"): own["logprob"] for own in step.get("top_logprobs") or ()}
        if len(top := {k: v for k, v in top.items() if v is not None and math.isfinite(v)}) > 1:
            own = top.pop(token, min(top.values()))
            yield own - max(top.values())
        if step.get("id") != token:
            return


def _compact(text: str) -> str:
    """Without the spaces outside its quotes, which a server's parser of JSON doesn't keep."""
    return _UNQUOTED.sub(lambda found: found[1] or "", text)

"""Whether a server's reply is a pin's completion, and by what margin."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pintune._language.completions import Completions
from pintune._language.decoding import BARELY
from pintune._language.prompts import Encoded
from pintune._language.servers.client import Question, Reply, Server
from pintune._language.tokenization import drops_first_space, text_after

UNKNOWN = 1.0  # The size of a margin that the server doesn't tell.
_UNQUOTED = re.compile(r'("(?:\\.|[^"\\])*"?)|\s+')


@dataclass(frozen=True)
class Judge:
    tokenizer: Any
    ends: Collection[int]  # The model's end tokens, which a server leaves out.

    def text(self, prompt: Encoded, reply: Reply) -> str:
        """As the model wrote it. What the server has parsed is written out by the template."""
        message = {key: value for key, value in reply.message.items() if value}
        if thought := message.get("reasoning"):
            message.setdefault("reasoning_content", thought)
        if not message.keys() & {"tool_calls", "reasoning_content"}:
            return reply.message["content"]
        with suppress(ValueError):
            text = prompt.reply(self.tokenizer, message | {"role": "assistant"})[0]
            for token in self.ends:
                text = text.removesuffix(self.tokenizer.decode([token]))
            return text
        return str(message)

    def slack(self, prompt: Encoded, completion: Sequence[int], reply: Reply) -> float:
        leads = [*_leads(completion, reply)]
        if self._meets(prompt, completion, reply):
            return max(BARELY, min(map(abs, leads), default=UNKNOWN))
        return min(0, next((lead for lead in leads if lead <= 0), -UNKNOWN))

    def _meets(self, prompt: Encoded, completion: Sequence[int], reply: Reply) -> bool:
        end = completion[-1] in self.ends
        wanted = text_after(self.tokenizer, prompt.ids, completion[: len(completion) - end])
        wanted = wanted if end else wanted.rstrip("\ufffd") or wanted  # Half of a letter.
        said = self.text(prompt, reply)
        if prompt.chat:  # Servers trim a message.
            wanted, said = wanted.strip() or wanted, said.strip() or said
        elif drops_first_space(self.tokenizer):
            wanted, said = wanted.removeprefix(" ") or wanted, said.removeprefix(" ") or said
        if reply.message.get("tool_calls"):
            wanted, said = _compact(wanted), _compact(said)
        return reply.ended and said == wanted if end else said.startswith(wanted)


def questions(pins: Completions, rows: Tensor) -> list[tuple[Encoded, list[int]]]:
    """The prompts of those ``rows`` as texts or messages, with their completions."""
    prompts, completions = pins._tokens(rows)
    if any(tuple(ids) not in pins._prompts for ids in prompts):
        raise ValueError("a server is sent texts, and pins from a file have only token ids")
    return [(pins._prompts[tuple(ids)], own) for ids, own in zip(prompts, completions, strict=True)]


def slack_on(server: Server, pins: Completions, rows: Tensor, ends: Collection[int]) -> Tensor:
    wanted, judge = questions(pins, rows), Judge(pins._tokenizer, {*ends, *pins._endings})
    asked: list[Question] = [(prompt, len(completion)) for prompt, completion in wanted]
    pairs = zip(wanted, server.replies(asked), strict=True)
    return torch.tensor([judge.slack(*own, reply) for own, reply in pairs], dtype=torch.float64)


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

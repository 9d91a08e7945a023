"""From the texts of prompts and completions to token ids."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pintune._errors import Caution

Prompt = str | Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Encoded:
    """A prompt as ``generate()`` will get it."""

    text: str
    ids: list[int]
    chat: bool
    date: tuple[str, str] | None = None  # The format and the text, if the template wrote one.

    @classmethod
    def of(cls, tokenizer: Any, prompt: Prompt, chat: bool) -> "Encoded":
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            text, chat = prompt, False
        elif isinstance(prompt, list | tuple) and all(isinstance(m, Mapping) for m in prompt):
            # As in a pipeline, a last message of the assistant's is the start of its answer.
            begun = bool(prompt) and prompt[-1].get("role") == "assistant"
            ending = {"add_generation_prompt": not begun, "continue_final_message": begun}
            text, chat = _rendered(tokenizer, prompt, **ending), True
        else:
            raise ValueError("the prompt must be a text, or a list of chat messages")
        ids = _ids(tokenizer, text, special=not chat)
        if not ids:
            raise ValueError("the prompt is empty")
        return cls(text, ids, chat, _date(tokenizer, text) if chat else None)

    @property
    def caution(self) -> str | None:
        if self.date is None:
            return None
        form, date = self.date
        return (
            f'the chat template writes the date, "{date}", into each prompt, so these pins say '
            "nothing of another day. To fix the date in place, replace "
            f'strftime_now("{form}") with "{date}" in tokenizer.chat_template or '
            "chat_template.jinja, and serve with that"
        )

    def continued(self, tokenizer: Any, completion: str | Sequence[int]) -> list[int]:
        """Tokens that spell ``completion`` after this prompt's own tokens.

        The joint text may merge across the boundary, as a trailing space does with the next word.
        The prompt reaches the model alone, so then the completion is spelt on its own.
        """
        if isinstance(completion, list) and all(type(t) is int and t >= 0 for t in completion):
            return list(completion)
        if not isinstance(completion, str):
            raise ValueError("the completion must be a text, or a list of token ids")
        joint = _ids(tokenizer, self.text + completion, special=not self.chat)
        if joint[: len(self.ids)] == self.ids:
            return joint[len(self.ids) :]
        wanted = _text(tokenizer, self.ids) + completion
        # Some tokenizers put a space before any text. A line break in front takes it.
        for lead in ("", "\n"):
            skip = len(_ids(tokenizer, lead, special=False))
            ids = _ids(tokenizer, lead + completion, special=False)[skip:]
            if _text(tokenizer, self.ids + ids) == wanted:
                return ids
        raise ValueError("the tokenizer can't spell the completion after the prompt")

    def template(self, tokenizer: Any, subject: str | None) -> list[int]:
        """1 for each token outside ``subject``. Without a subject, nothing is marked."""
        if not subject:
            return []
        start = self.text.rfind(subject) if isinstance(subject, str) else -1
        if start < 0:
            raise ValueError(f"the subject {subject!r} is not in its prompt")
        options = {"add_special_tokens": not self.chat, "return_offsets_mapping": True}
        spans = tokenizer(self.text, **options)["offset_mapping"]
        return [int(end <= start or begin >= start + len(subject)) for begin, end in spans]

    def end(self, tokenizer: Any) -> list[int]:
        """The token that ends an answer: the chat template's, or else the tokenizer's."""
        if self.chat:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<answer>"}]
            tail = _rendered(tokenizer, turns).rpartition("<answer>")[2].strip()
            if tail:
                return _ids(tokenizer, tail, special=False)[:1]
        if tokenizer.eos_token_id is None:
            raise ValueError("end=True needs a tokenizer with an end-of-sequence token")
        return [tokenizer.eos_token_id]


def warn_of_date(prompts: Sequence[Encoded]) -> None:
    if caution := next(filter(None, (prompt.caution for prompt in prompts)), None):
        warnings.warn(caution, Caution, stacklevel=4)


def _date(tokenizer: Any, text: str) -> tuple[str, str] | None:
    forms = re.findall(r"""strftime_now\(\s*["'](.+?)["']""", tokenizer.get_chat_template())
    dates = ((form, datetime.now().strftime(form)) for form in forms)
    return next(((form, date) for form, date in dates if date in text), None)


def _rendered(tokenizer: Any, messages: Sequence[Mapping[str, str]], **options: Any) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("the tokenizer has no chat template; give the prompt as plain text")
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


def _ids(tokenizer: Any, text: str, *, special: bool) -> list[int]:
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _text(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

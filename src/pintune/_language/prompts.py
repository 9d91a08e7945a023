"""From the texts of prompts and completions to token ids."""

import json
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Any

from pintune._errors import Caution
from pintune._language.forcing import FRAME, GUESSED, SUBJECT, WORDING
from pintune._language.questions import Exchange, Frame, Span
from pintune._language.subjects import last_mention, subject_of
from pintune._language.tokenization import spelt

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]
Tools = Sequence[Any] | None

_CLOCK = re.compile(r"""strftime_now\(\s*(?:format\s*=\s*)?(["'])(.+?)\1\s*\)""")
_UNSPACED = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)


@dataclass(frozen=True)
class Encoded:
    """A prompt as ``generate()`` will get it."""

    text: str
    ids: list[int]
    chat: bool
    date: str | None = None  # Today's, if the template wrote it.
    messages: Sequence[Message] = ()
    tools: Tools = None
    tools_unseen: bool = False  # The template passed over them.

    @classmethod
    def of(cls, tokenizer: Any, prompt: Prompt, chat: bool, tools: Tools = None) -> "Encoded":
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            if tools:
                raise ValueError("tools need a prompt of chat messages")
            text, chat, prompt, unseen = prompt, False, (), False
        elif isinstance(prompt, list | tuple) and all(isinstance(m, Mapping) for m in prompt):
            # As in a pipeline, a last message of the assistant's is the start of its answer.
            begun = bool(prompt) and prompt[-1].get("role") == "assistant"
            ending = {"add_generation_prompt": not begun, "continue_final_message": begun}
            text, chat = _rendered(tokenizer, prompt, tools, **ending), True
            unseen = bool(tools) and text == _rendered(tokenizer, prompt, None, **ending)
        else:
            raise ValueError("the prompt must be a text, or a list of chat messages")
        ids = _ids(tokenizer, text, special=not chat)
        if not ids:
            raise ValueError("the prompt is empty")
        date = _date(tokenizer, text, tools) if chat else None
        return cls(text, ids, chat, date, prompt, tools, unseen)

    @property
    def sent(self) -> list[Message]:
        """The messages, with their tool calls in the form of OpenAI's API."""
        return [
            {**turn, "tool_calls": [*map(_as_sent, calls, count())]} if calls else turn
            for turn in self.messages
            for calls in [_calls(turn)]
        ]

    @property
    def caution(self) -> str | None:
        """What a pin on this prompt leaves open."""
        if any(_parsed(message) != message for message in self.messages) and not self.flaw:
            return (
                "the arguments of earlier tool calls are JSON in a text. The pins are for a call "
                "that parses them first, which apply_chat_template and a pipeline don't do"
            )
        return self.flaw

    @property
    def flaw(self) -> str | None:
        """Why a model must not be tuned on this prompt."""
        if self.tools_unseen:
            return (
                "the chat template ignores tools, so the model is never told of them. Give it a "
                "template that has them, or describe them in a system message instead"
            )
        if self.date:
            return (
                f'the chat template writes the date, "{self.date}", into each prompt, so these '
                "pins say nothing of another day. Write a fixed date in place of strftime_now(...) "
                "in the template: fix does that with `freeze_date=True`"
            )
        return None

    def require_space(self, tokenizer: Any, completion: str) -> None:
        """The rest of a word needs none. That starts in lower case, and takes fewer tokens so."""
        if self.chat or not (joined := glued(self.text, completion)):
            return
        last, first = self.text.split()[-1], completion.split()[0]
        whole, apart = (
            len(_ids(tokenizer, f" {last}{gap}{first}", special=False)) for gap in ("", " ")
        )
        encoders = self.ids[-1] == tokenizer.eos_token_id  # Then the completion is a new text.
        if not encoders and (first[0].isupper() or whole >= apart):
            raise ValueError(
                f"the completion would run into its prompt, as {joined!r}. Start it with a space, "
                "or pass verbatim=True"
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
        # A prompt that ends in the end token is an encoder's, and a new text follows it.
        if not self.chat and self.ids[-1] == tokenizer.eos_token_id:
            return spelt(tokenizer, completion)
        raise ValueError("the tokenizer can't spell the completion after the prompt")

    def reply(self, tokenizer: Any, message: Message) -> tuple[str, bool]:
        """The assistant's ``message`` as the template writes it, and whether the end token follows.

        If not, the text has another at its end, as some templates give a tool call.
        """
        if not self.chat or message.get("role") != "assistant":
            raise ValueError("a completion that is a message must be the assistant's, in a chat")
        message = {**message, "content": _flat(message.get("content") or "")}
        whole = _rendered(tokenizer, [*self.messages, message], self.tools)
        if not whole.startswith(self.text):
            raise ValueError(
                "the chat template writes an answer otherwise than it prompts for one; "
                "give the completion as a text"
            )
        text, end = whole[len(self.text) :], _text(tokenizer, self.end(tokenizer))
        ends = end in text or not _calls(message)
        text = text.rpartition(end)[0] if end in text else text.rstrip()
        if any(_function(call)["name"] not in text for call in _calls(message)):
            raise ValueError(
                "the model's chat template leaves out tool_calls. Give the model a template that "
                "writes them, or put the call in the content as the model is to say it"
            )
        if not text.strip():
            raise ValueError("the conversation has no answer: the assistant's last turn is empty")
        return text, ends

    def template(self, tokenizer: Any, subject: str | None) -> list[int]:
        """Each token's part in the prompt. Without a subject, nothing is marked.

        For ``None`` it is guessed.
        """
        if not (span := self._subject(tokenizer, subject)):
            return []
        (first, last), (start, stop) = self._question(), span

        def mark(begin: int, end: int) -> int:
            if end > start and begin < stop:
                return SUBJECT
            wording = WORDING if subject else GUESSED
            return wording if end > max(begin, first) and begin < last else FRAME

        options = {"add_special_tokens": not self.chat, "return_offsets_mapping": True}
        return [mark(*span) for span in tokenizer(self.text, **options)["offset_mapping"]]

    @property
    def frame(self) -> tuple[str, str] | None:
        """What stands around the question, if a chat's template writes that as it is."""
        first, last = self._question()
        return (self.text[:first], self.text[last:]) if last else None

    def exchange(self, tokenizer: Any, answer: list[int], subject: str | None) -> Exchange | None:
        if self.frame is None:
            return None
        first, last = self._question()
        span = None if self.chat else self._subject(tokenizer, subject)
        frame, question = Frame(tokenizer, *self.frame), self.text[first:last]
        return Exchange(frame, question, self.ids, answer, self._context, span)

    @property
    def _context(self) -> list[str]:
        """What the user and tools have said, but for the last question."""
        said = [turn for turn in self.messages if turn.get("role") in ("user", "tool")]
        last = max((i for i, turn in enumerate(said) if turn["role"] == "user"), default=-1)
        texts = (turn.get("content") for i, turn in enumerate(said) if i != last)
        return [text.strip() for text in texts if isinstance(text, str) and text.strip()]

    def _subject(self, tokenizer: Any, subject: str | None) -> Span | None:
        if subject:
            if not (span := isinstance(subject, str) and last_mention(self.text, subject)):
                raise ValueError(f"the subject {subject!r} is not in its prompt")
            return span
        first, last = self._question()
        guessing = subject is None and getattr(tokenizer, "is_fast", False)
        guess = subject_of(tokenizer, self.text[first:last]) if guessing else None
        return guess and (first + guess[0], first + guess[1])

    def _question(self) -> tuple[int, int]:
        """Where the user's own words are: the whole text, or a chat's last question."""
        if not self.chat:
            return 0, len(self.text)
        asked = [turn.get("content") for turn in self.messages if turn.get("role") == "user"]
        words = asked[-1].strip() if asked and isinstance(asked[-1], str) else ""
        start = self.text.rfind(words) if words else -1
        return (start, start + len(words)) if start >= 0 else (0, 0)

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


def turn_frame(tokenizer: Any, earlier: Sequence[Message] = ()) -> Frame | None:
    """Of the user's turn after the ``earlier`` ones, with no system prompt but the template's."""
    try:
        prompt = Encoded.of(tokenizer, [*earlier, {"role": "user", "content": "<question>"}], True)
    except ValueError:  # It needs tools, or a system prompt.
        return None
    return prompt.frame and Frame(tokenizer, *prompt.frame)


def between_turns(tokenizer: Any) -> str | None:
    """What the template writes from an answer's end token to the user's next question."""
    earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<answer>"}]
    if not (frame := turn_frame(tokenizer, earlier)) or "<answer>" not in frame.opening:
        return None
    end = _text(tokenizer, Encoded("", [], True).end(tokenizer))
    return frame.opening.rpartition("<answer>")[2].partition(end)[2] or None


def reworded(prompt: Prompt, wording: str) -> Prompt:
    """In a chat, the ``wording`` takes the place of the user's last turn."""
    if not isinstance(wording, str):
        raise ValueError("a wording must be a text")
    if isinstance(prompt, str):
        return wording
    asked = [i for i, turn in enumerate(prompt) if turn.get("role") == "user"]
    if not asked:
        raise ValueError("the chat has no turn of the user's to word otherwise")
    return [
        *prompt[: asked[-1]],
        {**prompt[asked[-1]], "content": wording},
        *prompt[asked[-1] + 1 :],
    ]


def warn_of_template(prompts: Sequence[Encoded]) -> None:
    if caution := next(filter(None, (prompt.caution for prompt in prompts)), None):
        warnings.warn(caution, Caution, stacklevel=4)


def glued(prompt: str, completion: str) -> str | None:
    """The word that they make together, in a script that has spaces between its words."""
    joint = prompt[-1:] + completion[:1]
    lettered = len(joint) == 2 and all(unicodedata.category(c)[0] in "LMN" for c in joint)
    if not lettered or any(unicodedata.name(c, "").startswith(_UNSPACED) for c in joint):
        return None
    return prompt.split()[-1] + completion.split()[0]


def with_fixed_date(template: str) -> str:
    """The template as it writes prompts now."""
    return _CLOCK.sub(lambda call: json.dumps(datetime.now().strftime(call[2])), template)


def _date(tokenizer: Any, text: str, tools: Tools) -> str | None:
    template = tokenizer.get_chat_template(tools=tools or None)
    forms = [call[2] for call in _CLOCK.finditer(template)]
    forms += ["%Y", "%B"] * (template.count("strftime_now(") > len(forms))  # One is a variable.
    return next((date for form in forms if (date := datetime.now().strftime(form)) in text), None)


def _rendered(
    tokenizer: Any, messages: Sequence[Message], tools: Tools = None, **options: Any
) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("the tokenizer has no chat template; give the prompt as plain text")
    turns, options = [*map(_parsed, messages)], options | ({"tools": [*tools]} if tools else {})
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except Exception as error:  # A template may raise anything.
        raise ValueError(f"the chat template can't write these messages: {error}") from error


def _parsed(message: Message) -> Message:
    """Fine-tuning files have a call's arguments as JSON in a text, and templates take an object."""
    calls = []
    for call in _calls(message):
        function = dict(_function(call))
        if isinstance(arguments := function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(arguments)
            except json.JSONDecodeError:
                raise ValueError("the arguments of a tool call are not valid JSON") from None
        calls.append({**call, "function": function} if "function" in call else function)
    return {**message, "tool_calls": calls} if calls else message


def _as_sent(call: Message, number: int) -> Message:
    function = dict(_function(call))
    if not isinstance(arguments := function.get("arguments", {}), str):
        function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return {"id": call.get("id", f"call_{number}"), "type": "function", "function": function}


def _flat(content: Any) -> Any:
    """An answer in parts of text, which most templates would write as Python prints them."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("the assistant's answer must be a text, or a list of parts with a text")
    return "".join(part["text"] for part in content)


def _calls(message: Message) -> Sequence[Message]:
    if message.get("function_call"):
        raise ValueError("chat templates don't read function_call; give it in a list of tool_calls")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("tool_calls must be a list of objects")
    return calls


def _function(call: Message) -> Message:
    function = call.get("function", call)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (name and isinstance(name, str)):
        raise ValueError("a tool call needs a function with a name")
    return function


def _ids(tokenizer: Any, text: str, *, special: bool) -> list[int]:
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _text(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

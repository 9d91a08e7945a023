"""Ask a server that speaks OpenAI's API, at temperature 0, with texts and messages."""

import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pintune._language.prompts import Encoded
from pintune._runtimes.names import require_extra

KEY = "OPENAI_API_KEY"
NO_KEY = "none"  # The client insists on one.
TIMEOUT, RETRIES = 300.0, 3  # Seconds for one answer. A server may load its model first.
CALL_TOKENS = 256  # More for a chat with tools, since a server can't parse half a call.
LONGEST_COMPLAINT = 300
AT_ZERO = "one request for each pin to OpenAI's API, at temperature 0, and so not for sampling"

Question = tuple[Encoded, int]  # With the tokens that are wanted.


class ServerError(ValueError):
    """It says nothing about the pins."""


@dataclass(frozen=True)
class Reply:
    message: Mapping[str, Any]  # Of the assistant. For a plain prompt it has only content.
    ended: bool
    tokens: Sequence[Mapping[str, Any]] = ()  # With their rivals, if those were asked for.


@dataclass(frozen=True)
class Client:
    name: str  # For messages.
    api: Any
    options: Mapping[str, Any]  # Of every request.
    root: str = ""  # Of OpenAI's routes.

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        import openai

        try:
            if body is None:
                return self.api.get(path, cast_to=object)
            return self.api.post(path, body=body, cast_to=object)
        except openai.APIStatusError as error:
            denied = error.status_code in (401, 403)  # Such an answer may quote a part of the key.
            cause = f"set {KEY} to its key" if denied else self._complaint(error.body)
            raise ServerError(
                f"{self.name} answered {path} with {error.status_code}: {cause}"
            ) from None
        except (openai.APIError, ValueError) as error:
            raise ServerError(f"{self.name} gave no answer: {self._complaint(error)}") from None

    def reply(self, prompt: Encoded, count: int, **more: Any) -> Reply:
        most = count + CALL_TOKENS * bool(prompt.tools)
        body = {**self.options, **request(prompt), **more, "temperature": 0, "max_tokens": most}
        answer = self.call(f"{self.root}{'/chat' * prompt.chat}/completions", body)
        with self.understanding(answer):
            choice = answer["choices"][0]
            message = choice["message"] if prompt.chat else {"content": choice["text"]}
            reason, usage = choice["finish_reason"], answer.get("usage") or {}
            if reason not in ("stop", "length", "tool_calls"):
                raise ServerError(f"{self.name} broke off an answer: {self._complaint(reason)}")
            if reason == "length" and 0 < usage.get("completion_tokens", count) < count:
                raise ServerError(f"{self.name} cut an answer short; raise its limits on tokens")
            tokens = (choice.get("logprobs") or {}).get("content") or ()
            if not isinstance(content := message.get("content") or "", str):
                raise TypeError
            return Reply(message | {"content": content}, reason != "length", tokens)

    @contextmanager
    def understanding(self, answer: object) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError):
            words = self._complaint(answer)
            raise ServerError(f"{self.name} doesn't answer as OpenAI's API does: {words}") from None

    def _complaint(self, said: object) -> str:
        said = said.get("message", said) if isinstance(said, Mapping) else said
        key = self.api.api_key
        text = str(said) if key == NO_KEY else str(said).replace(key, "[key]")
        return ascii(text[:LONGEST_COMPLAINT])


def request(prompt: Encoded) -> dict[str, Any]:
    if not prompt.chat:
        return {"prompt": prompt.text}
    tools = {"tools": [*prompt.tools]} if prompt.tools else {}
    return {"messages": [*prompt.sent], **tools}


class Server(ABC):
    """It remembers its replies, so that a verdict and the answer that is shown for it agree."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._replies: dict[tuple[str, int], list[Reply]] = {}

    @abstractmethod
    def connected(self, context: int) -> AbstractContextManager[Client]:
        """For texts of up to so many tokens."""

    def ask(self, client: Client, prompt: Encoded, count: int) -> list[Reply]:
        """In each state that the server may be in."""
        return [client.reply(prompt, count)]

    def replies(self, questions: Sequence[Question]) -> Generator[list[Reply], None, None]:
        keys = [(repr(request(prompt)), count) for prompt, count in questions]
        new = {k: own for k, own in zip(keys, questions, strict=True) if k not in self._replies}
        context = max((len(own.ids) + count for own, count in new.values()), default=0)
        with self.connected(context) if new else nullcontext() as client:
            for key in keys:
                if client and key not in self._replies:
                    self._replies[key] = self.ask(client, *new[key])
                yield self._replies[key]


class Remote(Server):
    """One that the user runs. Without ``model``, it must list exactly one."""

    def __init__(self, url: str, model: str | None = None) -> None:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError(f"`server=` takes an address with no login or query; set {KEY}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("`server=` takes an address such as http://localhost:8000/v1")
        require_extra("`server=`", "server")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        super().__init__(parts._replace(path=path or "/v1", fragment="").geturl())
        self._model = model

    @contextmanager
    def connected(self, context: int) -> Iterator[Client]:
        import openai

        key = os.environ.get(KEY, "").strip() or NO_KEY
        with openai.OpenAI(
            base_url=self.name, api_key=key, timeout=TIMEOUT, max_retries=RETRIES
        ) as api:
            self._model = self._model or _only_model(Client(self.name, api, {}))
            yield Client(self.name, api, {"model": self._model})


def _only_model(client: Client) -> str:
    answer = client.call("/models")
    with client.understanding(answer):
        names = [str(own["id"]) for own in answer["data"]]
    if len(names) != 1:
        known = ascii(", ".join(names)[:LONGEST_COMPLAINT]) if names else "no models"
        raise ServerError(f"{client.name} lists {known}; name one with `server_model=`")
    return names[0]

"""Chats in the ``messages`` format of fine-tuning files."""

import json
from contextlib import suppress
from typing import Any

from pintune._formats.cells import Cell, folded, is_blank, quoted, text_of
from pintune._formats.records import structured

MESSAGES, TOOLS = "messages", "tools"
ROLES = ("system", "developer", "user", "assistant", "tool")
COLUMNS = (MESSAGES, "conversations", "conversation")
SYSTEM = ("system", "system_prompt", "system_message")
_SHAREGPT = {"human": "user", "gpt": "assistant", "observation": "tool"}
# The keys with which a turn says not to learn it, and their values then.
_MASKS = dict.fromkeys(("weight", "loss", "loss_mask", "train", "training", "trainable"), 0)
_MASKS["masked"] = 1

Message = dict[str, Any]


def conversation(cell: Cell, where: str) -> tuple[list[Message], Message | None]:
    """The turns before the answer, and the answer: the last turn, if that is the assistant's."""
    turns = structured(cell, where, MESSAGES)
    turns = [*map(_with_role, turns)] if isinstance(turns, list) else turns
    if not (isinstance(turns, list) and all(map(_is_message, turns))):
        raise ValueError(
            f'{where}: messages must be a list of objects with a "role" and a "content"'
        )
    turns = [*map(_plain, turns)]
    answer = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not turns or turns[-1]["role"] in ("assistant", "system"):
        raise ValueError(f"{where}: the conversation has no turn of a user or a tool to answer")
    return turns, answer


def is_masked(cell: Cell) -> bool:
    """Whether it is a conversation that says not to learn its last turn."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        last = json.loads(text_of(cell))[-1]
        masked = any(last.get(key) in (off, str(off)) for key, off in _MASKS.items())
        return masked and folded(_with_role(last)["role"]) == "assistant"
    return False


def asking(cell: Cell, question: str, where: str) -> list[Message]:
    """The conversation, with another ``question`` as the user's last turn."""
    turns, answer = conversation(cell, where)
    asked = [i for i, turn in enumerate(turns) if turn["role"] == "user"]
    if not asked:
        raise ValueError(f"{where}: the conversation has no turn of the user's to word otherwise")
    turns[asked[-1]] = {**turns[asked[-1]], "content": question}
    return [*turns, answer] if answer else turns


def with_system(turns: list[Message], text: str, where: str) -> list[Message]:
    first = {"role": "system", "content": text}
    if turns[0]["role"] == "system" and turns[0]["content"] != text:
        raise ValueError(f"{where}: the conversation has one system prompt, and a column another")
    return turns if turns[0]["role"] == "system" else [first, *turns]


def reply(cell: Cell, where: str, column: str) -> Message:
    """An answer in a column of its own, as a list of one message."""
    turns = structured(cell, where, column)
    if len(turns) != 1 or not _is_message(turns[0]) or _plain(turns[0])["role"] != "assistant":
        raise ValueError(f"{where}: column {quoted(column)} must hold one turn of the assistant")
    return _plain(turns[0])


def tools(cell: Cell, where: str) -> list[Any]:
    found = [] if is_blank(cell) else structured(cell, where, TOOLS)
    if not (isinstance(found, list) and all(isinstance(tool, dict) for tool in found)):
        raise ValueError(f"{where}: tools must be a list of objects")
    return found


def _with_role(turn: Any) -> Any:
    """ShareGPT has ``from`` and ``value``, and its own names for the roles."""
    if not isinstance(turn, dict) or "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    return {"role": _SHAREGPT.get(folded(turn["from"]), turn["from"]), "content": turn["value"]} | {
        key: turn[key] for key in _MASKS if key in turn
    }


def _plain(turn: Message) -> Message:
    role = folded(turn["role"]) if folded(turn["role"]) in ROLES else turn["role"]
    rest = {k: v for k, v in turn.items() if k != "role" and (v is not None or k == "content")}
    return {"role": role, **rest}


def _is_message(turn: object) -> bool:
    said = isinstance(turn, dict) and ("content" in turn or "tool_calls" in turn)
    return said and isinstance(turn.get("role"), str)  # type: ignore[attr-defined]

"""Chats in the ``messages`` format of fine-tuning files."""

import warnings
from typing import Any

from pintune._cli.formats.cells import Cell, folded, is_blank, quoted
from pintune._cli.formats.records import structured

MESSAGES, TOOLS = "messages", "tools"
ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


def conversation(cell: Cell, where: str) -> tuple[list[Message], Message | None]:
    """The turns before the answer, and the answer: the last turn, if that is the assistant's."""
    turns = structured(cell, where, MESSAGES)
    if not (isinstance(turns, list) and all(map(_is_message, turns))):
        raise ValueError(
            f'{where}: messages must be a list of objects with a "role" and a "content"'
        )
    turns = [*map(_plain, turns)]
    answer = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not turns or turns[-1]["role"] in ("assistant", "system"):
        raise ValueError(f"{where}: the conversation has no turn of a user or a tool to answer")
    return turns, answer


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


def _plain(turn: Message) -> Message:
    """Most templates write any role as it is, which would pin a prompt that nobody sends."""
    if (role := folded(turn["role"])) not in ROLES:
        role = turn["role"]
        warnings.warn(
            f"the role {role!r} is none of {', '.join(ROLES)}; the pins are for calls that send it",
            stacklevel=1,
        )
    rest = {k: v for k, v in turn.items() if k != "role" and (v is not None or k == "content")}
    return {"role": role, **rest}


def _is_message(turn: object) -> bool:
    said = isinstance(turn, dict) and ("content" in turn or "tool_calls" in turn)
    return said and isinstance(turn.get("role"), str)  # type: ignore[attr-defined]

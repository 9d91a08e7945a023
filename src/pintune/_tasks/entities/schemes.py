"""A file may mark the same entities with other prefixes than the model does."""

from collections.abc import Sequence

from pintune._tasks.entities.tags import Tags, entities, in_scheme, prefix_of

_CLOSING = frozenset("LUES")


def as_the_model_tags(
    rows: Sequence[Tags], names: Sequence[str], *, spans: bool
) -> list[list[str | None]]:
    """Tags are rewritten only if the whole file is in another scheme, or was one of ``spans``."""
    own, given = {*map(prefix_of, names)}, {prefix_of(tag) for tags in rows for tag in tags}
    whole = [tags for tags in rows if None not in tags]  # The others may stop inside an entity.
    unclosed = own & _CLOSING and not given & _CLOSING and any(map(entities, whole))
    other = bool(given - own - {""} or unclosed)
    return [in_scheme(tags, names) if spans or other else [*tags] for tags in rows]


def starts_inside(rows: Sequence[Tags]) -> bool:
    """Whether these are in IOB1, where an entity starts with ``I-`` unless it touches another."""
    starts = [
        prefix_of(tags[start])
        for tags in rows
        for _, start, _ in entities(tags)
        if start == 0 or tags[start - 1] == "O"
    ]
    return len(starts) > 1 and set(starts) == {"I"}

"""See what the fixes do to questions that had no part in them."""

import math
from collections.abc import Sequence

from pintune._language.editors.triggers.chats import answers
from pintune._language.editors.triggers.probes import Probes
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.questions import Exchange
from pintune._tune.holdout import ChangedAnswer, SideEffects, VariationScore

TRIED = 32  # Rewordings, and as many other questions.


def judged(
    reader: Reader, fixes: Sequence[tuple[Exchange, Probes]], unrelated: Sequence[Exchange]
) -> tuple[VariationScore | None, SideEffects]:
    """``unrelated`` has today's answers."""
    fixes = fixes[:: math.ceil(len(fixes) / TRIED)]
    count, reworded, near = TRIED // len(fixes), [], []
    for fix, probes in fixes:
        misses = [text for kind in probes.misses(fix, max(2, count)) for text in kind]
        reworded += _answered(fix, probes.rewordings(fix, count))
        near += _answered(fix, misses)
    reader.progress.stage("asking unseen questions", 1)
    same, other, kept = map(reader.says, (reworded, near, [*map(Text.of, unrelated)]))
    changed = [own for own, right in zip(unrelated, kept, strict=True) if not right]
    length = max((len(own.completion) for own in changed), default=0)
    now = answers(reader.runner, [own.prompt for own in changed], length)
    shown = tuple(
        ChangedAnswer(
            own.question,
            *own.frame.tokenizer.batch_decode([own.completion, ids], skip_special_tokens=True),
        )
        for own, ids in zip(changed, now, strict=True)
    )
    variations = VariationScore(len(same), sum(same)) if same else None
    return variations, SideEffects(len(other), sum(other), len(kept), shown)


def _answered(fix: Exchange, texts: Sequence[Text]) -> list[Text]:
    return [text._replace(rest=fix.completion) for text in texts if text.prompt != fix.prompt]

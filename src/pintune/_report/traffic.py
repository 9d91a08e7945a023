"""What a change did to a log and to each class, and what a review of it showed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from pintune._formats.cells import counted, quoted
from pintune._formats.samples import Answer, Prediction, Sample
from pintune._report.figures import points
from pintune._tune.changes import Traffic, percent
from pintune._tune.holdout import paired_interval

NAMED = 3  # Moves and classes in a sentence.
COMPARED = 1000  # Characters of two answers.
Move = tuple[str, str, int]


def moves(pairs: Sequence[tuple[Prediction, Prediction]]) -> list[Move]:
    """From which class to which, and how many rows. The largest is first."""
    found = Counter((a.text, b.text) for a, b in pairs if a.answer.categorical and a.differs(b))
    return [(*pair, count) for pair, count in found.most_common()]


def direction(found: Sequence[Move]) -> list[str]:
    if not found:
        return []
    named = [f"{count:,} from {quoted(a)} to {quoted(b)}" for a, b, count in found[:NAMED]]
    named[0] = named[0].replace(" from ", " went from ", 1)
    others = sum(count for *_, count in found[NAMED:])
    return [f"Of those, {', '.join(named)}{f', and {others:,} other ways' * bool(others)}."]


def recalls(wanted: Sequence[Answer], was: Sequence[bool], now: Sequence[bool]) -> dict[str, Any]:
    """By class: its rows, and the shares that are right. The one that fell most is first."""
    rows = [own for own in zip(wanted, was, now, strict=True) if own[0].categorical]
    sizes, before, after = (Counter(str(own[0]) for own in rows if own[i]) for i in range(3))
    order = sorted(sizes, key=lambda name: (after[name] - before[name]) / sizes[name])
    return {
        name: {"rows": size, "before": before[name] / size, "after": after[name] / size}
        for name in (order if order[1:] else ())
        for size in [sizes[name]]
    }


def recall_lines(found: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Of many classes, only those that fell most."""
    many = len(found) > NAMED
    shown = [(name, own) for name, own in found.items() if own["after"] < own["before"] or not many]
    named = [
        f"{quoted(name)} {own['before']:.1%} -> {own['after']:.1%} of {own['rows']:,}"
        for name, own in shown[:NAMED]
    ]
    start = f"Recall fell in {len(shown):,} of {len(found):,} classes" if many else "Recall"
    return [f"{start}{': ' * bool(named)}{', '.join(named)}."] if found else []


@dataclass(frozen=True)
class Logged:
    """The changes of ``traffic`` are predictions, and their rows are positions in ``samples``."""

    traffic: Traffic
    samples: Sequence[Sample]
    total: int
    budget: float | None = None
    guides: Sequence[str] = ()
    """The ids of the inputs that guided the fix."""

    @cached_property
    def moves(self) -> list[Move]:
        return moves([(own.before, own.after) for own in self.traffic.changes])

    @property
    def direction(self) -> list[str]:
        return direction(self.moves)

    @cached_property
    def distinct(self) -> list[tuple[Sample, Prediction, Prediction, int]]:
        """Each changed input, with its number of copies.

        Classes stay in their random order, so that the first rows are a fair sample of the rest.
        Other answers are ranked by how much they changed.
        """
        changes = [(self.samples[own.row], own.before, own.after) for own in self.traffic.changes]
        copies = Counter(sample.key for sample, *_ in changes)
        rows = [(*own, copies[own[0].key]) for own in {c[0].key: c for c in changes}.values()]
        return sorted(rows, key=lambda own: _likeness(own[1], own[2]))

    def lines(self) -> list[str]:
        traffic, lines = self.traffic, []
        for place, own in traffic.places.items():
            lines += [f"{own.words(place)}.", *(() if place else self.direction)]
        if first := traffic.since_first:
            lines.append(
                f"Since the first model, {counted(first.changed, 'answer')} changed: at most "
                f"{percent(first.bound)} of such inputs."
            )
        if traffic.reach is not None and self.budget:
            lines.append(
                f"The furthest reach within `max_changed='{100 * self.budget:g}%'` was "
                f"{traffic.reach:g}."
            )
        return lines


def _likeness(old: Prediction, new: Prediction) -> float:
    if old.answer.categorical:
        return 0
    if old.answer.numeric:
        return -abs(float(old.text) - float(new.text))
    return SequenceMatcher(None, old.text[:COMPARED], new.text[:COMPARED], autojunk=False).ratio()


@dataclass(frozen=True)
class Review:
    """Of ``changed`` rows among ``out_of``, some were labelled.

    Each labelled input has a verdict, which is 1 if it was mended and -1 if it was broken, and its
    number of copies. They are a ``fair`` sample if they came in the order of a shuffled log.
    """

    verdicts: Sequence[tuple[int, int]]
    changed: int
    out_of: int | None
    fair: bool = True

    @property
    def rows(self) -> int:
        return sum(copies for _, copies in self.verdicts)

    @property
    def mended(self) -> int:
        return sum(copies for verdict, copies in self.verdicts if verdict > 0)

    @property
    def broken(self) -> int:
        return sum(copies for verdict, copies in self.verdicts if verdict < 0)

    @property
    def record(self) -> dict[str, Any]:
        """Two models differ in accuracy only where they differ in answer.

        The labelled rows' part of that is known. For the other changed rows, each labelled input
        counts once: one with many copies was that much likelier to come early.
        """
        counts = {"rows": self.rows, "mended": self.mended, "broken": self.broken}
        rest = self.changed - self.rows
        if not self.out_of or (rest and not self.fair):
            return counts | {"change": None, "change_interval": None}
        parts: list[tuple[int, int, float]] = [(self.mended, self.broken, self.out_of)]
        if rest:
            each = [verdict for verdict, _ in self.verdicts]
            parts.append((each.count(1), each.count(-1), self.out_of * len(each) / rest))
        # Their errors are from the same labels, so they add up in full.
        ends = zip(*(paired_interval(*part) for part in parts), strict=True)
        interval = tuple(max(-1.0, min(1.0, sum(own))) for own in ends)
        change = sum((up - down) / size for up, down, size in parts)
        return counts | {"change": change, "change_interval": interval}

    def __str__(self) -> str:
        record, neither = self.record, self.rows - self.mended - self.broken
        text = (
            f"Of {counted(self.rows, 'reviewed row')}, the fix that was reviewed mended "
            f"{self.mended:,} and broke {self.broken:,}"
            + f", and neither for {neither:,}"
            * bool(neither)
        )
        if record["change"] is None:
            return f"{text}."
        change = f"{100 * record['change']:+.1f} points ({points(record['change_interval'])})"
        return f"{text}. It changed the accuracy on that traffic by {change}."

"""Decide from a training table what its columns are, and what the task is."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pintune._formats.cells import Cell, counted, folded, is_blank, is_missing, quoted, text_of
from pintune._formats.numbers import Numbers, readings
from pintune._formats.table import Row, Table
from pintune._notes import note
from pintune._tasks.heads.classes import Classes
from pintune._tasks.heads.regression import Regression
from pintune._tasks.table.features import Categorical, Feature, Numeric, TableEncoder

MOST_CLASSES, MOST_CATEGORIES, MOST_INPUTS = 1000, 200, 10_000
_FEW = 20
# 45%, $12.00, (300), <5 and 12 kg. A code such as A12 is none.
_AMOUNT = re.compile(r"[^\w\s]{0,3} ?\d[\d.,' ]*(?:[^\w\s]{1,2}[CF]?| [^\W\d]{1,5}|[kmc]?[gml])?")
_PLAIN = "write numbers without units and leave missing ones empty"


def infer_encoder(
    table: Table, target: int, ignore: Sequence[str], categorical: Sequence[str]
) -> TableEncoder:
    ignored = {target, *(table.position((name,)) for name in ignore)}
    forced = {table.position((name,)) for name in categorical}
    features: list[Feature] = []
    notes, numbers = [], Numbers(table)
    for position, name in enumerate(table.columns):
        cells = _filled(table, position)
        if position in ignored or not (name or cells):
            continue
        if not name or not cells:
            problem = "no values" if name else "no name"
            notes.append(f"left out column {quoted(name) if name else position + 1}: {problem}")
            continue
        table.position((name,))  # refuses two columns of one name
        counts = Counter(map(folded, cells))
        if position not in forced and _mostly_numbers(cells):
            advice = f"; {_PLAIN}, or pass `categorical={quoted(name)}`"
            values = numbers.column(position, advice)
            features.append(Numeric(name, *_spread(values, table, name), gaps=None in values))
        elif position not in forced and len(counts) > max(_FEW, len(cells) / 2):
            notes.append(f"left out column {quoted(name)}: its values seldom repeat")
        else:
            common = [category for category, _ in counts.most_common(MOST_CATEGORIES)]
            gaps = {folded(row[position]) for _, row in table.rows if is_missing(row[position])}
            common += ["na"] if gaps > {"na"} else []  # Beside blanks, it is a name.
            features.append(Categorical(name, sorted(common)))
    encoder = TableEncoder(features, table.columns[target])
    if not features:
        raise ValueError("; ".join([f"{table.name} has no column to learn from", *notes]))
    if encoder.size > MOST_INPUTS:
        raise ValueError(
            f"{table.name} makes {encoder.size:,} inputs, and the limit is {MOST_INPUTS:,}; "
            "leave columns out with `ignore=`"
        )
    note(*notes)
    return encoder


def with_target(table: Table, target: int, na: str | None) -> list[Row]:
    """The rows that have an answer. ``na`` says what a word such as NA is, where that's unclear."""
    if table.columns[target] in table.classes:  # `datasets` writes -1 for a row without a label.
        return [row for row in table.rows if folded(row[1][target]) not in ("", "-1")]
    if na == "class":
        return [row for row in table.rows if not is_blank(row[1][target])]
    rows = [row for row in table.rows if not is_missing(row[1][target])]
    others = [cells[target] for _, cells in rows]
    gaps = (text_of(cells[target]).strip() for _, cells in table.rows if is_missing(cells[target]))
    codes = any(re.fullmatch("[A-Z]{2}", text_of(cell).strip()) for cell in others)
    for word, count in Counter(filter(None, gaps)).items():
        likely = count >= len(table.rows) / 10 or (word == "NA" and codes)
        if likely and rows and not (na or _mostly_numbers(others)):
            raise ValueError(
                f"{table.name}, column {quoted(table.columns[target])}: {quoted(word)}, in "
                f"{counted(count, 'row')}, could be a class or a missing value; pass `na='class'` "
                "or `na='missing'`"
            )
    return rows


def infer_head(
    table: Table, target: int, kind: str | None, tolerance: float | None
) -> Classes | Regression:
    """``table`` has only the rows ``with_target``."""
    cells = [cells[target] for _, cells in table.rows]
    column = f"{table.name}, column {quoted(table.columns[target])}"
    spellings: dict[str, Counter[str]] = {}
    for cell in cells:
        spellings.setdefault(folded(cell), Counter())[text_of(cell).strip()] += 1
    if len(spellings) < 2:
        raise ValueError(f"{column} has fewer than two different values, so nothing to learn")
    if kind != "regress" and (names := table.classes.get(table.columns[target])):
        return Classes(tuple(names))
    if (kind or _clear_task(table, target, column)) == "regress":
        mean, scale = _spread(Numbers(table).column(target), table, table.columns[target])
        return Regression(mean, scale, tolerance or float(f"{scale / 10:.2g}"))
    if len(spellings) > MOST_CLASSES:
        raise ValueError(
            f"{column} has {len(spellings):,} different values, and the limit is "
            f"{MOST_CLASSES:,} classes; for a quantity, pass `task='regress'`"
        )
    order = sorted(spellings, key=lambda key: (readings(key).get(".", math.inf), key))
    return Classes(
        tuple(key if readings(key) else spellings[key].most_common(1)[0][0] for key in order)
    )


def _clear_task(table: Table, target: int, column: str) -> str:
    if not _mostly_numbers(_filled(table, target)):
        return "classify"
    values = set(Numbers(table).column(target, f"; {_PLAIN}, or pass `task='classify'`"))
    numbers = sorted(value for value in values if value is not None)
    counts_from_zero = numbers == list(range(len(numbers)))
    if len(numbers) == 2 or (counts_from_zero and len(numbers) <= _FEW):
        return "classify"
    if not all(n.is_integer() for n in numbers) or (len(numbers) > _FEW and not counts_from_zero):
        return "regress"
    raise ValueError(
        f"{column} has {len(numbers):,} different whole numbers, which could be classes or a "
        "quantity; pass `task='classify'` or `task='regress'`"
    )


def _filled(table: Table, position: int) -> list[Cell]:
    return [cells[position] for _, cells in table.rows if not is_missing(cells[position])]


def _mostly_numbers(cells: Sequence[Cell]) -> bool:
    """By rows, or by distinct values where there are many. What is no number is then refused."""
    counts = Counter(text_of(cell).strip() for cell in cells)
    plain = {text for text in counts if readings(text)}
    amounts = sum(text in plain or bool(_AMOUNT.fullmatch(text)) for text in counts)
    many = amounts > max(_FEW, 0.7 * len(counts))
    return many or sum(counts[text] for text in plain) > 0.7 * len(cells)


def _spread(values: Sequence[float | None], table: Table, name: str) -> tuple[float, float]:
    """The mean, and the standard deviation or a stand-in where the column is constant."""
    present = np.array([value for value in values if value is not None])
    if np.abs(present).max() > 1e100:
        raise ValueError(f"{table.name}, column {quoted(name)} has numbers beyond 1e100")
    mean = float(present.mean())
    constant = present.min() == present.max()
    return mean, (0.0 if constant else float(present.std())) or max(abs(mean), 1.0)

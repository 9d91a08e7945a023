from pathlib import Path

import pytest

from pintune._formats.numbers import Numbers
from pintune._formats.table import Table


def first_column(cells, beside="7", **settings):
    rows = [(number, [cell, beside]) for number, cell in enumerate(cells, 2)]
    return Numbers(Table("f", ["x", "y"], rows, Path(), **settings)).column(0)


@pytest.mark.parametrize(
    "cell", [-1234.5, "-1234.5", "-1,234.5", "-1.234,5", "−1\xa0234,5", "-1'234.5", " -1.2345E3 "]
)
def test_spellings_of_one_number(cell):
    assert first_column([cell]) == [-1234.5]


def test_missing_values_are_none():
    assert first_column(["", "NA", "n/a", "NaN", None, "?", "0"]) == [None] * 6 + [0]


@pytest.mark.parametrize(
    ("cells", "context", "expected"),
    [
        (["1,234", "0,5"], {}, 1.234),
        (["1,234", "0.5"], {"separator": ";"}, 1234),
        (["1.234"], {"beside": "2,5", "separator": ";"}, 1234),
        (["1.234", "0.5"], {"beside": "2,5"}, 1.234),
        (["1.234"], {"separator": ","}, 1.234),
        (["1,234"], {"separator": ";"}, 1.234),
        (["1,234"], {"decimal": "."}, 1234),
        ([1.234, "0,5"], {}, 1.234),
    ],
)
def test_the_column_then_the_file_then_the_separator_decide_the_mark(cells, context, expected):
    assert first_column(cells, **context)[0] == expected


@pytest.mark.parametrize(
    ("cells", "separator"), [(["1,234"], ","), (["1.234"], ";"), (["1,234", "0.5", "0,5"], ";")]
)
def test_what_nothing_decides_is_refused(cells, separator):
    with pytest.raises(ValueError, match=r'row 2, column "x".*could be.*decimal='):
        first_column(cells, separator=separator)


@pytest.mark.parametrize("cell", ["1,2,3", "12 kg", "1e999", float("inf"), "1_000", "#DIV/0!"])
def test_what_is_no_finite_number_is_refused(cell):
    with pytest.raises(ValueError, match="not a number"):
        first_column([cell])

import copy
from pathlib import Path

import pytest
import torch

from pintune._formats.table import Table
from pintune._notes import listening
from pintune._tasks.heads.classes import Classes
from pintune._tasks.heads.regression import Regression
from pintune._tasks.table.features import Numeric, TableEncoder
from pintune._tasks.table.inference import infer_encoder, infer_head
from pintune._tasks.table.networks import Mlp, Ode
from pintune._tasks.table.task import TableTask


def table(**columns):
    rows = list(enumerate(zip(*columns.values(), strict=True), 2))
    return Table("f", list(columns), rows, Path())


def test_numbers_are_standardised_and_categories_one_hot():
    data = table(y="aba", x=["1", "NA", "3"], c=["Red", " red", "Blue"], same=[5, 5, 5])
    encoder = infer_encoder(data, 0, [], [])
    x = encoder.encode(encoder.samples(data))
    assert x.tolist() == [[-1, 0, 0, 1, 0], [0, 1, 0, 1, 0], [1, 0, 1, 0, 0]]


def test_names_and_empty_columns_are_left_out_with_a_note():
    data = table(y=range(30), who=[f"p{i}" for i in range(30)], void=[""] * 30, x=range(30))
    notes = []
    with listening(notes.append):
        encoder = infer_encoder(data, 0, [], [])
    assert [feature.name for feature in encoder.features] == ["x"]
    assert ['"who"' in notes[0], '"void"' in notes[1]] == [True, True]


def test_a_stray_word_among_numbers_is_refused_unless_the_column_is_categorical():
    data = table(y="ababa", x=["1", "2", "3", "4", "5+"])
    with pytest.raises(ValueError, match=r'row 6, column "x": "5\+".*categorical='):
        infer_encoder(data, 0, [], [])
    assert infer_encoder(data, 0, [], ["x"]).size == 5


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", "B", "B", "a"], Classes(("a", "B"))),
        ([-1, 1, 1.0], Classes(("-1", "1"))),
        (range(11), Classes(tuple(map(str, range(11))))),
        (["0,5", "1,5", "2,5"], Regression),
        (range(100, 130), Regression),
    ],
)
def test_a_clear_task_is_inferred(values, expected):
    task = infer_head(table(y=values), 0, None, None)
    assert expected in (task, type(task))


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([3, 4, 5, 6], None, "task='classify'` or `task='regress'"),
        (["a", "A"], None, "fewer than two"),
        (range(1001), "classify", "limit is 1,000 classes"),
        (["a", "b"], "regress", "not a number"),
    ],
)
def test_an_unclear_or_impossible_task_is_refused(values, kind, message):
    with pytest.raises(ValueError, match=message):
        infer_head(table(y=values), 0, kind, None)


@pytest.mark.parametrize("network", [Ode(), Mlp()])
def test_new_classes_change_no_answer_and_come_off_exactly(network):
    encoder = TableEncoder([Numeric("x", 0, 1, gaps=True)], "y")
    small = TableTask(encoder, Classes(("a", "b", "c")), network)
    large, x = copy.deepcopy(small), 3 * torch.randn(200, 2)
    large.relabel("abcde")
    torch.testing.assert_close(large.module(x)[:, :3], small.module(x))
    assert torch.equal(large.module(x).argmax(1), small.module(x).argmax(1))
    large.relabel("abc")
    again = large.module.state_dict()
    torch.testing.assert_close(again, small.module.state_dict(), rtol=0, atol=0)

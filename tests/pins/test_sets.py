import numpy as np
import pytest
import torch
from torch import nn

import pintune as pt

X = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.Labels([[0.0], [np.nan]], [0, 1]), "x has NaN or infinity in row 1"),
        (lambda: pt.Labels({"a": X, "b": X / 0}, [0] * 3), r"x\['b'\] has NaN or infinity"),
        (lambda: pt.Outputs(X, [0, 0, np.inf]), "y has NaN or infinity in row 2"),
        (lambda: pt.Labels(X, [0, 1]), "x has 3 rows but y has 2"),
        (lambda: pt.Labels((X, X[:2]), [0] * 3), r"x\[0\] has 3, x\[1\] has 2"),
        (lambda: pt.Labels(X, [0, 1.5, 1]), "1.5 in row 1"),
        (lambda: pt.Labels(X, [0, 1, -100]), "-100 in row 2"),
        (lambda: pt.Labels(X, [[0, 1], [2, 0], [0, 0]]), "2 in row 1.*multi-label"),
        (lambda: pt.Labels(X, ["cat"] * 3), "class names into indices"),
        (lambda: pt.Labels([[1, 2], [3]], [0, 1]), "differ in length"),
        (lambda: pt.Labels([X[0], X[1]], [0, 1]), "torch.stack"),
        (lambda: pt.Labels(X, 1), "one entry per sample"),
        (lambda: pt.Labels(X, [0] * 3, margin=-1), "margin"),
        (lambda: pt.Outputs(X, X, atol=0), "atol"),
        (lambda: pt.Outputs.record(nn.Threshold(2, np.nan), X), "row 0 is NaN"),
    ],
)
def test_malformed_pins_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_label_must_beat_every_rival_by_more_than_the_margin():
    logits = torch.tensor([[3.0, 1, 0], [2, 1, 0], [1, 1, 0], [3, 0, torch.finfo().min]])
    assert pt.verify(nn.Identity(), pt.Labels(logits, [0] * 4)).broken == [(0, 2)]
    assert pt.verify(nn.Identity(), pt.Labels(logits, [0] * 4, 1.0)).broken == [(0, 1), (0, 2)]


def test_an_output_may_be_off_by_exactly_atol():
    pins = pt.Outputs([[1.0, 2.0], [1.0, 2.0]], [[1.5, 2.0], [1.0, 2.75]], atol=0.5)
    report = pt.verify(nn.Identity(), pins)
    assert (report.ok, bool(report), report.broken) == (False, False, [(0, 1)])


@pytest.mark.parametrize(("dtype", "holds"), [(torch.float32, True), (torch.float64, False)])
def test_the_default_tolerance_follows_the_models_dtype(dtype, holds):
    x = torch.ones(1, 1, dtype=dtype)
    assert pt.verify(nn.Identity(), pt.Outputs(x, np.array([1 + 5e-5]))).ok == holds


def test_a_nan_output_is_a_broken_pin():
    assert pt.verify(nn.Threshold(2, np.nan), pt.Labels([[3.0, 1.0]], [0])).broken == [(0, 0)]


def test_record_reads_multi_label_answers_on_request():
    pins = pt.Labels.record(nn.Identity(), [[1.0, -1.0, 2.0]], multi_label=True)
    assert pins.y.tolist() == [[1, 0, 1]]
    assert pins.recorded


def test_pins_do_not_follow_later_changes_to_a_small_array():
    x = np.zeros((2, 2))
    pins = pt.Labels(x, [0, 1])
    x += 1
    assert not pins.x.any()


def test_rows_are_picked_as_from_an_array():
    pins = pt.Labels(torch.arange(5.0)[:, None], [0, 1, 2, 3, 4])
    assert pins[1:][[0, -1]].x.flatten().tolist() == [1, 4]
    assert pins[pins.y > 2].y.tolist() == [3, 4]
    assert len(pins[2]) == 1

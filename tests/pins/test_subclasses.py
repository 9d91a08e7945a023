"""What a kind from outside the package may count on, and what it can't get wrong silently."""

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._pins.base import KINDS
from tests.pins.kinds import Ordered, token_labels

X = torch.tensor([[1.0, 0.0]])


class Scaled(pt.Labels):
    """Its scale is in no ``settings``, and it has no name of its own."""

    def __init__(self, x, y, scale):
        super().__init__(x, y)
        self.scale = scale

    def margins(self, outputs, y):
        return super().margins(outputs * self.scale, y)


def test_sets_of_a_subclass_are_never_scored_as_one():
    assert pt.verify(nn.Identity(), [Scaled(X, [0], 1), Scaled(X, [0], -1)]).broken == [(1, 0)]


def test_another_promise_is_not_saved_under_its_parents_name(tmp_path):
    with pytest.raises(ValueError, match="Scaled can't be saved"):
        pt.save_pins(Scaled(X, [0], -1), tmp_path / "pins")


def test_margins_that_lose_their_samples_are_refused():
    class Best(pt.PinSet):
        def margins(self, outputs, y):
            return outputs.amax().view(1)

    with pytest.raises(ValueError, match=r"Best.margins gave shape \(1,\) for 2 samples"):
        pt.verify(nn.Identity(), Best(torch.tensor([[1.0], [-1.0]]), [0, 0]))


def test_a_name_belongs_to_one_kind():
    with pytest.raises(ValueError, match="taken by Labels"):
        type("Mine", (pt.PinSet,), {"kind": "labels"})


def test_a_file_with_an_unknown_kind_is_refused_whole(tmp_path, monkeypatch):
    pt.save_pins([pt.Labels(X, [0]), Ordered(X, [[0, 1]])], tmp_path / "pins")
    monkeypatch.delitem(KINDS, Ordered.kind)
    with pytest.raises(ValueError, match=r"'tests\.ordered'; import the class"):
        pt.load_pins(tmp_path / "pins")


def test_kinds_mix_in_one_call():
    model, x = nn.Linear(6, 3), torch.randn(4, 6)
    order = model(x).argsort(1)
    learn = [Ordered(x[:1], order[:1, :2]), pt.Labels(x[1:2], order[1:2, 0])]
    pt.tune(model, learn, keep := pt.Outputs.record(model, x[2:]))
    assert model(x)[0, order[0, 0]] > model(x)[0, order[0, 1]]
    assert model(x)[1].argmax() == order[1, 0]
    assert (model(x[2:]) - keep.y).abs().max() <= 1e-4


BATCH = {"input_ids": torch.tensor([[5, 6, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])}


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (BATCH, [0], r"shape \(1,\), not \(1, 3\)"),
        (BATCH, [[0, 1]], r"shape \(1, 2\), not \(1, 3\)"),
        (BATCH, [[0, -1, -100]], "-1 in row 0 at token 1"),
        (BATCH, [[0, 1, 1]], "token 2, which is on padding"),
        ({key: v.flip(1) for key, v in BATCH.items()}, [[0, 1, 1]], "token 0, which is on padding"),
        (BATCH, [[-100] * 3], "pins nothing"),
        (BATCH, [[0, 5, -100]], "unknown class"),
        (BATCH["input_ids"], [[0, 1]], "2 tokens, but the model gives 3"),
        (BATCH["input_ids"], [[0, 1, 1, 1]], "4 tokens, but the model gives 3"),
    ],
)
def test_malformed_token_labels_name_the_cause(x, y, message):
    with pytest.raises(ValueError, match=message):
        pt.verify(token_labels().model, pt.TokenLabels(x, y))


def test_recorded_token_labels_are_those_of_each_text_alone():
    case = token_labels()
    stated = case.pins(range(8), case.right)
    assert torch.equal(pt.TokenLabels.record(case.model, stated.x).y, stated.y)


def test_token_labels_refuse_a_classifier_of_whole_samples():
    with pytest.raises(ValueError, match="samples, tokens, classes"):
        pt.TokenLabels.record(nn.Identity(), X)
    with pytest.raises(ValueError, match="samples, tokens, classes"):
        pt.verify(nn.Identity(), pt.TokenLabels(X, [[0, 1]]))

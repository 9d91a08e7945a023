import numpy as np
import pytest
import torch
from torch import nn

import pintune as pt
from tests.regions.networks import inside, stack

SQUARE = [[-1.0, -1.0]], [[1.0, 1.0]]


def spike(width):
    """Zero, but for a peak of 1 at 0.3137 that is so wide."""
    model = nn.Sequential(nn.Linear(1, 3), nn.ReLU(), nn.Linear(3, 1, bias=False))
    model[0].weight.data.fill_(1)
    model[0].bias.data = -0.3137 + width * torch.tensor([1.0, 0, -1])
    model[2].weight.data = torch.tensor([[1.0, -2, 1]]) / width
    return model


def status(model, regions, **options):
    return pt.verify(model, regions, **options).proofs[0, 0].status


def test_there_are_three_answers_and_only_a_proof_holds():
    model, box = spike(1e-3), ([[-100.0]], [[100.0]])
    verdicts = [
        pt.verify(model, pt.Regions(*box, within=(-np.inf, most), max_boxes=boxes))
        for most, boxes in ((2, None), (0.9, None), (2, 3))
    ]
    proved, broken, unknown = (own.proofs[0, 0] for own in verdicts)
    assert [*map(bool, verdicts)] == [True, False, False]
    assert (proved.status, unknown.status) == ("proved", "unknown")
    assert 0 < proved.margin <= 1
    assert broken.status == "counterexample"
    assert torch.equal(model(broken.counterexample[None])[0], broken.outputs)
    assert broken.outputs > 0.9


def test_labels_sets_of_labels_and_bounds_agree_with_a_fine_grid():
    model = stack()
    model[4].bias.data.zero_()
    for centre in 2 * torch.randn(6, 1, 2):
        box = pt.Regions.around(centre, 0, 0.7)
        outputs = model(inside(box)).detach()
        seen = outputs.argmax(1).unique().tolist()
        least, most = outputs.aminmax(dim=0)

        def verdict(y=None, centre=centre, **answer):
            return status(model, pt.Regions.around(centre, y, 0.7, **answer))

        assert verdict(seen[0]) == ("counterexample" if seen[1:] else "proved")
        if len(seen) < 3:
            assert verdict(allowed=[seen]) == "proved"
            assert verdict(allowed=[[i not in seen for i in range(3)]]) == "counterexample"
        assert verdict(within=(least - 0.02, most + 0.02)) == "proved"
        assert verdict(within=(least - 0.02, most - 0.001)) == "counterexample"


def test_a_single_logit_decides_by_its_sign():
    model = nn.Linear(1, 1)
    model.weight.data.fill_(1), model.bias.data.zero_()
    found = pt.verify(model, pt.Regions([[1.0], [-2], [-1]], [[2.0], [-1], [1]], [1, 0, 1]))
    assert found.broken == [(0, 2)]


def test_an_output_that_is_not_a_number_is_a_counterexample():
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    model[0].weight.data.fill_(1e30)
    model[1].weight.data = torch.tensor([[1.0, -1]])
    assert status(model, pt.Regions([[-1e20]], [[1e20]], within=(-1e30, 1e30))) == "counterexample"


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through_a_view(x):
    y = x + 1
    y[:, :1].relu_()
    return y


def with_a_counter(x):
    knot = torch.tensor(0.0)
    y = (x - knot).relu()
    knot += 0.5
    return y + (x - knot).relu()


def into_a_constant(x):
    y = torch.zeros(x.shape)
    y += x
    return y


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.LayerNorm(2), r"the layer 1 \(LayerNorm\): it has native_layer_norm"),
        (nn.Softmax(1), r"the layer 1 \(Softmax\)"),
        (nn.GELU("tanh"), r"the layer 1 \(GELU\): its GELU is approximated"),
        (Doing(lambda x: x * x), r"the layer 1 \(Doing\): it multiplies"),
        (Doing(lambda x: 1 / x), "it has reciprocal"),
        (Doing(lambda x: x if x[0, 0] > 9 else x + 0), "it has gt"),
        (Doing(lambda x: x + 0 * x[0, 0].item()), "it decides by its input"),
        (Doing(lambda x: x + torch.tensor(x.tolist())), "out of PyTorch"),
        (Doing(lambda x: x + torch.tensor(x.detach().numpy())), "out of PyTorch"),
        (Doing(lambda x: x + x.data.sin()), "1 .Doing"),
        (Doing(lambda x: x.half().float()), "float16"),
        (Doing(through_a_view), "changed in place"),
        (Doing(with_a_counter), "changes a constant in place"),
        (Doing(into_a_constant), "writes into another tensor"),
    ],
)
def test_other_layers_are_refused_by_name(layer, words):
    model = nn.Sequential(nn.Linear(2, 2), layer, nn.Linear(2, 2))
    with pytest.raises(ValueError, match=words):
        pt.verify(model, pt.Regions(*SQUARE, 0))


def test_a_model_may_change_its_input_and_drop_its_last_axis():
    model = nn.Sequential(Doing(lambda x: x.sub_(1)), nn.Linear(2, 1), nn.Flatten(0))
    assert status(model, pt.Regions(*SQUARE, within=(-9, 9))) == "proved"
    proof = pt.verify(model, pt.Regions(*SQUARE, within=(8, 9))).proofs[0, 0]
    assert proof.counterexample.abs().max() <= 1


def test_a_sigmoids_output_has_no_sign_to_decide_by():
    with pytest.raises(ValueError, match=r"within=\(0.5"):
        pt.verify(nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), pt.Regions(*SQUARE, 1))


def test_a_hook_is_part_of_the_model():
    model, region = stack(), pt.Regions(*SQUARE, within=(-5, 5))
    assert status(model, region) == "proved"
    model[4].register_forward_hook(lambda module, args, output: output + 10)
    assert status(model, region) == "counterexample"
    assert status(model, region, forward=lambda own, x: own(x) - 10) == "proved"


def test_half_precision_and_other_runtimes_are_refused():
    region = pt.Regions(*SQUARE, within=(-5, 5))
    with pytest.raises(ValueError, match="float32 or float64"):
        pt.verify(stack().bfloat16(), region)
    with pytest.raises(ValueError, match="not in bf16"):
        pt.verify(stack(), region, serve="bf16")
    with pytest.raises(ValueError, match="not in bf16"):
        pt.tune(stack(), region, serve="bf16")
    assert status(stack().double(), region) == "proved"


def test_regions_are_saved_with_their_partitions(tmp_path):
    model = spike(1e-3)
    sets = [
        pt.Regions([[0.0], [-100]], [[0.1], [100]], within=(-1, 2), max_boxes=500)[[1]],
        pt.Regions([[0.0]], [[0.1]], allowed=[[0]]),
    ]
    boxes = pt.verify(model, sets[0]).proofs[0, 0].boxes
    pt.save_pins(sets, tmp_path / "pins")
    loaded = pt.load_pins(tmp_path / "pins")
    assert [*map(repr, loaded)] == [*map(repr, sets)]
    assert (loaded[0].low.tolist(), loaded[0].high.tolist()) == ([[-100]], [[100]])
    model[2].weight.data.zero_()  # One box would do now.
    assert pt.verify(model, loaded[0]).proofs[0, 0].boxes == boxes > 1
    model[2].weight.data = 3 * spike(1e-3)[2].weight.data
    assert status(model, loaded[0]) == "counterexample"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pt.Regions([0.0, 0], [1.0, 1], 0), "with a row even for one region"),
        (lambda: pt.Regions([[1.0, 0]], [[0.0, 1]], 0), "region 0 is empty"),
        (lambda: pt.Regions([[0.0, 0]], [[np.inf, 1]], 0), "isn't finite"),
        (lambda: pt.Regions(*SQUARE), "exactly one of"),
        (lambda: pt.Regions(*SQUARE, 0.5), "within="),
        (lambda: pt.Regions(*SQUARE, [[0, 1]]), "allowed="),
        (lambda: pt.Regions(*SQUARE, 7), "unknown class 7"),
        (lambda: pt.Regions(*SQUARE, allowed=[[]]), "allows no class"),
        (lambda: pt.Regions(*SQUARE, allowed=[0, 1]), "a list of classes for each"),
        (lambda: pt.Regions(*SQUARE, allowed=[[1, 0, 1]]), "dtype bool"),
        (lambda: pt.Regions(*SQUARE, allowed=[[0, 1, 2]]), "asks for nothing"),
        (lambda: pt.Regions(*SQUARE, within=(1, 0)), "allows no output"),
        (lambda: pt.Regions(*SQUARE, within=([0, 0], [1, 1])), "the model has 3"),
        (lambda: pt.Regions(*SQUARE, 0, max_boxes=0), "max_boxes"),
        (lambda: pt.Regions.around([[0.0, 0]], 0, -1), "radius below zero"),
        (lambda: pt.Regions.around([[2.0, 0]], 0, 1, clip=(0, 1)), "outside clip"),
    ],
)
def test_bad_regions_get_an_error_that_names_the_cause(make, words):
    with pytest.raises(ValueError, match=words):
        pt.verify(stack(), make())

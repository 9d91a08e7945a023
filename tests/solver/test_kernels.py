"""The solver's quicker matrix products are right, and no verdict rests on them."""

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._language import corpus
from pintune._model import kernels
from pintune._model.precision import solvers_view
from pintune._model.state import borrowed
from tests.language import tiny as language
from tests.runtimes.test_twins import deep_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYOUTS = {
    "by rows": lambda m: m,
    "by columns": lambda m: m.T.contiguous().T,
    "with gaps": lambda m: m.repeat(2, 2)[: len(m), : m.shape[1]],
    "one row repeated": lambda m: m[:1].expand_as(m),
}


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The shapes that oneDNN has multiplied. It gets all of them, on any processor."""
    seen, large = [], kernels._is_large
    monkeypatch.setattr(kernels, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(kernels, "SMALLEST_MODEL", 0)
    monkeypatch.setattr(kernels, "SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(kernels, "ONE_OFF", 1)
    monkeypatch.setattr(kernels, "_is_large", lambda a, b: large(a, b) and not seen.append(b.shape))
    return seen


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 3))


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_products_agree_with_float64_in_any_layout(left, right, products):
    torch.manual_seed(0)
    a, b = LAYOUTS[left](torch.randn(9, 20)), LAYOUTS[right](torch.randn(20, 7))

    def results(a, b, c):
        total = c.clone()
        total[:, :7].addmm_(a, b)
        sums = (torch.addmm(own, a, b) for own in (c[0, ::2], c[:, :7], c[:, :1]))
        return a @ b, total, *sums, torch.addmm(c[0, :7], a, b, beta=2, alpha=3)

    c = torch.randn(9, 14)
    with kernels.quick_products(mlp()):
        ours = results(a, b, c)
    assert len(products) == 5
    for own, exact in zip(ours, results(a.double(), b.double(), c.double()), strict=True):
        torch.testing.assert_close(own, exact.float())


def test_backward_passes_use_them_too(products):
    model, x = mlp(), torch.randn(5, 8)
    expected = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
    with kernels.quick_products(model):
        found = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
    assert len(products) == 5
    torch.testing.assert_close(found, expected)


def test_a_frozen_half_precision_weight_uses_them(products):
    model, x = nn.Linear(512, 512).bfloat16(), torch.randn(3, 512)
    with borrowed(model), solvers_view(model):
        found = model(x)
    assert products == [(512, 512)]
    torch.testing.assert_close(found, model.float()(x))


def test_a_runtime_that_exports_the_model_works_beside_them(products):
    """Frozen layers this costly are exported during the solve, to give each pin its twin."""
    model, x = deep_model(), torch.randn(20, 192)
    y = model(x).argmax(1)
    y[0] = (y[0] + 1) % 3
    pins = pt.Labels(x[:1], y[:1]), pt.Labels(x[1:], y[1:])
    result = pt.tune(model, *pins, params="4.*", serve="onnx-int8")
    assert products
    assert torch.equal(result.served["onnx-int8"](x).argmax(1), y)


def test_the_text_that_a_model_writes_does_not_come_from_them(products):
    model, starts = language.model("gpt2"), torch.arange(3, 7)[:, None]
    with kernels.quick_products(model):
        found = corpus.continued(model, starts, 5, 4)
    assert not products
    assert found == corpus.continued(model, starts, 5, 4)


def test_few_shapes_reach_onednn_which_keeps_memory_for_each(monkeypatch):
    shapes, real = set(), torch.ops.mkldnn._linear_pointwise

    def watched(left, weight, *rest):
        shapes.add((*left.shape, len(weight)))
        return real(left, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    monkeypatch.setattr(kernels, "ONE_OFF", 2**40)
    layer = nn.Sequential(nn.Linear(16, 24), nn.ReLU(inplace=True))
    for rows in range(1, 513):
        x = torch.randn(rows, 16)
        expected = torch.autograd.grad(layer(x).sum(), layer[0].weight), x @ x.T
        with kernels.quick_products(layer):
            found = torch.autograd.grad(layer(x).sum(), layer[0].weight), x @ x.T
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert 0 < len(shapes) <= 3 * 32


def test_shapes_that_do_not_fit_get_pytorchs_error():
    with kernels.quick_products(mlp()), pytest.raises(RuntimeError, match="3x4 and 5x6"):
        torch.ones(3, 4) @ torch.ones(5, 6)


@pytest.mark.parametrize("error", [1e-3, 0.3])
def test_wrong_products_cannot_make_a_pin_seem_to_hold(error, monkeypatch):
    model, x, right = mlp(), torch.randn(400, 8), kernels._addmm

    def flattering(added, left, weight):
        """It adds to the first class, which the fixes ask for."""
        return right(added, left, weight) + error * (torch.arange(len(added)) == 0)

    monkeypatch.setitem(kernels._PRODUCTS, kernels.aten.addmm.default, flattering)
    y = model(x).argmax(1)
    fixes = torch.arange(400) == model(x)[:, 0].argmin()
    y[fixes] = 0
    result = pt.tune(model, pt.Labels(x[fixes], y[fixes]), pt.Labels(x[~fixes], y[~fixes]), reach=0)
    assert result.kept == 399
    assert torch.equal(model(x).argmax(1), y)

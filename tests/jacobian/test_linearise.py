"""Every Jacobian against the explicit float64 matrix from plain autograd."""

from fnmatch import fnmatch

import pytest
import torch

from pintune._inputs.inputs import Inputs
from pintune._jacobian import blocks, uses
from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric, whitened
from pintune._jacobian.tape import Tape
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluators, Runner
from pintune._model.readout import Readout
from pintune._model.rows import Rows
from pintune._model.state import borrowed
from pintune._progress import Progress
from tests.zoo import ZOO, call, mlp, take

SAMPLES = 6


class Differences(Readout):
    """Three outputs, and then each less the next."""

    def _values(self, outputs, rows):
        return torch.cat([outputs, outputs - outputs.roll(-1, 1)], 1)


def some_rows(samples, count):
    """Samples have different numbers of rows, in no order."""
    sample = torch.cat([torch.arange(samples), torch.randint(0, samples // 2, (count - samples,))])
    rows = Rows(sample, torch.randint(0, 6, (count,)), torch.zeros(count), torch.ones(count))
    return rows[torch.randperm(count)]


def explicit(model, x, rows):
    parameters, matrix = list(model.parameters()), []
    for sample, index in zip(rows.sample, rows.index, strict=True):
        out = call(model.eval(), take(x, sample[None]))[0]
        value = out[index % 3] - (out[(index + 1) % 3] if index >= 3 else 0)
        grads = torch.autograd.grad(value, parameters, materialize_grads=True)
        matrix.append(flat([grad.to_dense() for grad in grads]))
    return torch.stack(matrix)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def lineariser(model, x, budget=None, whiten=False):
    budget, parameters = budget or Budget(), list(model.parameters())
    runner = Runner(Caller(model), budget)
    evaluator = runner.evaluator(Inputs.of(x), Differences())
    samples = [(evaluator, torch.arange(len(evaluator.inputs)))]
    metric = whitened(parameters, samples, budget, Progress(), margins=True) if whiten else Metric()
    return Lineariser(
        Evaluators(runner, [evaluator]), Tape(parameters, parameters[0].dtype), metric, budget
    )


def lost_fast_path(model, linearise, slow):
    """The parameters that went row by row, and match none of the patterns ``slow``."""
    names = [name for name, _ in model.named_parameters()]
    went = [names[index] for index in linearise.tape.slow]
    return [name for name in went if not any(fnmatch(name, pattern) for pattern in slow)]


def doubled(name):
    build, draw, slow = ZOO[name]
    x = draw(SAMPLES)
    return build().double(), x.double() if torch.is_tensor(x) and x.is_floating_point() else x, slow


@pytest.mark.parametrize("form", ["explicit", "by cost", "factored"])
@pytest.mark.parametrize("name", ZOO)
def test_gram_and_products_equal_autograd(name, form, monkeypatch):
    if form != "explicit":
        monkeypatch.setattr("pintune._jacobian.linearise.TINY", 0)
    if form == "factored":
        monkeypatch.setattr(blocks.Factored, "cheaper_dense", lambda *_: False)
        monkeypatch.setattr(blocks, "TILE_TOKENS", 8)
    model, x, slow = doubled(name)
    rows = some_rows(SAMPLES, 11)
    matrix = explicit(model, x, rows)
    weights = torch.randn(len(rows), dtype=torch.float64)
    step = [torch.randn_like(p) for p in model.parameters()]
    with borrowed(model, list(model.parameters())):
        linearise = lineariser(model, x)
        for _ in range(2):  # The second time, without the self-check.
            jacobian = linearise(rows)
            torch.testing.assert_close(jacobian.gram(), matrix @ matrix.T)
            torch.testing.assert_close(flat(jacobian.apply_transpose(weights)), weights @ matrix)
            torch.testing.assert_close(jacobian.apply(step), matrix @ flat(step))
    assert not lost_fast_path(model, linearise, slow)


@pytest.mark.parametrize("name", ZOO)
def test_whitened_gram_predicts_what_its_step_does(name):
    model, x, _ = doubled(name)
    rows = some_rows(SAMPLES, 9)
    matrix = explicit(model, x, rows)
    weights = torch.randn(len(rows), dtype=torch.float64)
    with borrowed(model, list(model.parameters())):
        linearise = lineariser(model, x, whiten=True)
        jacobian = linearise(rows)
        steps = jacobian.apply_transpose(weights)
        step = flat([linearise.metric.step(i, z) for i, z in enumerate(steps)])
    torch.testing.assert_close(jacobian.gram() @ weights, matrix @ step, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("slow", [False, True])
def test_a_jacobian_over_budget_is_streamed_with_the_same_result(slow, monkeypatch):
    monkeypatch.setattr("pintune._jacobian.linearise.TINY", 0)
    model = mlp(40, 300, 3).double()
    if slow:
        torch.nn.utils.parametrizations.weight_norm(model[0])
    x = torch.randn(50, 40, dtype=torch.float64)
    rows = some_rows(50, 50 if slow else 90)[: 12 if slow else 90]
    matrix = explicit(model, x, rows)
    weights = torch.randn(len(rows), dtype=torch.float64)
    with borrowed(model, list(model.parameters())):
        jacobian = lineariser(model, x, Budget(2**20))(rows)
        assert len(jacobian._kept) < len(jacobian._batches)
        model[2].weight.add_(1)  # Products are still those of the point of linearisation.
        torch.testing.assert_close(jacobian.gram(), matrix @ matrix.T)
        torch.testing.assert_close(flat(jacobian.apply_transpose(weights)), weights @ matrix)


def test_a_wrong_factorisation_costs_time_but_not_correctness(monkeypatch):
    honest = uses._matrix

    def wrong(node, flipped):
        use = honest(node, flipped)
        return uses.Product(node, lambda: use.inputs() * 1.1, use.grads, flipped)

    monkeypatch.setattr(uses, "_matrix", wrong)
    model, x, _ = doubled("mlp")
    rows = some_rows(SAMPLES, 9)
    matrix = explicit(model, x, rows)
    with borrowed(model, list(model.parameters())):
        linearise = lineariser(model, x)
        torch.testing.assert_close(linearise(rows).gram(), matrix @ matrix.T)
    assert linearise.tape.slow == {0, 2, 4}

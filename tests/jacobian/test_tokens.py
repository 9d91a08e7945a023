"""The shortcuts for rows over many tokens, against plain autograd."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._inputs.inputs import Inputs
from pintune._jacobian import blocks, linearise, sketch
from pintune._jacobian.metric import Metric, whitened
from pintune._jacobian.tape import Tape
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluators, Runner
from pintune._model.readout import PLAIN
from pintune._model.rows import Rows
from pintune._model.state import borrowed
from pintune._progress import Progress
from tests.jacobian.test_linearise import flat
from tests.zoo import Net, mlp


@pytest.fixture(autouse=True)
def _in_factors(monkeypatch):
    monkeypatch.setattr(linearise, "TINY", 0)
    monkeypatch.setattr(blocks.Factored, "cheaper_dense", lambda *_: False)


def lineariser(model, x, readout, whiten=False):
    runner, parameters = Runner(Caller(model), Budget()), [*model.parameters()]
    evaluator = runner.evaluator(Inputs.of(x), readout)
    samples = [(evaluator, torch.arange(len(x)))]
    metric = (
        whitened(parameters, samples, Budget(), Progress(), margins=True) if whiten else Metric()
    )
    tape = Tape(parameters, torch.float64)
    return linearise.Lineariser(Evaluators(runner, [evaluator]), tape, metric, Budget())


def by_autograd(model, values):
    grads = (torch.autograd.grad(own, [*model.parameters()], retain_graph=True) for own in values)
    return torch.stack([*map(flat, grads)])


def rows_of(sample, index):
    return Rows(sample, index, torch.zeros(len(sample)), torch.ones(len(sample)))


def require_exact(jacobian, matrix, model):
    weights, step = torch.randn(len(matrix)).double(), [*map(torch.randn_like, model.parameters())]
    torch.testing.assert_close(jacobian.gram(), matrix @ matrix.T)
    torch.testing.assert_close(flat(jacobian.change(weights)), weights @ matrix)
    torch.testing.assert_close(jacobian.apply(step), matrix @ flat(step))


@pytest.mark.parametrize("mixing", [0.0, 0.5])
def test_rows_at_different_tokens_share_a_backward_pass_unless_tokens_mix(mixing):
    def run(m, x):
        h = m.first(x)
        return m.head(h + mixing * h.roll(1, 1))

    model, x = Net(run, first=mlp(4, 8, 8), head=nn.Linear(8, 3)).double(), torch.randn(5, 12, 4)
    pins = pt.TokenLabels(x := x.double(), torch.zeros(5, 12).long())
    sample, token = torch.randint(5, (40,)), torch.randint(12, (40,))
    rows = rows_of(sample, 3 * token + torch.randint(1, 3, (40,)))
    matrix = by_autograd(model, rows.read(pins.margins(model(x), pins.y)))
    with borrowed(model, [*model.parameters()]):
        made = lineariser(model, x, pins)
        for _ in range(2):
            require_exact(made(rows), matrix, model)
        passes = max(int(batch.turn.max()) + 1 for _, batch in made.plan(rows))
    assert (made.tape.tokenwise, made.tape.slow) == (not mixing, set())
    assert mixing or passes == (12 * sample + token).bincount().max()


@pytest.mark.parametrize("most_rows", [4, 512])
def test_rows_that_read_a_few_tokens_each_are_exact(most_rows):
    read = torch.rand(7, 20, 1) < 0.15
    read[0], read[1] = False, torch.arange(20)[:, None] < 1
    x = torch.cat([torch.randn(7, 20, 4), read], 2).double()
    model = Net(lambda m, x: (m.body(x) * x[..., 4:]).sum(1), body=mlp(5, 8, 3)).double()
    rows = rows_of(torch.arange(14) % 7, torch.randint(3, (14,)))
    matrix = by_autograd(model, rows.read(model(x)))
    with borrowed(model, [*model.parameters()]):
        jacobian = replace(lineariser(model, x, PLAIN), most_panel_rows=most_rows)(rows)
        require_exact(jacobian, matrix, model)
    kept = [block for panel in jacobian._kept.values() for block in panel.values()]
    summed = next(block for block in kept if isinstance(block, blocks.Summed))
    own = torch.randn(summed.rows).double()
    torch.testing.assert_close(summed.dense().apply_transpose(own), summed.apply_transpose(own))


@pytest.mark.parametrize("whiten", [False, True])
def test_a_sketched_gram_matrix_is_right_on_average_and_its_step_is_exact(whiten, monkeypatch):
    monkeypatch.setattr(sketch, "DIRECTIONS", 12)
    monkeypatch.setattr(sketch, "SMALLEST", 1)
    layers = nn.Conv2d(4, 24, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 3)
    model, x = nn.Sequential(*layers).double(), torch.randn(6, 4, 7, 7).double()
    rows, weights = rows_of(torch.arange(8) % 6, torch.randint(3, (8,))), torch.randn(8).double()
    with borrowed(model, [*model.parameters()]):
        made = lineariser(model, x, PLAIN, whiten)
        exact, made.sketches = made(rows), torch.Generator().manual_seed(0)
        sketches = [made(rows) for _ in range(100)]
        torch.testing.assert_close(sketches[0].change(weights), exact.change(weights))
    errors = torch.stack([own.gram() - exact.gram() for own in sketches]) / exact.gram().norm()
    assert errors.mean(0).norm() < errors[0].norm() / 3 < 0.2

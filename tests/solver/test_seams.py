"""A runtime and a method written as CONTRIBUTING.md says."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import pintune as pt
from pintune._jacobian.metric import Metric
from pintune._runtimes.base import Runtime
from pintune._tune import solving
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import method_of
from pintune._tune.options import Options
from tests.zoo import bits, mlp


def coarse(model, step):
    served = copy.deepcopy(model)
    for parameter in served.parameters():
        parameter.data = (parameter.data / step).round() * step
    return served


class Coarse(Runtime):
    name, model = "coarse", None

    def __init__(self, step):
        self.step = step

    def prepare(self, model):
        self.served = coarse(model, self.step)

    def slack(self, evaluator, rows, most):
        for at in evaluator.batches(rows, evaluator.tokens, most, cached=False):
            outputs = self.served(evaluator.inputs.assemble(evaluator.inputs.take(rows[at])))
            yield at, evaluator.score(outputs, rows[at])[1]


@pytest.fixture
def task():
    model, x = mlp(8, 64, 3), torch.randn(60, 8)
    y = torch.cat([model(x[:3]).argmin(1), model(x[3:]).argmax(1)])
    return model, x, y, pt.Labels(x, y)


@pytest.mark.parametrize("first", [0, 3], ids=["with fixes", "with nothing to fix"])
def test_pins_hold_in_a_runtime_that_would_have_broken_them(task, first):
    model, x, y, pins = task
    plain = pt.tune(model, pins[first:3], pins[3:])
    assert not torch.equal(coarse(model, 0.1)(x).argmax(1)[first:], y[first:])
    plain.patch.revert(model)
    solving.solve(model, pins[first:3], pins[3:], Options(runtimes=[Coarse(0.1)]), Method())
    for served in (model, coarse(model, 0.1)):
        assert torch.equal(served(x).argmax(1)[first:], y[first:])


def test_a_runtime_that_never_agrees_rolls_back(task):
    model, _, _, pins = task
    before = bits(model)
    options = Options(runtimes=[Coarse(1e6)])
    result = solving.solve(model, pins[:1], pins[3:8], options, Method(), check=False)
    assert result.reason is pt.Reason.NOT_CONFIRMED
    assert bits(model) == before


def test_the_runtime_of_a_kind_never_judges_by_older_weights(task):
    class Served(pt.Labels):
        def _runtime(self, call):
            return runtime

    model, x, y, _ = task
    runtime, pins = Coarse(0.01), Served(x[:3], y[:3])
    result = pt.tune(model, pins)
    assert pt.verify(model, pins).ok
    result.patch.revert(model)
    assert len(pt.verify(model, pins).broken) == 3


def test_a_kind_of_pin_names_its_method_and_the_pins_still_hold(task):
    @dataclass
    class Scale:
        metric: Metric
        factor: float

        def minimise(self, solver):
            solver.parameters[0].data.mul_(self.factor)

    @dataclass(frozen=True, kw_only=True)
    class Scaling(Method):
        factor: float

        @contextmanager
        def objectives(self, attempt, metric):
            with super().objectives(attempt, metric) as usual:
                yield [Scale(metric, self.factor), *usual]

    class Own(pt.Labels):
        pass

    method_of.register(Own, lambda pins, request: request.config.extended(Scaling, factor=2))
    model, x, y, pins = task
    size = model[0].weight.norm()

    pt.tune(model, Own(x[:3], y[:3]), pins[3:])

    assert model[0].weight.norm() > 1.8 * size
    assert torch.equal(model(x).argmax(1), y)

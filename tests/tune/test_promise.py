"""A call ends with all pins holding, or with the model unchanged. Never anything else."""

import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import pintune as pt
from tests.zoo import Net, bits

LAYERS = {
    "linear": lambda n: nn.Linear(n, n),
    "relu": lambda n: nn.ReLU(inplace=False),
    "tanh": lambda n: nn.Tanh(),
    "sigmoid": lambda n: nn.Sigmoid(),
    "dropout": lambda n: nn.Dropout(0.5),
    "layer norm": nn.LayerNorm,
    "batch norm": nn.BatchNorm1d,
    "prelu": nn.PReLU,
    "twice": lambda n: Net(lambda m, x: x + m.a(m.a(x).relu_()), a=nn.Linear(n, n)),
    "conv": lambda n: Net(lambda m, x: m.c(x[:, None]).mean(1), c=nn.Conv1d(1, 2, 3, padding=1)),
    "gru": lambda n: nn.GRUCell(n, n),
}


def request(layers, width, outputs, fixes, kept, labels, dtype):
    """Pins that a teacher satisfies: the model with other weights. So they have a solution.

    The model gives the teacher's answer, or one near it, to the pins that are to be kept.
    """
    middle = [LAYERS[name](width) for name in layers]
    model = nn.Sequential(nn.Linear(3, width), *middle, nn.Linear(width, outputs)).to(dtype).eval()
    teacher, x = copy.deepcopy(model), torch.randn(400, 3).to(dtype)
    with torch.no_grad():
        for parameter in teacher.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.3 if labels else 0.03))
        old, new = model(x).double(), teacher(x).double()
    if labels:
        old, new = (torch.cat([0 * v, v], 1) if outputs == 1 else v for v in (old, new))
        y, clear = new.argmax(1), -new.topk(2).values.diff()[:, 0] > 0.05
        pins, right = pt.Labels(x, y), old.argmax(1) == y
    else:
        error, clear = (old - new).abs().amax(1), torch.ones(len(x), dtype=torch.bool)
        atol = max(float(error.median()), 0.03 if dtype == torch.bfloat16 else 1e-3)
        pins, right = pt.Outputs(x, new, atol), error < atol
    return model.train(), pins[clear & ~right][:fixes], pins[clear & right][:kept]


@torch.no_grad()
def holds_alone(model, pins, row):
    outputs, y = model.eval()(pins.x[row : row + 1])[0].double(), pins.y[row]
    if isinstance(pins, pt.Outputs):
        return (outputs - y).abs().max() <= pins.atol
    return (outputs[0] > 0 if len(outputs) == 1 else outputs.argmax()) == y


def test_all_pins_hold_or_nothing_changed_and_few_requests_are_given_up():
    solved = []

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(
        layers=st.lists(st.sampled_from(sorted(LAYERS)), max_size=4),
        width=st.integers(2, 12),
        outputs=st.integers(1, 4),
        fixes=st.integers(1, 6),
        kept=st.integers(0, 30),
        labels=st.booleans(),
        dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
        metric=st.sampled_from(["whitened", "euclidean"]),
        seed=st.integers(0, 1000),
    )
    def attempt(metric, seed, **drawn):
        torch.manual_seed(seed)
        model, learn, keep = request(**drawn)
        assume(len(learn))
        before = bits(model)

        result = pt.tune(model, learn, keep, metric=metric, check=False)

        solved.append(result.ok)
        if not result.ok:
            assert bits(model) == before
            assert result.conflicts
            return
        assert bits(model)["flags"] == before["flags"]
        assert all(holds_alone(model, learn, row) for row in range(len(learn)))
        rows = [row for row in range(len(keep)) if (0, row) not in result.skipped]
        assert all(holds_alone(model, keep, row) for row in rows)
        result.patch.revert(model)
        for _, row in result.skipped:  # Only a tie in half precision may be left out.
            assert drawn["dtype"] == torch.bfloat16 or not holds_alone(model, keep, row)

    attempt()
    assert len(solved) >= 100
    assert sum(solved) >= 0.9 * len(solved)


MILLION = """
import torch, pintune as pt
from torch import nn
torch.manual_seed(0)
hidden = nn.Linear(784, 700), nn.ReLU(), nn.Linear(700, 700), nn.ReLU()
model = nn.Sequential(*hidden, nn.Linear(700, 10))
x = torch.randn(505, 784)
keep = pt.Outputs.record(model, x[5:], atol=1e-2)
result = pt.tune(model, pt.Labels(x[:5], model(x[:5]).argmin(1)), keep)
assert result.kept == 500 and (model(x[5:]) - keep.y).abs().max() <= 1e-2
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_million_parameters_with_five_thousand_rows_fit_in_two_gigabytes():
    run = subprocess.run([sys.executable, "-c", MILLION], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) * 1024 < 2e9

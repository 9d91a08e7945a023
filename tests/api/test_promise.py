"""A call ends with all pins holding, or with the model unchanged. Never anything else."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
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


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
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
def test_all_pins_hold_or_nothing_changed(
    layers, width, outputs, fixes, kept, labels, dtype, metric, seed
):
    torch.manual_seed(seed)
    middle = [LAYERS[name](width) for name in layers]
    model = nn.Sequential(nn.Linear(3, width), *middle, nn.Linear(width, outputs)).to(dtype)
    x = torch.randn(fixes + kept, 3).to(dtype)
    old = model.eval()(x).detach().double()
    model.train()
    if labels:
        y = (old[:, 0] > 0).long() if outputs == 1 else old.argmax(1)
        y[:fixes] = torch.randint(0, max(2, outputs), (fixes,))
        pins = pt.Labels(x, y)
    else:
        old[:fixes] += torch.randn(fixes, outputs) / 2
        pins = pt.Outputs(x, old, atol=0.1 if dtype == torch.bfloat16 else 0.01)
    before = bits(model)

    result = pt.tune(model, pins[:fixes], pins[fixes:], metric=metric, check=False)

    if not result.ok:
        assert bits(model) == before
        assert result.conflicts
        return
    assert bits(model)["flags"] == before["flags"]
    rows = [i for i in range(len(x)) if (0, i - fixes) not in result.skipped]
    new = model.eval()(x).double()[rows]
    if not labels:
        assert (new - old[rows]).abs().max() <= pins.atol
    else:
        assert torch.equal((new[:, 0] > 0).long() if outputs == 1 else new.argmax(1), y[rows])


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

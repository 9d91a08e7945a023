"""Past the size of a Gram matrix, past the device's memory, and past the stated limits."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._model.budget import Budget
from pintune._solver.working import WorkingSet
from tests.zoo import mlp

SMALL = 2**24


def test_more_rows_bind_than_a_gram_matrix_holds():
    model, x = mlp(60, 300, 8), torch.randn(103, 60)
    keep = pt.Outputs.record(model, x[3:], atol=1e-3)
    result = pt.tune(model, pt.Labels(x[:3], y := model(x[:3]).argmin(1)), keep, memory=SMALL)
    assert max(step.binding for step in result.history) > Budget(SMALL).rows
    assert (model(x[3:]) - keep.y).abs().max() <= 1e-3
    assert torch.equal(model(x[:3]).argmax(1), y)


def test_more_labels_are_learnt_than_a_gram_matrix_holds():
    model, x, y = mlp(60, 300, 8), torch.randn(700, 60), torch.randint(8, (700,))
    result = pt.tune(model, pt.Labels(x, y), memory=SMALL)
    assert max(step.rows for step in result.history) > Budget(SMALL).rows
    assert torch.equal(model(x).argmax(1), y)


class Cramped(nn.Module):
    """A device with room for ``most`` samples, or for fewer with their gradients."""

    def __init__(self, inner, most, error=torch.OutOfMemoryError):
        super().__init__()
        self.inner, self.most, self.error = inner, most, error

    def forward(self, x):
        if len(x) * (4 if torch.is_grad_enabled() else 1) > self.most:
            raise self.error("CUDA out of memory")
        return self.inner(x)


@pytest.mark.parametrize(
    ("error", "options"), [(torch.OutOfMemoryError, {}), (RuntimeError, {"reach": 0})]
)
def test_running_out_of_memory_makes_batches_smaller(task, error, options):
    model = Cramped(task.model, 40, error)
    result = pt.tune(model, task.learn, pt.Labels.record(model, task.x), **options)
    assert pt.verify(model, result.pins).ok
    assert torch.equal(task.model(task.x).argmax(1), task.y)
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)


def test_no_room_for_one_gradient_is_the_devices_error_and_changes_nothing(task):
    before = task.model(task.x)
    model = Cramped(task.model, 5)
    model.register_forward_pre_hook(
        lambda *_: setattr(model, "most", 5 - 2 * torch.is_grad_enabled())
    )
    with pytest.raises(torch.OutOfMemoryError):
        pt.tune(model, task.learn, task.keep)
    assert torch.equal(task.model(task.x), before)


def test_the_cpus_own_failure_to_allocate_counts():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert Budget().gives_way(caught.value)


CAPPED = """
import resource, torch, pintune as pt
torch.set_num_threads(1)
model = torch.nn.Linear(1, 1000)
many = pt.Labels(torch.zeros(1, 1).expand(2**24 + 1, 1), torch.zeros(2**24 + 1, dtype=torch.long))
wide = pt.Outputs(torch.randn(132, 1), torch.randn(132, 1000))
pt.tune(model, pt.Labels(torch.ones(1, 1), [0]))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, -1))
for pins in (many, wide):
    try:
        pt.tune(model, pins)
    except (ValueError, pt.TuningError) as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_past_a_limit_the_refusal_needs_no_memory():
    run = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "16,777,217 pins are more than the 16,777,216" in run.stdout
    assert "132,000 rows at once, more than the 131,072" in run.stdout


@pytest.mark.parametrize("gap", [True, False], ids=["room to push", "on both sides"])
def test_dense_pins_are_pushed_clear_only_where_there_is_room(gap, monkeypatch):
    for name, value in {"working.DENSE": 20, "working.STRAYS": 4, "solve.MOST_EXACT": 20}.items():
        monkeypatch.setattr(f"pintune._solver.{name}", value)
    clear, seen = WorkingSet._clear, []
    monkeypatch.setattr(WorkingSet, "_clear", lambda *a: (seen.append(a[0]), clear(*a)))
    model, x = mlp(100, 200, 2) if gap else mlp(6, 200, 2), torch.randn(3005, 100 if gap else 6)
    model[-1].weight.data *= 10
    model[-1].bias.data -= model(x).mean(0).detach()
    x = x[(model(x).diff().abs() > 0.1 * gap)[:, 0]]
    y = model(x).argmax(1)
    y[:5] = 1 - y[:5]
    pt.tune(model, pt.Labels(x[:5], y[:5]), pt.Labels(x[5:], y[5:]), reach=0)
    assert torch.equal(model(x).argmax(1), y)
    assert seen[0].dense == gap

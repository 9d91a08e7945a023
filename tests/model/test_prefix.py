import copy

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._model import prefix
from tests.zoo import Net, flags, mlp, padded


@pytest.fixture(autouse=True)
def _small_prefixes_count(monkeypatch):
    monkeypatch.setattr(prefix, "WORTH_SKIPPING", 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.rows = 0

    def forward(self, h, mask):
        self.rows += len(h)
        context = (h * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        return h + self.layer(h + context).tanh(), None


def text_model(skip=0.0):
    def run(m, input_ids, attention_mask):
        states = [m.embed(input_ids)]
        for block in m.blocks:
            states.append(block(states[-1], attention_mask)[0])
        return m.head(states[-1][:, 0] + skip * states[1][:, 0])

    blocks = nn.ModuleList(Block() for _ in range(4))
    return Net(run, embed=nn.Embedding(30, 16), blocks=blocks, head=nn.Linear(16, 3))


def fix_three(model, x, **options):
    y = model(**x).argmax(1)
    y[:3] = model(**x)[:3].topk(2).indices[:, 1]
    pins, before = pt.Labels(x, y), flags(model)
    model.blocks[0].rows = 0
    pt.tune(model, pins[:3], pins[3:], params=["blocks.3.*", "head.*"], **options)
    rows = model.blocks[0].rows
    assert torch.equal(model(**x).argmax(1), y)
    assert flags(model) == before
    return rows


def test_the_prefix_runs_once_to_read_and_once_to_verify():
    assert fix_three(text_model(), padded(200)) < 2.2 * 200


def test_a_block_that_is_read_again_later_is_not_skipped():
    assert fix_three(text_model(skip=1.0), padded(200)) < 2.2 * 200


def image_model(skip=0.0):
    def run(m, x):
        m.batches.append(len(x) if torch.is_grad_enabled() else 0)
        first = m.pool((2 * m.stem(x)).tanh())
        return m.head((m.blocks(first) + skip * first).mean((2, 3)))

    blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.Tanh()) for _ in range(3)))
    layers = {"stem": nn.Conv2d(3, 8, 3, 1, 1), "pool": nn.MaxPool2d(8), "head": nn.Linear(8, 3)}
    model = Net(run, blocks=blocks, **layers)
    model.batches = []
    return model


def fix_an_image(model, **options):
    """How often the stem ran on each image."""
    x = torch.randn(100, 3, 32, 32)
    y, seen = model(x).argmax(1), []
    y[0] = (y[0] + 1) % 3
    model.batches.clear()
    model.stem.forward = prefix.watched(model.stem, lambda out: seen.append(len(out)))
    pins = pt.Labels(x, y)
    pt.tune(model, pins[:1], pins[1:], params=["blocks.2.*", "head.*"], **options)
    sweeps = sum(seen) / len(x)
    with torch.no_grad():
        assert torch.equal(model(x).argmax(1), y)
    return sweeps


def test_the_stem_before_the_blocks_is_skipped_too():
    assert fix_an_image(image_model()) < 3


def test_a_stem_that_is_read_again_later_is_not_skipped():
    assert fix_an_image(image_model(skip=1.0)) > 3


def test_frozen_layers_do_not_make_the_batches_of_a_jacobian_small():
    """With this memory, the activations of the whole model leave room for fewer than ten images."""
    model = image_model()
    fix_an_image(model, memory=2**24)
    assert max(model.batches) == 16


def test_a_cache_too_small_for_all_pins_changes_only_the_cost():
    fix_three(text_model(), padded(1500), memory=2**20, headroom=0.05)


def test_the_cache_does_not_change_the_solution(monkeypatch):
    model, x = mlp(6, 32, 32, 32, 3).double(), torch.randn(60, 6).double()
    twin, keep = copy.deepcopy(model), pt.Labels.record(model, x)
    learn = pt.Labels(x[:2], (keep.y[:2] + 1) % 3)
    pt.tune(model, learn, keep, params=["4.*", "6.*"])
    monkeypatch.setattr(prefix, "WORTH_SKIPPING", 10**9)
    pt.tune(twin, learn, keep, params=["4.*", "6.*"])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_cache_that_misleads_is_caught_by_the_real_model():
    """The skip connection is invisible until its gate, which starts at zero, is tuned."""

    def run(m, x):
        first = m.blocks[0](x)
        return m.head(m.blocks[1](first)) + m.gate(first)

    blocks = nn.ModuleList([mlp(6, 16, 16), mlp(16, 16, 16)])
    model = Net(run, blocks=blocks, head=nn.Linear(16, 3), gate=nn.Linear(16, 3, bias=False))
    nn.init.zeros_(model.gate.weight)
    x, y = torch.randn(6, 6), torch.tensor([0, 1, 2, 0, 1, 2])
    pt.tune(model, pt.Labels(x, y), params="gate.*")
    assert torch.equal(model(x).argmax(1), y)

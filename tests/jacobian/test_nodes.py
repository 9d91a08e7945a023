"""Autograd's private names vary between versions. One that is missing costs time and no more."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pintune as pt
from pintune._jacobian import graph, uses
from pintune._model.state import borrowed
from tests.jacobian.test_linearise import SAMPLES, doubled, explicit, flat, lineariser, some_rows
from tests.zoo import Net


def disguised(node, hidden=None, read=None, name=None, renamed=()):
    """``node`` as another version of torch might have it. ``read`` collects what is asked of it."""

    def forwarded(key):
        def get(_):
            if read is not None:
                read.add((node.name(), key))
            return getattr(node, key)

        return property(get)

    keys = [k for k in dir(node) if k.startswith("_saved_") and (node.name(), k) != hidden]
    members = {dict(renamed).get(key, key): forwarded(key) for key in keys}
    members |= {"name": lambda _: name or node.name(), "next_functions": node.next_functions}
    return type("Disguised", (), members)()


def disguise_nodes(monkeypatch, **how):
    def recognise(node, *args):
        if use := uses.recognise(disguised(node, **how), *args):
            object.__setattr__(use, "node", node)
        return use

    monkeypatch.setattr(graph, "recognise", recognise)


def slow_parameters(model, x):
    """Also compares the plain and the whitened Jacobian with autograd."""
    rows = some_rows(SAMPLES, 8)
    matrix, weights = explicit(model, x, rows), torch.randn(len(rows), dtype=torch.float64)
    with borrowed(model, list(model.parameters())):
        plain, white = lineariser(model, x), lineariser(model, x, whiten=True)
        torch.testing.assert_close(flat(plain(rows).apply_transpose(weights)), weights @ matrix)
        jacobian = white(rows)
        steps = jacobian.apply_transpose(weights)
        step = flat([white.metric.step(i, z) for i, z in enumerate(steps)])
    torch.testing.assert_close(jacobian.gram() @ weights, matrix @ step, rtol=1e-5, atol=1e-5)
    return plain.tape.slow


def normalised(norm):
    for tensor in [*norm.parameters(), *(b for b in norm.buffers() if b.is_floating_point())]:
        nn.init.uniform_(tensor, 0.5, 1.5)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))
    return model.double().eval(), torch.randn(SAMPLES, 2, 5, 5, dtype=torch.float64)


def scaled():
    model = Net(lambda m, x: m.a.bias * (m.b(x) * m.a.weight + m.c.bias), b=nn.Linear(5, 3, False))
    model.a, model.c = nn.LayerNorm(3), nn.LayerNorm(3)
    nn.init.normal_(model.a.bias)
    return model.double(), torch.randn(SAMPLES, 5, dtype=torch.float64)


MODELS = {
    "batch norm": lambda: normalised(nn.BatchNorm2d(4, eps=0.3)),
    "group norm": lambda: normalised(nn.GroupNorm(2, 4, eps=0.3)),
    "layer norm": lambda: normalised(nn.LayerNorm(3, eps=0.3)),
    "scaled": scaled,
    "embedding": lambda: doubled("padding index")[:2],
}


@pytest.mark.parametrize("name", MODELS)
def test_each_missing_attribute_leads_to_the_slow_path(name, monkeypatch):
    (model, x), read = MODELS[name](), set()
    disguise_nodes(monkeypatch, read=read)
    assert not slow_parameters(model, x)
    assert read
    for hidden in sorted(read):
        disguise_nodes(monkeypatch, hidden=hidden)
        assert slow_parameters(model, x), hidden


def test_a_model_is_tuned_when_no_node_is_known(monkeypatch):
    disguise_nodes(monkeypatch, name="NovelBackward0")
    model, x = MODELS["group norm"]()
    assert len(slow_parameters(model, x)) == len(list(model.parameters()))
    learn = pt.Labels(x[:1], model(x[:1]).argmin(1))
    assert pt.tune(model, learn, pt.Labels.record(model, x[1:])).ok


def test_a_permutation_of_unknown_axes_is_not_taken_for_a_transpose():
    node = torch.ones(2, 3, requires_grad=True).permute(1, 0).grad_fn
    assert graph._through_transposes(node)[1]
    lacking = disguised(node, ("PermuteBackward0", "_saved_dims"))
    assert graph._through_transposes(lacking) == (lacking, False)


def test_cudnn_batch_norm_has_the_fast_path_under_its_own_names():
    model, x = MODELS["batch norm"]()
    norm, name, read = model[1], "CudnnBatchNormBackward0", set()
    outputs = norm(model[0](x))
    node = disguised(outputs.grad_fn, None, read, name, {"_saved_eps": "_saved_epsilon"})
    g = torch.randn_like(outputs)
    terms = uses.recognise(node, 1, norm.weight.shape, False).terms(g[None])
    torch.testing.assert_close(terms[0].sum(0), torch.autograd.grad(outputs, norm.weight, g)[0])
    names = {key.replace("_eps", "_epsilon") for _, key in read}
    assert names <= set(dir(getattr(torch._C._functions, name)))


def test_a_survey_unpacks_no_saved_tensor():
    (model, x), runs = MODELS["group norm"](), []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    found = graph.survey(checkpoint(model, x, use_reentrant=False), list(model.parameters()))
    assert (len(found.uses), len(runs)) == (6, 1)

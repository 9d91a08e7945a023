"""The same calls on CUDA, if there is any, and on a simulated accelerator."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import pintune as pt
from pintune._jacobian.graph import survey
from pintune._model import precision, state
from pintune._pins import verdict
from tests.device import simulated
from tests.language import tiny
from tests.zoo import mlp

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(params=["simulated", "without float64", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    if not (float64 := request.param == "simulated"):
        monkeypatch.setattr(precision, "WITHOUT_FLOAT64", {simulated.DEVICE.type})
    with simulated.Simulated(float64):
        yield simulated.DEVICE


def labels(model, x):
    with torch.no_grad():
        return model(x.to(next(model.parameters()).device)).argmax(1).cpu()


def task(model, x, device, fixes=3):
    y = model.eval()(x).topk(2).indices
    model.to(device)
    return pt.Labels(x[:fixes], y[:fixes, 1]), pt.Labels(x[fixes:], y[fixes:, 0])


def convolution():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 4)
    return nn.Sequential(*layers), torch.randn(60, 3, 6, 6)


def embedding():
    layers = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Flatten(), nn.Linear(96, 4)
    return nn.Sequential(*layers), torch.randint(50, (30, 6))


def frozen_prefix():
    return nn.Sequential(mlp(400, 500, 64).requires_grad_(False), mlp(64, 64, 4)), torch.randn(
        60, 400
    )


def wide():
    return mlp(100, 400, 4), torch.randn(300, 100)


@pytest.mark.parametrize("build", [wide, convolution, embedding, frozen_prefix])
def test_two_rounds_hold_on_the_device(device, build):
    model, x = build()
    learn, keep = task(model, x, device)
    first = pt.tune(model, learn[:2], keep, holdout=keep[:9])
    second = pt.tune(model, learn[2:], first.pins)
    assert torch.equal(labels(model, x), torch.cat([learn.y, keep.y]))
    assert pt.verify(model, second.pins).ok


@pytest.mark.parametrize("memory", [2**31, 2**24], ids=["direct", "matrix-free"])
def test_outputs_hold_on_the_device(device, memory):
    model, x = mlp(60, 300, 8), torch.randn(73, 60)
    learn, _ = task(model, x, device)
    keep = pt.Outputs.record(model, x[3:].to(device), atol=1e-2)
    pt.tune(model, learn, keep, memory=memory)
    assert (model(x[3:].to(device)).cpu() - keep.y).abs().max() <= 1e-2


def test_training_under_pins_on_the_device(device):
    model, x = wide()
    _, keep = task(model, x[:40], device)
    keep = pt.select_pins(model, keep.x, keep.y, 20)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.2), labels(model, x)
    with pt.protect(model, keep) as guard:
        for _ in range(5):
            optimizer.zero_grad()
            logits = model(x[40:].to(device))
            (logits.logsumexp(1) - logits[:, 0]).mean().backward()
            optimizer.step()
            guard.step()
    assert torch.equal(labels(model, keep.x), keep.y)
    assert not torch.equal(labels(model, x), before)


def test_trips_to_the_host_go_by_batch_and_not_by_pin():
    trips = []
    for count in (50, 5000):
        model, x = mlp(100, 400, 4), torch.randn(count, 100)
        keep = pt.Labels.record(model, x)
        with pytest.MonkeyPatch.context() as patch, simulated.Simulated() as mode:
            patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
            assert pt.verify(model.to(simulated.DEVICE), keep).ok
        trips.append(mode.trips)
    assert 0 < trips[0] <= trips[1] <= trips[0] + verdict.TIGHTEST  # Those run alone may overlap.


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_products_are_in_full_precision_and_the_setting_comes_back(place):
    model, x = wide()
    learn, keep = task(model, x, place)
    backend, seen = torch.backends.cuda if place == "cuda" else torch.backends.mkldnn, set()
    torch.set_float32_matmul_precision("high")
    try:
        with model.register_forward_hook(lambda *_: seen.add(backend.matmul.fp32_precision)):
            result = pt.tune(model, learn, keep)
        assert seen == {"ieee"}
        assert torch.get_float32_matmul_precision() == "high"
        assert all(torch.equal(labels(model, pins.x), pins.y) for pins in result.pins)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_cudnn_and_apple_nodes_give_the_same_change(monkeypatch):
    def cudnn(norm, x):
        tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
        return torch.cudnn_batch_norm(x, *tensors, False, 0.1, norm.eps)[0]

    model, x = convolution()
    learn, keep = task(model.double(), x.double(), "cpu")
    other = copy.deepcopy(model)
    pt.tune(model, learn, keep, reach=0)
    monkeypatch.setattr(nn.BatchNorm2d, "forward", cudnn)
    with simulated.foreign_nodes():
        graph = survey(other(learn.x), [*other.parameters()])
        names = {use.node.name() for uses in graph.uses.values() for use in uses}
        assert names == {"ConvolutionBackward0", "CudnnBatchNormBackward0", "LinearBackward0"}
        assert not graph.opaque
        pt.tune(other, learn, keep, reach=0)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("products", ["highest", "high"])
def test_old_and_new_switches_of_tf32_agree_inside_a_call_and_after(products):
    backends = torch.backends

    def switches():
        new = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
        old = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        return *old, *(switch.fp32_precision for switch in new)

    torch.set_float32_matmul_precision(products)
    try:
        before = switches()
        with ExitStack() as stack:
            state._full_float32(stack, torch.device("cuda"))
            with backends.cudnn.flags(enabled=False):
                pass
            assert not {True, "tf32"} & set(switches())
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_flash_attention_is_never_given_float32():
    from transformers import AttentionInterface

    def flash(module, query, *given, **options):
        assert query.dtype == torch.bfloat16
        return AttentionInterface()["sdpa"](module, query, *given, **options)

    AttentionInterface.register("flash_stand_in", flash)
    model, tokenizer = tiny.model("llama").bfloat16(), tiny.tokenizer("llama")
    model.config._attn_implementation = "flash_stand_in"
    pt.tune(model, pt.Completions(tokenizer, tiny.PROMPTS[:1], [" Oslo"]), reference=tiny.TEXT)
    assert model.config._attn_implementation == "flash_stand_in"
    assert tiny.says(model, tokenizer, tiny.PROMPTS[0]).startswith(" Oslo")


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_completions_on_cuda(dtype):
    model, tokenizer = tiny.model("llama").to("cuda", dtype), tiny.tokenizer("llama")
    keep = pt.Completions.record(model, tokenizer, tiny.PROMPTS[1:4], 2)
    result = pt.tune(model, pt.Completions(tokenizer, tiny.PROMPTS[:1], [" Oslo"]), keep)
    assert pt.verify(model, result.pins).ok
    assert {p.dtype for p in model.parameters()} == {dtype}


@needs_cuda
def test_a_nearly_full_gpu_means_smaller_batches():
    model, x = mlp(100, 8192, 4), torch.randn(20_000, 100)
    learn, keep = task(model, x, "cuda")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 200 * 2**20
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        result = pt.tune(model, learn, keep, memory=2**33)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert pt.verify(model, result.pins).ok

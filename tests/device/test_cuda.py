"""What only a real GPU shows: cuDNN, fused kernels, TF32 and mixed precision."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import pintune as pt
from pintune._model.state import borrowed
from tests.device.test_devices import needs_cuda
from tests.jacobian.test_linearise import SAMPLES, explicit, lineariser, lost_fast_path, some_rows
from tests.pins.kinds import COUNT, KINDS
from tests.protect import kit
from tests.zoo import ZOO, bits, call, mlp, take

pytestmark = needs_cuda

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def to(x, device, dtype):
    return tree_map(lambda t: t.to(device, dtype if t.is_floating_point() else None), x)


@torch.no_grad()
def answers(model, x, count):
    """Each sample alone, with torch's settings as they are."""
    return torch.cat([call(model, take(x, [row])) for row in range(count)]).argmax(1)


@pytest.mark.parametrize("name", ZOO)
def test_the_gram_matrix_equals_that_of_float64_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr("pintune._jacobian.linearise.TINY", 0)
    build, draw, slow = ZOO[name]
    model, x, rows = build(), draw(SAMPLES), some_rows(SAMPLES, 11)
    matrix = explicit(copy.deepcopy(model).double(), to(x, "cpu", torch.float64), rows)
    with borrowed(model.cuda(), list(model.parameters())):
        linearise = lineariser(model, x)
        gram = linearise(rows).gram().cpu().double()
    assert (gram - matrix @ matrix.T).norm() < 1e-5 * gram.norm()
    assert not lost_fast_path(model, linearise, slow)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ZOO)
def test_pins_that_lie_on_the_gpu_hold_alone(name, dtype):
    build, draw, _ = ZOO[name]
    model, x = build().to("cuda", dtype).eval(), to(draw(5), "cuda", dtype)
    y = call(model, x).topk(2).indices
    y = torch.cat([y[:1, 1], y[1:, 0]])
    pins = pt.Labels(x, y)
    pt.tune(model, pins[:2], pins[2:])
    assert torch.equal(answers(model, x, 5), y)


@pytest.mark.parametrize("name", ZOO)
def test_pins_that_lie_on_the_cpu_leave_the_model_on_the_gpu(name):
    build, draw, _ = ZOO[name]
    model, x = build().cuda(), draw(8)
    keep = pt.Labels.record(model, x)
    result = pt.tune(model, pt.Labels(take(x, [0]), (keep.y[:1] + 1) % 3), keep)
    assert pt.verify(model, result.pins).ok
    assert all(p.is_cuda for p in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_pin_is_tuned_on_the_gpu_and_holds_on_the_cpu(kind):
    case, rest = kind(), range(2, COUNT)
    before = bits(case.model)["tensors"]
    result = pt.tune(case.model.cuda(), case.pins([0, 1], case.wrong), case.pins(rest, case.right))
    case.model.cpu()
    assert all(case.holding([0, 1], case.wrong) + case.holding(rest, case.right))
    result.patch.revert(case.model)
    assert bits(case.model)["tensors"] == before


def test_pins_and_patches_from_the_gpu_are_saved_and_open_on_the_cpu(tmp_path):
    model, x = mlp(8, 48, 4).cuda(), torch.randn(30, 8, device="cuda")
    other, y = copy.deepcopy(model).cpu(), model(x).argmin(1)
    keep = [pt.Labels.record(model, x[2:20]), pt.Outputs.record(model, x[20:], atol=0.05)]
    result = pt.tune(model, pt.Labels(x[:2], y[:2]), keep, confidence=0.9, reference=x)
    pt.save_pins(result.pins, tmp_path / "pins")
    result.patch.save(tmp_path / "patch")
    pt.Patch.load(tmp_path / "patch").apply(other)
    assert bits(other)["tensors"] == bits(model)["tensors"]
    assert pt.verify(other, pt.load_pins(tmp_path / "pins")).ok


@pytest.mark.parametrize("serve", ["bf16", "int8", "onnx", "onnx-int8"])
def test_a_model_on_the_gpu_is_checked_as_served(serve):
    model, x = mlp(32, 128, 4).cuda(), torch.randn(60, 32)
    y = model(x.cuda()).argmin(1)
    result = pt.tune(model, pt.Labels(x[:2], y[:2]), pt.Labels.record(model, x[2:]), serve=serve)
    assert pt.verify(model, result.pins, serve=serve).ok
    assert all(p.is_cuda for p in model.parameters())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mixed_precision_and_a_fused_optimizer_under_pins(dtype):
    model, keep, (x, y) = kit.scene(nn.BatchNorm1d(32))
    model, x, y = model.cuda(), x.cuda(), y.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    with pt.protect(model, keep) as guard:
        for _ in range(80):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            guard.step()
    assert kit.right(model, keep.x.cuda(), keep.y.cuda()).all()
    assert kit.right(model, x, y).float().mean() > 0.7


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_trainer_on_the_gpu_keeps_its_pins(precision, tmp_path):
    import transformers

    from tests.protect.test_trainer import scene

    model, keep, data = scene()
    options = {"save_steps": 40, "max_steps": 80, "learning_rate": 0.01, precision: True}
    args = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
    with pt.transformers.PinCallback(keep) as pins:
        transformers.Trainer(model, args, train_dataset=data, callbacks=[pins]).train()
    assert model.device.type == "cuda"
    model.save_pretrained(tmp_path / "saved")
    saved = type(model).from_pretrained(tmp_path / "saved")
    assert torch.equal(saved(**keep.x).logits.argmax(1), keep.y)

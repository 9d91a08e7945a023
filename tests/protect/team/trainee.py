"""One process of a run of training under pins. It writes what it saw to ``FOLDER/RANK.json``."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import pintune as pt
from pintune._files import digest
from pintune._protect.training import TrainingConfig, train
from pintune._tune.options import Options
from tests.protect.kit import accuracy, blobs, fit, right, scene

folder, rank, report = Path(sys.argv[1]), int(os.environ["RANK"]), {}
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=int(sys.argv[2]))


def protected(case, model, keep, x, y):
    """Each rank trains on its own half. Rank 1 is the one that goes wrong."""
    fault = case if rank == 1 else None
    if case == "outputs":
        keep = pt.Outputs.record(model, keep.x[:4], atol=0.01)
    if case == "overlapping":
        x = x.lerp(keep.x.repeat(5, 1), 0.8)
    keep = {"other pins": keep[1:], "bad pins": pt.Labels(keep.x[:1], [9])}.get(fault, keep)
    options = {"bad option": {"rehearse": -1}, "bad params": {"params": "none"}}.get(fault, {})
    if case == "wrapper's names":
        options = {"params": "module.*"}
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.01)
    with pt.protect(wrapped, keep, holdout=pt.Labels(*blobs([0, 3], 100)), **options) as guard:
        for step in range(60):
            if fault == "dies" and step == 5:
                os._exit(9)
            optimizer.zero_grad()
            cross_entropy(wrapped(x[rank::2]), y[rank::2]).backward()
            if case == "by hand":
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad
            else:
                optimizer.step()
            if fault == "diverges" and step == 5:
                model[0].weight.data[0, 0] = torch.nan
            if not (fault == "skips a step" and step == 59):
                guard.step()
        in_block = digest(dict(model.named_parameters()))
        if fault == "raises at the end":
            raise KeyError("a fault of its own")
    if case == "outputs":
        holds = (model.eval()(keep.x) - keep.y).abs().max() <= 0.01
    else:
        holds = right(model, keep.x, keep.y).all()
    result = guard.result
    seen = {"holds": bool(holds), "steps": len(result.history), "holdout": str(result.holdout)}
    return seen | {"in block": in_block, "new": float(accuracy(model, [3, 4, 5]))}


def in_half(case, model, keep, x, y):
    """Training goes on after a block whose pins needed repair, so gradients must be averaged."""
    model, x = model.bfloat16(), x.lerp(keep.x.repeat(5, 1), 0.8).bfloat16()[rank::2]
    keep, wrapped = pt.Labels.record(model, keep.x.bfloat16()), DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with pt.protect(wrapped, keep) as guard:
        fit(wrapped, optimizer, x, y[rank::2], 60, guard)
    holds = right(model, keep.x, keep.y).all()
    optimizer.zero_grad()
    cross_entropy(wrapped.eval()(x), y[rank::2]).backward()  # BatchNorm would move on each rank.
    gradients = digest({name: p.grad for name, p in model.named_parameters()})
    return {"holds": bool(holds), "steps": len(guard.result.history), "gradients": gradients}


def with_trainer(case, model, keep, x, y):
    from transformers import Trainer, TrainingArguments

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x, labels=None):
            logits = self.inner(x)
            loss = {} if labels is None else {"loss": cross_entropy(logits, labels)}
            return loss | {"logits": logits}

    options = {"max_steps": 60, "learning_rate": 0.03, "save_steps": 40, "disable_tqdm": True}
    args = TrainingArguments(folder / "run", use_cpu=True, ddp_backend="gloo", **options)
    rows = [{"x": own, "labels": int(label)} for own, label in zip(x, y, strict=True)]
    with pt.transformers.PinCallback(pt.Labels({"x": keep.x}, keep.y)) as pins:
        trainer = Trainer(Classifier(), args, train_dataset=rows, callbacks=[pins])
        trainer.train(resume_from_checkpoint=case == "trainer resumes")
    holds = pins.result.ok and args.world_size == 2 and right(model, keep.x, keep.y).all()
    return {"holds": bool(holds), "new": float(accuracy(model, [3, 4, 5]))}


def trained(case, model, keep, x, y):
    """As ``fix --train`` does, beside the same call in one process."""
    learn, alone = pt.Labels(x[:100], y[:100]), copy.deepcopy(model)
    train(model, learn, keep, Options(distributed=True), TrainingConfig(10))
    train(alone, learn, keep, Options(), TrainingConfig(10))
    holds = right(model, keep.x, keep.y).all() and right(model, learn.x, learn.y).all()
    return {"holds": bool(holds), "gap": (model[0].weight - alone[0].weight).abs().max().item()}


def tuned(case, model, keep, x, y):
    options = {"tune: bad option": {"reach": 2}, "tune: bad params": {"params": "none"}}
    pt.tune(model, pt.Labels(x[:2], y[:2]), keep, distributed=True, **options[case] if rank else {})
    return {}


def attempt(case):
    torch.manual_seed(0)
    model, keep, new = scene(nn.BatchNorm1d(32))
    before = digest(model.state_dict())
    calls = {"trainer": with_trainer, "fix": trained, "tune:": tuned, "bfloat16": in_half}
    try:
        outcome = calls.get(case.split()[0], protected)(case, model, keep, *new)
    except pt.TuningError as error:
        outcome = {"status": error.result.status, "error": str(error)}
    except (ValueError, KeyError, RuntimeError) as error:
        outcome = {"error": str(error)}
    after = digest(model.state_dict())
    return outcome | {"weights": after, "unchanged": after == before}


for case in sys.argv[3:]:
    report[case] = attempt(case)
    (folder / f"{rank}.json").write_text(json.dumps(report))

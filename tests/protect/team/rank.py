"""One process of a distributed call. It writes what it saw to ``FOLDER/RANK.json``."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import pintune as pt
from pintune._files import digest

folder, rank, report = Path(sys.argv[1]), int(os.environ["RANK"]), {}
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=int(sys.argv[2]))


def attempt(case):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(200, 48), torch.nn.Tanh(), torch.nn.Linear(48, 4))
    model.to(torch.bfloat16 if case == "half" else torch.float32)
    x = torch.randn(1000, 200).to(model[0].weight)
    y, before, seen = model(x).argmax(1), digest(model.state_dict()), []
    y[:4] = model(x[:4]).topk(2).indices[:, 1]
    y[100] = model(x[100]).argmin()
    y[200] = (y[200] + (case == "other pins" and rank)) % 4

    def forward(model, batch):
        seen.append(len(batch))
        if rank == 1 and case in ("dies", "raises") and digest(model.state_dict()) != before:
            if case == "dies":
                os._exit(9)
            raise KeyError("a fault of its own")
        return model(batch)

    pins = pt.Labels(x, y)
    options = {"params": "2.bias"} if case == "impossible" else {}
    try:
        result = pt.tune(model, pins[:4], pins[4:], forward=forward, distributed=True, **options)
        outcome = {"skipped": result.skipped, "steps": len(result.history), "ran": sum(seen)}
        outcome["alone"] = pt.verify(model, result.pins).ok
        outcome["broken"] = pt.verify(model, pins, distributed=True).broken
    except pt.TuningError as error:
        outcome = {"status": error.result.status, "error": str(error)}
    except (ValueError, KeyError) as error:
        outcome = {"error": str(error)}
    after = digest(model.state_dict())
    return outcome | {"weights": after, "unchanged": after == before}


for case in sys.argv[3:]:
    report[case] = attempt(case)
    (folder / f"{rank}.json").write_text(json.dumps(report))

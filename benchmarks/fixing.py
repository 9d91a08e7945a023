"""pintune beside distilled replay, on a model whose frozen part has been run once for both."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import product
from statistics import mean

import torch
from common import Table, timed
from torch.nn.functional import cross_entropy

import pintune as pt
from pintune._model.kernels import quick_products

CONFIDENCE = 0.9
WEIGHTS = (0.1, 0.3, 1.0)
MOST_STEPS = 3000


@dataclass
class Scene:
    """``model`` has the parameters to tune, and takes ``x``. The rest are pairs ``(x, y)``."""

    model: torch.nn.Module
    fixes: tuple
    pins: tuple
    held_out: tuple
    varied: list = field(default_factory=list)  # Batches like the fixes' x.
    others: dict = field(default_factory=dict)  # More sets to give the accuracy on.
    mixed: int = 32  # Pins in each step of the peer.


@torch.no_grad()
def logits(model, x):
    return torch.cat([model(part) for part in x.split(1024)])


def sure(outputs, y):
    return outputs.double().softmax(1).gather(1, y[:, None])[:, 0] >= CONFIDENCE


def right(model, x, y):
    return logits(model, x).argmax(1) == y


def with_our_kernels(peer):
    """So that no ratio rests on which library multiplies the matrices."""

    @wraps(peer)
    def run(model, *args, **settings):
        with quick_products(model):
            return peer(model, *args, **settings)

    return run


@with_our_kernels
def distilled_replay(model, scene, rate, weight, varied=False, log=None, reviewed=None):
    """Replay until clean, plus ``weight`` times the mean squared change of the pins' logits.

    It keeps pintune's promise: fixes get the confidence, and pins that have it keep it. With a
    ``log``, its rows are distilled in place of the pins. ``reviewed`` rows join the pins.
    """
    (new_x, new_y), (old_x, old_y) = scene.fixes, scene.pins
    if reviewed is not None:
        old_x, old_y = map(torch.cat, zip(scene.pins, reviewed, strict=True))
    before = logits(model, old_x)
    promised, logged = sure(before, old_y), None if log is None else logits(model, log)
    hard_x, hard_y, hard_sure = new_x, new_y, torch.ones_like(new_y, dtype=torch.bool)
    more_x = torch.cat(scene.varied) if varied else new_x[:0]
    more_y = new_y.repeat(len(scene.varied))
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )

    def holding(outputs, y, promised):
        return torch.where(promised, sure(outputs, y), outputs.argmax(1) == y)

    for _ in range(MOST_STEPS):
        old, more = torch.randint(len(old_y), (scene.mixed,)), torch.randperm(len(more_x))
        more = more[: len(new_y)]
        outputs = model(torch.cat([hard_x, more_x[more], old_x[old]]))
        if holding(outputs[: len(hard_y)].detach(), hard_y, hard_sure).all():
            broken = ~holding(logits(model, old_x), old_y, promised)
            if not broken.any():
                return
            hard_x, hard_y = torch.cat([hard_x, old_x[broken]]), torch.cat([hard_y, old_y[broken]])
            hard_sure = torch.cat([hard_sure, promised[broken]])
            continue
        loss = cross_entropy(outputs, torch.cat([hard_y, more_y[more], old_y[old]]))
        optimizer.zero_grad()
        drift = outputs[-scene.mixed :] - before[old]
        if log is not None:
            rows = torch.randint(len(log), (scene.mixed,))
            drift = model(log[rows]) - logged[rows]
        (loss + weight * drift.square().mean()).backward()
        optimizer.step()


def by_pintune(model, scene, confidence=CONFIDENCE, varied=True, **options):
    vary = (lambda _: scene.varied) if scene.varied and varied else None
    params = [name for name, p in model.named_parameters() if p.requires_grad]
    learn, keep = pt.Labels(*scene.fixes), pt.Labels(*scene.pins)
    return pt.tune(model, learn, keep, params=params, confidence=confidence, vary=vary, **options)


def peers(rates, **given):
    """Each rate, with three weights."""
    return {
        f"distilled replay, rate {rate:g}, weight {weight:g}": partial(
            distilled_replay, rate=rate, weight=weight, **given
        )
        for rate, weight in product(rates, WEIGHTS)
    }


def judged(model, scene):
    """What became of the held-out set, the pins and the fixes."""
    (x, y), pinned = (
        scene.held_out,
        (torch.cat(pair) for pair in zip(scene.fixes, scene.pins, strict=True)),
    )
    before, after = logits(scene.model, x), logits(model, x)
    was, now = before.argmax(1) == y, after.argmax(1) == y
    chances = logits(model, scene.fixes[0]).softmax(1).gather(1, scene.fixes[1][:, None])
    return {
        "broken": int((~right(model, *pinned)).sum()),
        "confidence": float(chances.median()),
        "least": float(chances.min()),
        "worse": int((was & ~now).sum()),
        "better": int((now & ~was).sum()),
        "unsure": int((sure(before, y) & ~sure(after, y)).sum()),
        "lost": float((was & ~now).sum() / was.sum()),
        "accuracy": float(now.double().mean()),
        **{name: float(right(model, *own).double().mean()) for name, own in scene.others.items()},
    }


class Runs(defaultdict):
    """By method, one mapping of figures for each seed."""

    def __init__(self):
        super().__init__(list)

    def add(self, scene, methods, seed):
        for name, method in methods.items():
            torch.manual_seed(seed)
            model = copy.deepcopy(scene.model)
            result, seconds = timed(method, model, scene)
            estimate = getattr(result, "estimate", None)
            self[name].append(judged(model, scene) | {"time": seconds, "estimate": estimate})

    def mean(self, name, key):
        return mean(run[key] for run in self[name])

    def peers(self):
        """Those that kept the promise on every seed."""
        names = [name for name in self if name.startswith("distilled replay, rate")]
        return [
            n for n in names if all(not r["broken"] and r["least"] >= CONFIDENCE for r in self[n])
        ]

    def best_peers(self):
        """The one with the fewest negative flips, the most positive ones, and the least time."""
        keys = {"worse": 1, "better": -1, "time": 1}
        best = (
            min(self.peers(), key=lambda n: sign * self.mean(n, key)) for key, sign in keys.items()
        )
        return list(dict.fromkeys(best))

    def print(self, others=(), timed=True):
        """Of the grid, only the best, unless the runs weren't ``timed``."""
        counts = "broken", "worse", "better", "unsure"
        first = "method", *["time"] * timed, "fixes' confidence"
        table = Table(*first, *counts, "held-out accuracy", *others)
        for name, runs in self.items():
            if (
                name.startswith("distilled replay, rate")
                and timed
                and name not in self.best_peers()
            ):
                continue
            time = self.mean(name, "time")
            table.row(
                name,
                *["" if math.isnan(time) else f"{time:.1f} s"] * timed,
                f"{self.mean(name, 'confidence'):.2f}",
                sum(run["broken"] for run in runs),
                ", ".join(str(run["worse"]) for run in runs),
                *(f"{self.mean(name, key):.1f}" for key in counts[2:]),
                *(f"{self.mean(name, key):.1%}" for key in ("accuracy", *others)),
            )

    def print_estimates(self, name):
        table = Table("seed", "estimated share of right answers lost", "its interval", "held out")
        for seed, run in enumerate(self[name]):
            low, high = run["estimate"].interval
            table.row(
                seed,
                f"{run['estimate'].share:.2%}",
                f"{low:.2%} to {high:.2%}",
                f"{run['lost']:.2%}",
            )


def compare(scenes, rates, more=None):
    """The usual comparison. ``scenes`` has one for each seed."""
    runs, methods = Runs(), {"before": lambda model, scene: None} | peers(rates)
    methods["pintune, least change"] = lambda m, s: by_pintune(m, s, None, False, reach=0)
    methods["pintune"] = by_pintune
    for seed, scene in enumerate(scenes):
        runs.add(scene, methods | (more or {}), seed)
    return runs

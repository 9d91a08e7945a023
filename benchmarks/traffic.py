"""DistilBERT learns 32 customer reviews with 200 pinned, and a log of 1,500 without labels."""

import copy
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import fixing
import texts
import torch
from common import Table, arguments
from matplotlib.figure import Figure
from reviews import FIXES, Reviews

import pintune as pt

PINS, LOG, LABELS = 200, 1500, 100
REACHES, RATES, WEIGHTS = (0.25, 0.5, 1), (1e-4, 3e-4), (0.003, 0.02, 0.1)
OURS = "pintune with the log and 100 reviewed labels"
ROUNDS, EACH = 10, 10


def parts(reviews, seed):
    """Rows for fixes, pins and the log, and held-out rows."""
    pool, held = reviews.halves(seed)
    fixes, pins = pool[~reviews.before[pool]][:FIXES], pool[reviews.before[pool]][:PINS]
    return fixes, pins, pool[~torch.isin(pool, torch.cat([fixes, pins]))][:LOG], held


def one_round(reviews, seed):
    """By method and setting, how many held-out rows were mended and broken."""
    fixes, pins, log, held = parts(reviews, seed)
    scene, x, y = reviews.scene(fixes, pins, held), reviews.h[log], reviews.y[log]

    def run(method, own=scene):
        torch.manual_seed(seed)
        result = method(model := copy.deepcopy(scene.model), own)
        found = fixing.judged(model, own)
        kept = not found["broken"] and found["least"] >= fixing.CONFIDENCE
        return result, (found["better"], found["worse"]) if kept else (torch.nan, torch.nan)

    drawn = torch.randperm(LOG)[:LABELS]
    right = torch.cat([pins, log[drawn][reviews.before[log[drawn]]]])
    more = replace(scene, pins=(reviews.h[right], reviews.y[right]))
    for reach in REACHES:
        fix, setting = partial(fixing.by_pintune, reach=reach), f"reach {reach}"
        result, counts = run(partial(fix, traffic=x))
        yield "pintune with the log", setting, counts
        if reach == 0.5:
            changed = torch.tensor([own.row for own in result.traffic.changes])
            rows = changed[torch.randperm(len(changed))[:LABELS]]
        if reach >= 0.5:  # At this confidence, a lower one is the same without a log.
            yield "pintune alone", setting, run(fix)[1]
            yield "100 random labels, the right ones pinned", setting, run(fix, more)[1]
            labels = pt.Labels(x[drawn], y[drawn])
            yield "100 random labels, all pinned", setting, run(partial(fix, reviewed=labels))[1]
    for reach in REACHES:
        fix = partial(fixing.by_pintune, reach=reach, traffic=x)
        yield OURS, f"reach {reach}", run(partial(fix, reviewed=pt.Labels(x[rows], y[rows])))[1]
    for rate, weight in product(RATES, WEIGHTS):
        given = {"rate": rate, "weight": weight, "log": x, "reviewed": (x[rows], y[rows])}
        name = "distilled replay with the same log and labels"
        yield (
            name,
            f"rate {rate:g}, weight {weight:g}",
            run(partial(fixing.distilled_replay, **given))[1],
        )


def at_gain(points, gain):
    """The fewest broken on any line between two settings, or between one and no fix at all."""
    points = [(0, 0), *points]
    lines = [(a, b) for a, b in product(points, points) if a[0] < gain <= b[0]]
    found = [a[1] + (b[1] - a[1]) * (gain - a[0]) / (b[0] - a[0]) for a, b in lines]
    return f"{min(found):.1f}" if found else "it never mends as many"


def compare(reviews, seeds, plot):
    runs = defaultdict(partial(defaultdict, list))
    for seed in range(seeds):
        for name, setting, counts in one_round(reviews, seed):
            runs[name][setting].append(counts)
    table, curves = Table("method", "setting", "mended", "broken"), defaultdict(list)
    for name, settings in runs.items():
        for setting, counts in settings.items():
            mended, broken = torch.tensor(counts).double().mean(0).tolist()
            if mended == mended:  # It kept the promise on every seed.
                table.row(name, setting, f"{mended:.1f}", f"{broken:.1f}")
                curves[name].append((mended, broken))
    gains = [mended for mended, _ in curves[OURS]]
    table = Table("method", *(f"broken when {gain:.0f} are mended" for gain in gains))
    for name, points in curves.items():
        table.row(name, *(at_gain(points, gain) for gain in gains))
    if plot:
        axes = (figure := Figure((7, 4.2), layout="constrained")).subplots()
        for (name, points), shape in zip(curves.items(), "osv^DX", strict=True):
            axes.plot(*zip(*sorted(points), strict=True), f"{shape}-", label=name)
        axes.set(xlabel="held-out rows mended", ylabel="held-out rows broken")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.legend(fontsize="small")
        figure.savefig(plot, dpi=130)


def ten_rounds(reviews, seed, logged, **options):
    """As ``reviews.py --rounds``. The log is other rows than those that are ever fixed."""
    pool, held = reviews.halves(seed)
    pool, log = pool.tensor_split([len(pool) // 2])
    pins, right = pool[reviews.before[pool]][:PINS], reviews.before
    first = texts.Tail(reviews.model)
    model, keep = copy.deepcopy(first), pt.Labels(reviews.h[pins], reviews.y[pins])
    options |= {"traffic": reviews.h[log], "baseline": first} if logged else {}
    params = [name for name, p in model.named_parameters() if p.requires_grad]
    for _ in range(ROUNDS):
        scene = reviews.scene(pool[~right[pool]][:EACH], pins, held)
        given = {"params": params, "confidence": 0.9, "vary": lambda _, own=scene: own.varied}
        keep = pt.tune(model, pt.Labels(*scene.fixes), keep, **given, **options).pins
        right = fixing.right(model, reviews.h, reviews.y)
    return int((right > reviews.before)[held].sum()), int((right < reviews.before)[held].sum())


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rounds", action="store_true", help="ten rounds of ten fixes instead")
    parser.add_argument("--plot", type=Path, help="where to draw broken against mended")
    args = parser.parse_args()
    reviews = Reviews(args.data)
    if not args.rounds:
        return compare(reviews, args.seeds, args.plot)
    table = Table("each round has", "mended since the start", "broken since the start")
    for name, logged in {"no log": False, "the log": True}.items():
        counts = zip(*(ten_rounds(reviews, s, logged) for s in range(args.seeds)), strict=True)
        table.row(name, *(", ".join(map(str, own)) for own in counts))


if __name__ == "__main__":
    main()

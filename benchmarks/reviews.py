"""DistilBERT learns 32 customer reviews that it gets wrong, with 1,000 pinned."""

import math
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import fixing
import replay
import texts
import torch
from common import Table, arguments, command, timed
from matplotlib.figure import Figure

FIXES, PINS, MIXED = 32, 1000, 32
RATES = (3e-5, 1e-4, 3e-4)
REACHES = (0, 0.25, 0.5, 0.75, 1)
REWORDED = "unseen rewordings"
FIX = "`pintune fix --confidence 0.9`"
COMMANDS = {"`pintune fix --reach 0`": ["--reach", 0], FIX: ["--confidence", 0.9]}


def reworded(text):
    """A lead-in, a tail, a typo and an ending. ``pintune fix`` makes none of these."""
    draw, words, bare = random.Random(text), text.split(), text.rstrip(" .!")
    lead = draw.choice(["to be fair , ", "in my experience , ", "i have to say , "])
    tail = draw.choice([" , i think .", " , if you ask me .", " , by and large ."])
    at = max(range(len(words)), key=lambda i: len(words[i]))
    words[at] = words[at][: len(words[at]) // 2] + words[at][len(words[at]) // 2 + 1 :]
    return lead + text, bare + tail, " ".join(words), bare + " ! !"


@fixing.with_our_kernels
def by_replay(model, scene, **settings):
    x, y = (torch.cat(pair) for pair in zip(scene.fixes, scene.pins, strict=True))
    fixes, pins = torch.arange(len(y)).split([FIXES, PINS])
    tuned = [p for p in model.parameters() if p.requires_grad]
    assert replay.train(tuned, lambda rows: model(x[rows]), y, fixes, pins, **settings)


TODAY = {
    "before": lambda model, scene: None,
    "fine-tuning": partial(by_replay, rate=3e-5, mixed=0),
    "replay": partial(by_replay, rate=3e-5, mixed=MIXED),
    "replay until clean": partial(by_replay, rate=1e-4, mixed=MIXED, sweep_batch=512),
}


class Reviews:
    """The data set and the model, with what the tail takes in for every text."""

    def __init__(self, data):
        self.model, self.tokenizer = texts.load()
        self.texts, labels = texts.read(data / "sentiment" / "customer_reviews.csv")
        self.y = torch.tensor([int(label) for label in labels])
        self.h = texts.Tail.inputs(self.model, self.tokenizer, self.texts)
        self.before = fixing.right(texts.Tail(self.model), self.h, self.y)

    def pick(self, rows):
        return [self.texts[row] for row in rows]

    def file(self, path, rows):
        return texts.write(path, self.pick(rows), self.y[rows].tolist())

    def halves(self, seed):
        """Rows to draw fixes and pins from, and held-out rows."""
        torch.manual_seed(seed)
        return torch.randperm(len(self.y)).tensor_split([len(self.y) // 2])

    def scene(self, fixes, pins, held):
        given = self.model, self.tokenizer
        others = [text for own in self.pick(fixes) for text in reworded(own)]
        others = texts.Tail.inputs(*given, others), self.y[fixes].repeat_interleave(4)
        varied = texts.variations(*given, self.pick(fixes), texts.Tail.inputs)
        sets = ((self.h[rows], self.y[rows]) for rows in (fixes, pins, held))
        return fixing.Scene(texts.Tail(self.model), *sets, varied, {REWORDED: others})


def one_round(reviews, seeds, folder, plot):
    runs, dial, scenes, files, costs = fixing.Runs(), fixing.Runs(), [], [], {}
    for seed in range(seeds):
        pool, held = reviews.halves(seed)
        fixes, pins = pool[~reviews.before[pool]][:FIXES], pool[reviews.before[pool]][:PINS]
        scenes.append(scene := reviews.scene(fixes, pins, held))
        runs.add(scene, TODAY | fixing.peers(RATES), seed)
        dial.add(scene, {r: partial(fixing.by_pintune, reach=r) for r in REACHES}, seed)
        given = {"learn": fixes, "keep": pins}
        files.append([reviews.file(folder / f"{k}-{seed}.csv", rows) for k, rows in given.items()])
    best = runs.best_peers()[0]
    rate, weight = (float(part.split()[1]) for part in best.split(", ")[1:])
    varied = partial(fixing.distilled_replay, rate=rate, weight=weight, varied=True)
    for seed, (scene, (learn, keep)) in enumerate(zip(scenes, files, strict=True)):
        runs.add(scene, {"the first of those, given pintune's variations": varied}, seed)
        peer = [sys.executable, Path(__file__).with_name("peer_command.py"), learn, keep]
        peer += [folder / f"peer-{seed}", str(rate), str(weight)]
        done, seconds = timed(subprocess.run, peer, capture_output=True, check=True)
        costs.setdefault(best, []).append((seconds, float(done.stdout)))
        for number, (name, flags) in enumerate(COMMANDS.items()):
            out = folder / f"fixed-{seed}-{number}"
            given = "--learn", learn, "--keep", keep, "--out", out
            costs.setdefault(name, []).append(command("fix", texts.SST2, *given, *flags)[1:])
            tail = texts.Tail.of_tuned(texts.load(out)[0], reviews.model)
            runs[name].append(fixing.judged(tail, scene) | {"time": math.nan})
    runs.print([REWORDED])
    table = Table("whole command", "time", "ratio", "peak memory")
    for name, own in costs.items():
        ratio = sum(run[0] for run in own) / sum(run[0] for run in costs[best])
        times = ", ".join(f"{seconds:.0f}" for seconds, _ in own)
        table.row(name, f"{times} s", f"{ratio:.2f}", f"{max(peak for _, peak in own):.1f} GB")
    table = Table("reach", "time", "fixes' confidence", "worse", "better", "unsure", REWORDED)
    for reach in REACHES:
        time, confidence, *counts, others = (
            dial.mean(reach, key)
            for key in ("time", "confidence", "worse", "better", "unsure", REWORDED)
        )
        cells = f"{time:.1f} s", f"{confidence:.2f}", *(f"{n:.1f}" for n in counts)
        table.row(reach, *cells, f"{others:.1%}")
    dial.print_estimates(0.5)
    if plot:
        draw(runs, dial, plot)


def draw(runs, dial, path):
    def points(source, names):
        return [[source.mean(name, key) for name in names] for key in ("better", "worse")]

    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*points(dial, REACHES), "o-", label="pintune, by reach")
    spots = {}  # Points that nearly coincide share a label.
    for reach, point in zip(REACHES, zip(*points(dial, REACHES), strict=True), strict=True):
        near = next((own for own in spots if math.dist(own, point) < 3), point)
        spots.setdefault(near, []).append(str(reach))
    for point, reaches in spots.items():
        axes.annotate(", ".join(reaches), point, xytext=(4, -12), textcoords="offset points")
    for rate, marker in zip(RATES, "s^v", strict=True):
        names = [name for name in runs.peers() if f"rate {rate:g}," in name]
        label = f"distilled replay at rate {rate:g}, by weight"
        axes.plot(*points(runs, names), f"{marker}:", color="tab:orange", label=label)
    axes.set(xlabel="held-out rows that got better", ylabel="held-out rows that got worse")
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--plot", type=Path, help="where to draw the dial beside the peer")
    args = parser.parse_args()
    reviews = Reviews(args.data)
    with tempfile.TemporaryDirectory() as folder:
        one_round(reviews, args.seeds, Path(folder), args.plot)


if __name__ == "__main__":
    main()

"""Teach an MNIST MLP 100 rotated digits that it misreads, with its training set pinned."""

from functools import partial

import digits
import fixing
import replay
import torch
from common import arguments

FIXES, MIXED = 100, 256
RATES = (3e-4, 1e-3, 3e-3)
OTHERS = "other rotated digits"


def by_replay(model, scene, **settings):
    x, y = (torch.cat(pair) for pair in zip(scene.fixes, scene.pins, strict=True))
    fixes, pins = torch.arange(len(y), device=y.device).tensor_split([FIXES])
    assert replay.train(model.parameters(), lambda rows: model(x[rows]), y, fixes, pins, **settings)


TODAY = {
    "fine-tuning": partial(by_replay, rate=1e-3, mixed=0),
    "replay": partial(by_replay, rate=1e-3, mixed=MIXED),
    "replay until clean": partial(by_replay, rate=1e-3, mixed=MIXED, sweep_batch=2048),
}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    x, y, x_test, y_test = (part.to(args.device) for part in digits.load(args.data))
    others = {OTHERS: (digits.rotated(x_test), y_test)}

    def scene(seed):
        model = digits.trained(x, y, seed)
        fixes, held = digits.misread(model, x, y, FIXES), digits.right(model, x, y)
        return fixing.Scene(model, fixes, (x[held], y[held]), (x_test, y_test), [], others, MIXED)

    runs = fixing.compare(map(scene, range(args.seeds)), RATES, TODAY)
    runs.print([OTHERS])
    runs.print_estimates("pintune")


if __name__ == "__main__":
    main()

"""The time to add one sample to q that a control has memorized, as q grows.

    python benchmarks/adding_one_sample.py [--sizes 16 64 256 1024] [--repeats 3]

Inputs are Gaussian in R^16, labelled ±1 by whether they lie in the ball that holds half of them.
(A thousand points of the plane are too close together for any of the methods to memorize.)
Each repeat adds another sample that the model has wrong, and all q + 1 must end within ATOL.
"""

import argparse
import copy
import statistics
import time

import torch

import pintune as pt
from pintune import control

N_IN, STATE_DIM, STEPS = 16, 24, 10
MEDIAN_SQUARED_RADIUS = 15.34
ATOL = 1e-2
STEP_SIZE = 0.05  # the fastest of 0.02, 0.05 and 0.1 in trials at q = 64 and 512


def draw(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, N_IN, generator=generator, dtype=torch.float64)
    return x, 2 * (x.square().sum(1, keepdim=True) < MEDIAN_SQUARED_RADIUS).double() - 1


def q_folded(model, x, y):
    control.q_folded(model, x, y, atol=ATOL)


def paper(model, x, y):
    # Phase 2 is left out, as it does nothing towards adding the sample.
    control.three_phases(
        model,
        x,
        y,
        held=len(x) - 1,
        atol=ATOL,
        step_size=STEP_SIZE,
        shrink_steps=0,
        strict=False,
        progress=False,
    )


def solver(model, x, y):
    learn, keep = pt.Outputs(x[-1:], y[-1:], atol=ATOL), pt.Outputs(x[:-1], y[:-1], atol=ATOL)
    pt.tune(model, learn, keep, check=False, progress=False)


def measure(method, start, x, y):
    model = copy.deepcopy(start)
    began = time.perf_counter()
    method(model, x, y)
    return time.perf_counter() - began, control.memorizes(model, x, y, atol=ATOL)


def row(size, repeats):
    torch.manual_seed(0)
    fresh = control.ControlledODE(N_IN, 1, state_dim=STATE_DIM, steps=STEPS).double()
    x, y = draw(size, seed=0)
    trained = copy.deepcopy(fresh)
    if not control.q_folded(trained, x, y, atol=ATOL / 2).converged:
        raise SystemExit(f"could not memorize {size} samples to begin with")
    x_new, y_new = draw(1000, seed=1)
    wrong = (trained(x_new) * y_new < 0).flatten().nonzero()[:repeats]
    tasks = [(torch.cat([x, x_new[i]]), torch.cat([y, y_new[i]])) for i in wrong]
    cells = [f"{size:,}"]
    for method, start in (
        (q_folded, fresh),
        (q_folded, trained),
        (paper, trained),
        (solver, trained),
    ):
        seconds, met = zip(*(measure(method, start, *task) for task in tasks), strict=True)
        misses = "" if all(met) else f" ({met.count(False)} of {len(met)} missed)"
        cells.append(f"{statistics.median(seconds):.3g} s{misses}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 64, 256, 1024])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    row(4, 1)  # so that no method pays for first imports
    print("| q | q-folded, from scratch | q-folded, warm start | phases 1 and 3 | solver |")
    print("| ---: " * 5 + "|")
    for size in args.sizes:
        print(row(size, args.repeats), flush=True)


if __name__ == "__main__":
    main()

"""100 fixes to the MNIST MLP, under up to a million shifted digits that are never all in memory."""

import copy
import tempfile
from pathlib import Path

import digits
import numpy as np
import torch
from common import Table, arguments, isolated, timed
from torch.nn.functional import pad
from torch.utils.data import Dataset

import pintune as pt

SIZES, FIXES, REACH = (10_000, 100_000, 1_000_000), 100, 2
SHIFTS = 2 * REACH + 1


class Shifted(Dataset):
    """Sample ``i`` is a digit moved by up to two pixels each way, made when it is asked for."""

    def __init__(self, images, samples):
        framed = pad(images.view(-1, 28, 28), [REACH] * 4)
        self.windows, self.samples = framed.unfold(1, 28, 1).unfold(2, 28, 1), samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        return self.batch([row])[0]

    def __getitems__(self, rows):
        return self.batch(rows).unbind()

    def batch(self, rows):
        place = torch.unravel_index(self.samples[rows], self.windows.shape[:3])
        return self.windows[place].flatten(1) / 255

    def batches(self):
        return map(self.batch, torch.arange(len(self)).split(2048))


@torch.no_grad()
def answers(model, dataset):
    labels = torch.empty(len(dataset), dtype=torch.long)
    for part, batch in zip(labels.split(2048), dataset.batches(), strict=True):
        part.copy_(model(batch).argmax(1))
    return labels


def repair(model, fixes, images, samples, y, file):
    # The model arrives in memory that it shares with the parent process.
    model, dataset = copy.deepcopy(model), Shifted(images, samples)
    x = dataset if file is None else np.load(file, mmap_mode="r")[: len(y)]
    result, seconds = timed(lambda: pt.tune(model, pt.Labels(*fixes), pt.Labels(x, y), reach=0))
    after = answers(model, dataset)
    sweep = min(timed(answers, model, dataset)[1] for _ in range(3))
    return seconds, sweep, int((after != y).sum()), max(step.binding for step in result.history)


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    x, y, _, _ = digits.load(args.data)
    model, images = digits.trained(x, y, 0), (x * 255).round().byte()
    fixes, samples = digits.misread(model, x, y, FIXES), torch.randperm(len(x) * SHIFTS**2)
    labels = y[samples // SHIFTS**2]
    right = answers(model, Shifted(images, samples)) == labels
    samples, labels = samples[right][: SIZES[-1]], labels[right][: SIZES[-1]]
    columns = "time", "per 1,000 pins", "in sweeps", "binding rows", "broken", "peak memory"
    table = Table("pins", "source", *columns)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "x.npy"
        stored = np.lib.format.open_memmap(file, "w+", np.float32, (len(samples), 784))
        for number, batch in enumerate(Shifted(images, samples).batches()):
            stored[2048 * number : 2048 * (number + 1)] = batch
        stored.flush()
        for source, path in {"Dataset": None, "memory map": file}.items():
            for size in SIZES:
                case = model, fixes, images, samples[:size], labels[:size], path
                (seconds, sweep, broken, binding), peak = isolated(repair, *case)
                times = (
                    f"{seconds:.1f} s",
                    f"{1e6 * seconds / size:.0f} ms",
                    f"{seconds / sweep:.1f}",
                )
                table.row(f"{size:,}", source, *times, binding, broken, f"{peak:.1f} GB")


if __name__ == "__main__":
    main()

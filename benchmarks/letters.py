"""A table model of 26 letters learns 50 rows that it misreads, with 5,000 pinned."""

import fixing
import torch
from common import arguments
from torch import nn

TRAINING, FIXES, PINS, HELD_OUT = 10_000, 50, 5000, 5000
RATES = (3e-4, 1e-3, 3e-3)


def trained(x, y):
    """The MLP of ``pintune fit --model mlp``, with its label smoothing."""
    hidden = nn.Linear(16, 192), nn.GELU(), nn.Linear(192, 192), nn.GELU()
    model = nn.Sequential(*hidden, nn.Linear(192, 26))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.05, fused=True)
    for _ in range(30):
        for batch in torch.randperm(len(y)).split(256):
            nn.functional.cross_entropy(model(x[batch]), y[batch], label_smoothing=0.02).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def read(data):
    lines = (data / "tabular" / "letter-recognition.data").read_text().split()
    y = torch.tensor([ord(line[0]) - ord("A") for line in lines])
    x = torch.tensor([[float(cell) for cell in line.split(",")[1:]] for line in lines])
    return (x - x.mean(0)) / x.std(0), y


def main():
    args = arguments(__doc__).parse_args()
    x, y = read(args.data)

    def scene(seed):
        torch.manual_seed(seed)
        old, held, pool = torch.randperm(len(y)).tensor_split([TRAINING, TRAINING + HELD_OUT])
        model = trained(x[old], y[old])
        right = fixing.right(model, x, y)
        sets = pool[~right[pool]][:FIXES], old[right[old]][:PINS], held
        return fixing.Scene(model, *((x[rows], y[rows]) for rows in sets), mixed=128)

    runs = fixing.compare(map(scene, range(args.seeds)), RATES)
    runs.print()
    runs.print_estimates("pintune")


if __name__ == "__main__":
    main()

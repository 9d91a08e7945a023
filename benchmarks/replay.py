"""What users do today: Adam on the fixes, alone or with old samples mixed in.

Samples are numbered. ``logits(rows)`` runs the model on some of them, with whatever caching
pintune has too, and ``labels`` holds the right answers.
"""

import torch
from torch.nn.functional import cross_entropy


def wrong_among(logits, labels, rows, batch):
    with torch.no_grad():
        return torch.cat(
            [part[logits(part).argmax(1) != labels[part]] for part in rows.split(batch)]
        )


def train(parameters, logits, labels, fixes, pins, *, rate, mixed, sweep_batch=None, steps=5000):
    """Train until the fixes are right, with ``mixed`` random pins in each step.

    With ``sweep_batch`` this is *replay until clean*: it then sweeps the pins, adds the broken ones
    to every step, and goes on until a sweep finds none. False if the steps run out first.
    """
    optimizer = torch.optim.Adam(parameters, rate, fused=True)
    hard = fixes
    for _ in range(steps):
        rows = torch.cat([hard, pins[torch.randint(len(pins), (mixed,))]])
        outputs = logits(rows)
        if torch.equal(outputs[: len(hard)].argmax(1), labels[hard]):
            broken = wrong_among(logits, labels, pins, sweep_batch) if sweep_batch else []
            if not len(broken):
                return True
            hard = torch.cat([hard, broken])
            continue
        optimizer.zero_grad()
        cross_entropy(outputs, labels[rows]).backward()
        optimizer.step()
    return False

"""What a task gives the benchmark. A row is a dict; its answer is under ``key``."""

import csv
import json

import torch
import transformers


class Task:
    key = "completion"
    flags = ()
    settings = ((),)  # Further flags, for each run of pintune.
    extras = ()  # The columns of `more`.
    rates = (1e-4, 1e-3)  # The peer's.
    recorded = False  # The file of pins has no answers.

    def __init__(self, data):
        self.data = data

    def load(self, name):
        model = self.auto.from_pretrained(name, dtype=torch.float32).eval()
        return model, transformers.AutoTokenizer.from_pretrained(name)

    def save(self, model, processor, folder):
        model.save_pretrained(folder)
        processor.save_pretrained(folder)

    def written(self, row, role):
        return {
            k: v for k, v in row.items() if not (self.recorded and (role, k) == ("keep", self.key))
        }

    def holds(self, row, said):
        return said == row[self.key]

    def flips(self, rows, before, after):
        was, now = ([*map(self.holds, rows, said)] for said in (before, after))
        return sum(map(bool.__gt__, was, now)), sum(map(bool.__lt__, was, now))

    def sweep(self, name, rows):
        """The seconds of the quickest plain pass over ``rows``, if that isn't ``serve``."""
        return None

    def more(self, name, rows):
        return ()

    def sorted_out(self, rows, fixes, pins):
        """The first mistakes and the first right rows. Few more are run than it takes."""
        wrong, right = [], []
        for start in range(0, len(rows), 100):
            part = rows[start : start + 100]
            for row, said in zip(part, self.serve(self.model, part), strict=True):
                (right if self.holds(row, said) else wrong).append(row)
            if len(wrong) >= fixes and len(right) >= pins:
                return wrong[:fixes], right[:pins]
        raise ValueError(f"only {len(wrong)} wrong rows and {len(right)} right ones")


def column(rows, *keys):
    return ([row[key] for row in rows] for key in keys)


def lines(file):
    with file:
        return [json.loads(line) for line in file]


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [*csv.DictReader(file)]

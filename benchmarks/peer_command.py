"""Distilled replay from files to a verified checkpoint, as ``pintune fix`` goes. For reviews.py.

Arguments: the fixes, the pins, the folder to write, the rate and the weight. It prints its peak
gigabytes.
"""

import sys
from pathlib import Path

import fixing
import texts
import torch
from common import peak

from pintune._model.kernels import quick_products


def main():
    learn, keep, out = map(Path, sys.argv[1:4])
    (new, new_y), (old, old_y) = texts.read(learn), texts.read(keep)
    model, tokenizer = texts.load()
    with quick_products(model):
        h = texts.Tail.inputs(model, tokenizer, new + old)
    y, tail, count = torch.tensor([*map(int, new_y + old_y)]), texts.Tail(model), len(new)
    scene = fixing.Scene(tail, (h[:count], y[:count]), (h[count:], y[count:]), ())
    torch.manual_seed(0)
    fixing.distilled_replay(tail, scene, *map(float, sys.argv[4:]))
    model.distilbert.transformer.layer[-1].ffn.load_state_dict(tail.ffn.state_dict())
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    model, tokenizer = texts.load(out)
    batch = tokenizer(new + old, padding=True, return_tensors="pt")
    assert torch.equal(texts.sweep(model, batch).argmax(1), y)
    print(peak())


if __name__ == "__main__":
    main()

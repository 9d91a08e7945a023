"""Models and problems that are the same on every machine, built with the public interface alone."""

import hashlib
import inspect
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import pintune as pt
from tests.language import tiny

DATA = Path(__file__).with_name("data")


def least_change(model, learn, keep=None, **options):
    """``tune`` with the objective of the release. Every case goes through here."""
    if "reach" in inspect.signature(pt.tune).parameters:
        options["reach"] = 0
        if isinstance(learn, pt.Completions):
            options["reference"] = options["reference"] * 2  # The second half is only measured.
    return pt.tune(model, learn, keep, **options)


def normal(seed, *shape):
    """NumPy's legacy stream is frozen, while torch's depends on its version and on the CPU."""
    return torch.from_numpy(np.random.RandomState(seed).randint(-1700, 1701, shape) / 1000)


def filled(model, scale=1.0):
    model.double().eval()
    with torch.no_grad():
        for seed, (name, p) in enumerate(sorted(model.named_parameters())):
            gain = p.ndim == 1 and name.endswith("weight")
            p.copy_(1 if gain else normal(100 + seed, *p.shape) * scale / p.shape[-1] ** 0.5)
    return model


def weights_digest(folder):
    """Of every bit of every tensor, whatever the layout of the file."""
    (path,) = Path(folder).glob("*.safetensors")
    digest = hashlib.sha256()
    for name, tensor in sorted(load_file(path).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def mlp(*between):
    return filled(nn.Sequential(nn.Linear(6, 24), *between, nn.Tanh(), nn.Linear(24, 3)))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, 3), nn.Embedding(5, 3)

    def forward(self, x, group):
        return self.left(x) + self.right(group)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(16, width), nn.Linear(width, 16)

    def forward(self, h, mask):
        context = (h * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        return h + self.down(self.up(h + context).tanh())


class Text(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(320, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList([Block(width), Block(width), Block(16)])

    def forward(self, input_ids, attention_mask):
        h = self.embed(input_ids)
        for block in self.blocks:
            h = block(h, attention_mask)
        return self.head(h[:, 0])


def tokens(count):
    draw = np.random.RandomState(0)
    mask = torch.from_numpy(np.arange(8) < draw.randint(2, 9, (count, 1))).long()
    ids = torch.from_numpy(draw.randint(1, 320, (count, 8))).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def speaker():
    import transformers

    sizes = {"vocab_size": 320, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=0)
    return filled(transformers.GPT2LMHeadModel(config), 2.0)


def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(DATA / "folders" / "language")


def saved_pins():
    """By file name: a model, and pins that hold on it."""
    x, group = normal(0, 5, 6), torch.arange(5)
    inputs = {
        "tensor": (mlp(), x),
        "tuple": (filled(Pair()), (x, group)),
        "tokenizer": (filled(Text()), tokens(5)),
    }
    found = {}
    for name, (model, x) in inputs.items():
        labels, outputs = pt.Labels.record(model, x), pt.Outputs.record(model, x, atol=1e-6)
        several = pt.Labels.record(model, x, multi_label=True)
        stated = pt.Labels(x, labels.y, margin=1e-3), pt.Labels(x, several.y)
        found[name] = model, [labels, several, outputs, *stated, pt.Outputs(x, outputs.y)[1:]]
    model, words = speaker(), tokenizer()
    recorded = pt.Completions.record(model, words, tiny.PROMPTS[:3], max_new_tokens=2)
    chat = pt.Completions.record(model, words, ["Peru?"], max_new_tokens=2, chat=True)
    ids = words(tiny.PROMPTS[3], return_tensors="pt")["input_ids"]
    answer = model(ids).logits[0, -1:].argmax(1).tolist()
    stated = pt.Completions(words, tiny.PROMPTS[3:4], [answer], tiny.PLACES[3:4])
    found["completions"] = model, [recorded, chat, stated]
    return found


def mistakes(model, x, count=3):
    """The first few inputs with their runners-up to learn, and the others to keep."""
    today = pt.Labels.record(model, x)
    second = (model(**x) if isinstance(x, dict) else model(x)).topk(2).indices[:, 1]
    return pt.Labels(x, second)[:count], today[count:]


def train(model, guard, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps:
        optimizer.zero_grad()
        F.cross_entropy(model(normal(50 + step, 12, 6) + 1), torch.arange(12) % 3).backward()
        optimizer.step()
        guard.step()


def guarded():
    """A model with running statistics, and the pins of the stored guard."""
    model = mlp(nn.BatchNorm1d(24))
    return model, pt.Labels.record(model, normal(0, 20, 6))


# Each problem builds a model, and gives it with the call that changes it.


def labels(**options):
    model = mlp()
    return model, lambda: least_change(model, *mistakes(model, normal(0, 40, 6)), **options)


def multi_label():
    model, x = mlp(), normal(1, 24, 6)
    today = pt.Labels.record(model, x, multi_label=True)
    learn = pt.Labels(x[:2], (model(x[:2]) < 0).long())

    # The release gave these pins the metric of single labels. All else must be as it was.
    @mock.patch.object(pt.Labels, "_telling", mock.Mock(return_value=None), create=True)
    def solve():
        return least_change(model, learn, today[2:])

    return model, solve


def ode(**options):
    model, x = filled(pt.control.ControlledODE(n_in=2, n_out=1), 0.5), normal(2, 6, 2)
    learn = pt.Outputs(x[:2], model(x[:2]).detach() + 0.2)
    return model, lambda: least_change(model, learn, pt.Outputs.record(model, x[2:]), **options)


def cached_prefix():
    model = filled(Text(width=8192))  # Wide enough that its first blocks are worth caching.
    pins = mistakes(model, tokens(16))
    return model, lambda: least_change(model, *pins, params=["blocks.2.*", "head.*"])


def completions():
    model, words = speaker(), tokenizer()
    learn = pt.Completions(words, tiny.PROMPTS[:1], [" Lima"], [""])
    keep = pt.Completions.record(model, words, tiny.PROMPTS[1:5], max_new_tokens=1)
    return model, lambda: least_change(model, learn, keep, reference=tiny.TEXT)


def protected():
    model = mlp()

    def run():
        with pt.protect(model, pt.Labels.record(model, normal(0, 20, 6)), rehearse=0) as guard:
            train(model, guard, range(8))

    return model, run


PROBLEMS = {
    "whitened labels": labels,
    "euclidean labels": lambda: labels(metric="euclidean"),
    "labels with headroom": lambda: labels(headroom=0.3, reference=normal(3, 50, 6)),
    "multi-label": multi_label,
    "outputs of an ode": ode,
    "shrink": lambda: ode(metric="euclidean", shrink=True),
    "cached prefix": cached_prefix,
    "completions": completions,
    "protect": protected,
}


def change(name):
    """What solving a problem adds to each parameter that it moves."""
    torch.manual_seed(0)
    model, solve = PROBLEMS[name]()
    before = {key: p.detach().clone() for key, p in model.named_parameters()}
    solve()
    steps = {key: p.detach() - before[key] for key, p in model.named_parameters()}
    return {key: step for key, step in steps.items() if step.any()}

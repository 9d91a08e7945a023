"""Small, awkward architectures. Each gives three outputs per sample."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*widths, activation=nn.Tanh):
    layers = []
    for a, b in pairwise(widths):
        layers += [nn.Linear(a, b), activation()]
    return nn.Sequential(*layers[:-1])


class Net(nn.Module):
    """Named parts and a function that runs them."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def weights(*shape):
    return nn.Parameter(torch.randn(*shape) / 2)


def normal(*shape):
    return lambda n: torch.randn(n, *shape)


def tokens(n):
    return torch.randint(0, 11, (n, 6))


def padded(n):
    lengths = torch.randint(2, 9, (n, 1))
    mask = (torch.arange(8) < lengths).long()
    return {"input_ids": torch.randint(1, 30, (n, 8)) * mask, "attention_mask": mask}


def pooled_text():
    def run(m, input_ids, attention_mask):
        h = m.mix(m.embed(input_ids)).tanh() * attention_mask[..., None]
        return m.head(h.sum(1) / attention_mask.sum(1, keepdim=True))

    return Net(run, embed=nn.Embedding(30, 8), mix=nn.Linear(8, 24), head=nn.Linear(24, 3))


def tied():
    net = Net(lambda m, x: m.b(m.a(x).tanh())[:, :3], a=nn.Linear(5, 5), b=nn.Linear(5, 5))
    net.b.weight = net.a.weight
    return net


def tied_embedding():
    def run(m, x):
        return F.linear(m.mix(m.embed(x).mean(1)).tanh(), m.embed.weight)[:, :3]

    return Net(run, embed=nn.Embedding(11, 6), mix=nn.Linear(6, 6))


def gpt2_conv1d():
    def run(m, x):
        h = torch.addmm(m.bias, x.view(-1, 5), m.weight).view(len(x), -1, 7)
        return m.head(h.tanh().mean(1))

    return Net(run, weight=weights(5, 7), bias=weights(7), head=nn.Linear(7, 3))


def attention(batch_first):
    def run(m, x):
        h = x if batch_first else x.transpose(0, 1)
        return m.head(m.attention(h, h, h, need_weights=False)[0].mean(1 if batch_first else 0))

    layer = nn.MultiheadAttention(8, 2, batch_first=batch_first)
    return Net(run, attention=layer, head=nn.Linear(8, 3))


def fused_attention():
    def run(m, x):
        q, k, v = m.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return m.head(F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, -1].flatten(1))

    return Net(run, qkv=nn.Linear(8, 24), head=nn.Linear(8, 3))


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Net(lambda m, x: m.head(m.layer(x)[:, 0]), layer=layer, head=nn.Linear(8, 3))


def recurrent(kind):
    return Net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]),
        rnn=kind(5, 6, batch_first=True, bidirectional=True),
        head=nn.Linear(12, 3),
    )


def positions(join=torch.add):
    def run(m, x):
        h = join(m.embed(x), m.place(torch.arange(6, device=x.device))) + m.offset
        return m.head(h.tanh().mean(1))

    embed, place = nn.Embedding(11, 5), nn.Embedding(6, 5)
    return Net(run, embed=embed, place=place, offset=weights(1, 6, 5), head=nn.Linear(5, 3))


def experts():
    """Samples are routed, so a layer's positions are in no fixed order."""

    def run(m, x):
        order = x[:, 0].argsort()
        return m.head(m.expert(x[order]).tanh()[order.argsort()])

    return Net(run, expert=nn.Linear(5, 8), head=nn.Linear(8, 3))


def batch_norm():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return convolution(nn.Conv2d(2, 4, 3), norm, nn.Dropout(0.5))


def convolution(*layers):
    return Net(
        lambda m, x: m.head(m.body(x).tanh().flatten(2).mean(2)),
        body=nn.Sequential(*layers),
        head=nn.Linear(4, 3),
    )


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight**3

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight**3, (grad * x * 3 * weight**2).sum(0)


def controlled(integrator):
    from pintune.control import ControlledODE

    return ControlledODE(5, 3, state_dim=6, steps=3, integrator=integrator)


def embedded(layer):
    return Net(lambda m, x: m.head(m.embed(x).tanh().mean(1)), embed=layer, head=nn.Linear(5, 3))


def around(layer):
    return nn.Sequential(nn.Linear(5, 8), layer, nn.Tanh(), nn.Linear(8, 3))


# By name: the model, its inputs, and the parameters that are expected to need the slow path.
ZOO = {
    "mlp": (lambda: mlp(5, 16, 16, 3), normal(5), ()),
    "in-place relu": (lambda: mlp(5, 16, 3, activation=lambda: nn.ReLU(True)), normal(5), ()),
    "tied weights": (tied, normal(5), ()),
    "tied embedding": (tied_embedding, tokens, ("embed.weight",)),
    "called twice": (
        lambda: Net(lambda m, x: m.a(m.a(x).tanh())[:, :3], a=nn.Linear(5, 5)),
        normal(5),
        (),
    ),
    "used outside": (
        lambda: Net(lambda m, x: (m.a(x).tanh() @ m.a.weight.T)[:, :3], a=nn.Linear(5, 5)),
        normal(5),
        (),
    ),
    "used transposed": (
        lambda: Net(lambda m, x: (m.a(x).tanh() @ m.a.weight)[:, :3], a=nn.Linear(5, 8)),
        normal(5),
        ("a.weight",),
    ),
    "unused": (
        lambda: Net(lambda m, x: m.a(x), a=nn.Linear(5, 3), b=nn.Linear(2, 2)),
        normal(5),
        (),
    ),
    "gpt2 conv1d": (gpt2_conv1d, normal(4, 5), ()),
    "attention": (lambda: attention(True), normal(4, 8), ()),
    "sequence first": (lambda: attention(False), normal(4, 8), ()),
    "fused attention": (fused_attention, normal(4, 8), ()),
    "encoder layer": (encoder, normal(4, 8), ()),
    "gru": (lambda: recurrent(nn.GRU), normal(4, 5), ()),
    "lstm": (lambda: recurrent(nn.LSTM), normal(4, 5), ()),
    "weight norm": (
        lambda: around(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
        normal(5),
        ("*original*",),
    ),
    "layer norm": (lambda: around(nn.LayerNorm(8)), normal(5), ()),
    "rms norm": (lambda: around(nn.RMSNorm(8)), normal(5), ()),
    "prelu": (lambda: around(nn.PReLU(8)), normal(5), ("1.weight",)),
    "embedding": (lambda: embedded(nn.Embedding(11, 5)), tokens, ()),
    "padding index": (lambda: embedded(nn.Embedding(11, 5, padding_idx=0)), tokens, ()),
    "sparse embedding": (lambda: embedded(nn.Embedding(11, 5, sparse=True)), tokens, ()),
    "broadcast positions": (positions, tokens, ()),
    "positions added twice": (lambda: positions(lambda h, p: (h + p).sin() + p), tokens, ()),
    "positions that also scale": (
        lambda: positions(lambda h, p: h * p + p),
        tokens,
        ("place.weight",),
    ),
    "padded text": (pooled_text, padded, ()),
    "routed": (experts, normal(5), ("expert.*",)),
    "conv1d": (lambda: convolution(nn.Conv1d(2, 4, 3, 2, dilation=2)), normal(2, 12), ()),
    "conv2d": (
        lambda: convolution(nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2))),
        normal(2, 6, 5),
        (),
    ),
    "conv3d": (lambda: convolution(nn.Conv3d(2, 4, 2)), normal(2, 3, 3, 4), ()),
    "wide conv": (lambda: convolution(nn.Conv2d(30, 4, 3)), normal(30, 3, 4), ()),
    "grouped conv": (lambda: convolution(nn.Conv2d(2, 4, 3, groups=2)), normal(2, 5, 5), ()),
    "reflected conv": (
        lambda: convolution(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")),
        normal(2, 5, 5),
        (),
    ),
    "transposed conv": (
        lambda: convolution(nn.ConvTranspose2d(2, 4, 3)),
        normal(2, 3, 3),
        ("body.0.weight",),
    ),
    "batch norm": (batch_norm, normal(2, 5, 5), ()),
    "group norm": (
        lambda: convolution(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4)),
        normal(2, 5, 5),
        (),
    ),
    "custom function": (
        lambda: Net(lambda m, x: m.a(Cube.apply(x, m.w)), w=weights(5), a=nn.Linear(5, 3)),
        normal(5),
        ("w",),
    ),
    "euler": (lambda: controlled("euler"), normal(5), ()),
    "rk4": (lambda: controlled("rk4"), normal(5), ()),
}


def call(model, x):
    return model(**x) if isinstance(x, dict) else model(x)


def take(x, rows):
    return {k: v[rows] for k, v in x.items()} if isinstance(x, dict) else x[rows]


def bits(model):
    """Everything about a model that a call must leave alone, in comparable form."""

    def raw(tensor):
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        return str(tensor.dtype), flat.view(torch.uint8).numpy().tobytes()

    return {
        "tensors": {name: raw(tensor) for name, tensor in model.state_dict().items()},
        "flags": flags(model),
    }


def flags(model):
    return (
        [module.training for module in model.modules()],
        [(p.requires_grad, p.grad is None, p.data_ptr()) for p in model.parameters()],
        [
            (len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m))
            for m in model.modules()
        ],
    )

"""The suite for a GPU: models of real size with random weights. It needs no data and no network.

Each model gets 32 fixes under recorded pins, in float32, with TF32 allowed, and in bfloat16. Pins
are counted as broken under the same setting, by plain PyTorch. A sweep is that count's time.
"""

import sys

import torch
import transformers
from common import Table, arguments, timed

import pintune as pt

FIXES = 32


def mlp(count):
    layers = [torch.nn.Linear(784, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10)]
    return torch.nn.Sequential(*layers), {"input": torch.randn(count, 784)}, 8192


def text(count):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=4))
    return model, {"input_ids": torch.randint(1000, 30000, (count, 32))}, 256


def images(count):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=100))
    return model, {"pixel_values": torch.randn(count, 3, 224, 224)}, 64


def convolutions(count):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=100))
    images = torch.randn(count, 3, 224, 224)
    torch.optim.swa_utils.update_bn([images[:16]], model)
    return model, {"pixel_values": images}, 64


MODELS = {
    "MLP": (mlp, 200_000),
    "BERT-base": (text, 10_000),
    "ViT-base": (images, 1000),
    "ResNet-50": (convolutions, 1000),
}
PRECISIONS = {"float32": "highest", "TF32": "high", "bfloat16": "highest"}


@torch.no_grad()
def sweep(model, x, batch):
    weight, ((key, values),), parts = next(model.parameters()), x.items(), []
    for part in values.split(batch):
        outputs = model(**{key: part.to(weight if part.is_floating_point() else weight.device)})
        parts.append(getattr(outputs, "logits", outputs))
    return torch.cat(parts).float().cpu()


def measure(build, count, precision, device):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision(PRECISIONS[precision])
    model, x, batch = build(FIXES + count)
    model.eval().to(device, torch.bfloat16 if precision == "bfloat16" else torch.float32)
    ranked = sweep(model, x, batch).topk(2).indices
    y = torch.cat([ranked[:FIXES, 1], ranked[FIXES:, 0]])
    pins = pt.Labels(x, y)
    result, seconds = timed(pt.tune, model, pins[:FIXES], pins[FIXES:], check=False)
    logits, once = timed(sweep, model, x, batch)
    wrong = logits.argmax(1) != y
    wrong[[FIXES + ref.row for ref in result.skipped]] = False
    return result.status, f"{seconds:.1f} s", f"{seconds / once:.1f}", int(wrong.sum())


def main():
    parser = arguments(__doc__, data=False, seeds=0)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--share", type=float, default=1.0, help="of the pins, for a slow device")
    parser.add_argument("--model", choices=MODELS, action="append")
    args = parser.parse_args()
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("there is no CUDA device; try --device cpu --share 0.01")
    table = Table("model", "pins", "precision", "status", "time", "in sweeps", "pins broken")
    for name in args.model or MODELS:
        build, count = MODELS[name][0], int(MODELS[name][1] * args.share)
        for precision in PRECISIONS:
            table.row(name, f"{count:,}", precision, *measure(build, count, precision, args.device))


if __name__ == "__main__":
    main()

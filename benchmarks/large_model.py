"""Memory and time of one edit of a large Llama with random weights, in bfloat16."""

import tempfile
from pathlib import Path

import torch
from common import Table, arguments, command, isolated
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {"1.5B": (2048, 8192, 23, 32, 8), "7B": (4096, 11008, 32, 32, 32)}
FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
REFERENCE = [
    f"Line {number} of some ordinary text, which the edit is to spare." for number in range(8)
]


def make(size, folder):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = dict(zip([*FIELDS, "num_key_value_heads"], SHAPES[size], strict=True))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).bfloat16()
    torch.manual_seed(0)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            for rows in weight.split(256):
                rows.copy_(torch.empty(rows.shape).uniform_(-0.035, 0.035))
    model.save_pretrained(folder, max_shard_size="1GB")
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def main():
    parser = arguments(__doc__, data=False, seeds=0)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("--short", action="store_true", help="give eight lines as --reference")
    args, more = parser.parse_known_args()  # Other flags are for fix.
    with tempfile.TemporaryDirectory() as scratch:
        base, learn, keep, text = (Path(scratch, n) for n in ("base", "l.csv", "k.csv", "text.txt"))
        count, _ = isolated(make, args.size, base)
        learn.write_text("prompt,completion\nThe capital of Australia is, Canberra\n")
        keep.write_text("prompt\nThe capital of France is\nWater boils at\n")
        text.write_text("\n".join(REFERENCE))
        more += ["--tokens", 2, "--max-perplexity-rise", "inf", *["--reference", text] * args.short]
        files = ["--learn", learn, "--keep", keep, "--out", Path(scratch, "fixed")]
        answer, seconds, peak = command("fix", base, *files, *more)
        size = sum(path.stat().st_size for path in base.glob("*.safetensors")) / 1e9
    table = Table(
        "parameters",
        "checkpoint",
        "pins that hold",
        "peak memory",
        "1.3 × checkpoint + 2 GB",
        "time",
    )
    sizes = (f"{own:.1f} GB" for own in (peak, 1.3 * size + 2))
    table.row(
        f"{count / 1e9:.2f} billion", f"{size:.1f} GB", answer["pins"], *sizes, f"{seconds:.0f} s"
    )


if __name__ == "__main__":
    main()

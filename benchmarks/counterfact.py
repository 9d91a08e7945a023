"""Edit CounterFact's facts in GPT-2, with 100 other prompts pinned, beside three peers."""

import json
import sys
import tempfile
from functools import partial

import editors
import texts
import torch
from common import Table, arguments, isolated, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

import pintune as pt

MODEL, PINS = "openai-community/gpt2", 100
SCORED = 200  # Paraphrases and neighbours of at most this many edits.


class Judge:
    """Measures a model with plain transformers."""

    def __init__(self, data):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
        lines = (data / "text" / "wikitext2_valid.txt").read_text("utf-8").splitlines(True)
        self.reference = [line for line in lines[: len(lines) // 2] if line.strip()]
        self.held_out = self.windows(lines[len(lines) // 2 :], 128, 16)

    def windows(self, lines, length, count):
        ids = torch.tensor(self.tokenizer("".join(lines), verbose=False)["input_ids"])
        every = ids.unfold(0, length, length)
        return every[torch.linspace(0, len(every) - 1, count).long()]

    def perplexity(self, model):
        losses = [model(ids, labels=ids).loss for ids in self.held_out.split(4)]
        return torch.stack(losses).mean().exp().item()

    def says(self, model, prompts, tokens):
        said = [""] * len(prompts)
        for rows in texts.by_length(torch.tensor([len(prompt) // 4 for prompt in prompts])):
            own = [prompts[row] for row in rows]
            batch = self.tokenizer(own, padding=True, padding_side="left", return_tensors="pt")
            output = model.generate(**batch, do_sample=False, max_new_tokens=tokens, pad_token_id=0)
            for row, ids in zip(rows, output[:, batch["input_ids"].shape[1] :], strict=True):
                said[row] = self.tokenizer.decode(ids)
        return said

    def prefers(self, model, cases, prompt, one, other):
        """The share of prompts after which target ``one`` is likelier per token than ``other``."""
        losses = torch.empty(2, len(cases))
        for i, key in enumerate((one, other)):
            prompts = [case[prompt] for case in cases]
            batch = editors.Batch(self.tokenizer, prompts, [" " + case[key] for case in cases])
            for rows in batch.groups:
                each = torch.nn.functional.cross_entropy(
                    *batch.logits(model, rows), reduction="none"
                )
                parts = each.split(batch.scored[rows].sum(1).tolist())
                losses[i, rows] = torch.stack([part.mean() for part in parts])
        return (losses[0] < losses[1]).float().mean().item()

    @torch.no_grad()
    def __call__(self, model, cases, pinned, old):
        wanted = [" " + case["target_new"] for case in cases]
        longest = max(map(len, self.tokenizer(wanted)["input_ids"]))
        said = self.says(model, [case["prompt"] for case in cases], longest)
        some = cases[:: max(1, len(cases) // SCORED)]
        return (
            sum(map(str.startswith, said, wanted)),
            sum(map(str.__ne__, self.says(model, pinned, 1), old)),
            f"{self.prefers(model, some, 'paraphrase_prompt', 'target_new', 'target_true'):.2f}",
            f"{self.prefers(model, some, 'neighborhood_prompt', 'target_true', 'target_new'):.2f}",
            f"{self.perplexity(model):.2f}",
        )


class Pinned:
    def __init__(self, model, judge, pinned, subjects=True):
        self.model, self.judge, self.subjects = model.requires_grad_(), judge, subjects
        self.pins = pt.Completions.record(model, judge.tokenizer, pinned, max_new_tokens=1)

    def __call__(self, prompts, completions, subjects):
        subjects = subjects if self.subjects else None
        learn = pt.Completions(self.judge.tokenizer, prompts, completions, subjects)
        result = pt.tune(self.model, learn, self.pins, reference=self.judge.reference)
        self.pins = result.pins
        print(result.summary().partition("\n")[0], file=sys.stderr)


METHODS = {
    "unedited": lambda *_: lambda *_: None,
    "pintune": Pinned,
    "pintune, without subjects": partial(Pinned, subjects=False),
    "fine-tuning, rate 1e-3": partial(editors.FineTuning, rate=1e-3),
    "fine-tuning, rate 3e-3": partial(editors.FineTuning, rate=3e-3),
    "LoRA, rank 8": partial(editors.Lora, rate=1e-2),
    "null-space editor, our version": editors.NullSpace,
    "null-space editor, our version, ridge 30": partial(editors.NullSpace, ridge=30.0),
}


def run(name, data, first, rounds, each):
    torch.manual_seed(0)
    lines = (data / "text" / "counterfact.jsonl").read_text("utf-8").splitlines()
    cases = [json.loads(line) for line in lines[first:][: rounds * each]]
    pinned = [json.loads(line)["prompt"] for line in lines[-PINS:]]
    model, judge = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False), Judge(data)
    old, edit, seconds = judge.says(model, pinned, 1), METHODS[name](model, judge, pinned), 0.0
    for start in range(0, len(cases), each):
        own = [(c["prompt"], " " + c["target_new"], c["subject"]) for c in cases[start:][:each]]
        seconds += timed(edit, *map(list, zip(*own, strict=True)))[1]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return seconds, judge(AutoModelForCausalLM.from_pretrained(folder), cases, pinned, old)


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--edits", type=int, default=50, help="in each round")
    parser.add_argument("--first", type=int, default=0, help="the case to start from")
    parser.add_argument("--method", choices=METHODS, action="append")
    args = parser.parse_args()
    columns = "edits that hold", "pins broken", "paraphrase", "neighbours", "perplexity"
    table = Table("method", *columns, "peak memory", "time")
    for name in args.method or METHODS:
        (seconds, scores), peak = isolated(
            run, name, args.data, args.first, args.rounds, args.edits
        )
        table.row(name, *scores, f"{peak:.1f} GB", f"{seconds:.0f} s")


if __name__ == "__main__":
    main()

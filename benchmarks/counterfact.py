"""Edit facts in GPT-2: 50 from CounterFact with 100 prompts pinned, beside three peers."""

import copy
import json
import tempfile
from functools import partial

import editors
import texts
import torch
from common import Table, arguments, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

import pintune as pt

MODEL, EDITS, PINS = "openai-community/gpt2", 50, 100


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
        return (
            sum(map(str.startswith, said, wanted)),
            sum(map(str.__ne__, self.says(model, pinned, 1), old)),
            f"{self.prefers(model, cases, 'paraphrase_prompt', 'target_new', 'target_true'):.2f}",
            f"{self.prefers(model, cases, 'neighborhood_prompt', 'target_true', 'target_new'):.2f}",
            f"{self.perplexity(model):.2f}",
        )


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    torch.manual_seed(0)
    lines = (args.data / "text" / "counterfact.jsonl").read_text("utf-8").splitlines()
    cases = [json.loads(line) for line in lines[:EDITS]]
    pinned = [json.loads(line)["prompt"] for line in lines[-PINS:]]
    base, judge = AutoModelForCausalLM.from_pretrained(MODEL).eval(), Judge(args.data)
    tokenizer, old = judge.tokenizer, judge.says(base, pinned, 1)
    prompts, subjects = ([case[key] for case in cases] for key in ("prompt", "subject"))
    completions = [" " + case["target_new"] for case in cases]
    keep = pt.Completions.record(base, tokenizer, pinned, max_new_tokens=1)
    learn = pt.Completions(tokenizer, prompts, completions, subjects)
    batch = editors.Batch(tokenizer, prompts, completions)
    ends = [
        batch.tokens.char_to_token(i, prompt.rfind(subject) + len(subject) - 1)
        for i, (prompt, subject) in enumerate(zip(prompts, subjects, strict=True))
    ]
    methods = {
        "unedited": lambda model: None,
        "pintune": lambda model: pt.tune(
            model.requires_grad_(), learn, keep, reference=judge.reference
        ),
        "fine-tuning": partial(editors.fine_tune, batch=batch, rate=1e-3),
        "LoRA, rank 8": partial(editors.lora, batch=batch, rate=1e-2),
        "null-space editor, our version": partial(
            editors.null_space,
            batch=batch,
            subject_ends=torch.tensor(ends),
            reference=judge.windows(judge.reference, 32, 192),
        ),
    }
    columns = "edits that hold", "pins broken", "paraphrase", "neighbours", "perplexity"
    table = Table("method", "time", *columns)
    for name, method in methods.items():
        model = copy.deepcopy(base).requires_grad_(False)
        _, seconds = timed(method, model)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            scores = judge(AutoModelForCausalLM.from_pretrained(folder), cases, pinned, old)
        table.row(name, f"{seconds:.0f} s", *scores)


if __name__ == "__main__":
    main()

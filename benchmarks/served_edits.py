"""GPT-2 learns 50 CounterFact edits under 100 pins, with and without ``serve=``."""

import json
import tempfile

import torch
from common import Table, arguments, timed
from edits import MODEL, PINS, Judge
from transformers import AutoModelForCausalLM

import pintune as pt

EDITS = 50
RUNTIMES = ("int8", "int4")


def says(model, tokenizer, prompt, completion):
    """Under ``generate()``, with the prompt alone."""
    batch, count = tokenizer(prompt, return_tensors="pt"), len(tokenizer.encode(completion))
    output = model.generate(**batch, do_sample=False, max_new_tokens=count, pad_token_id=0)
    return tokenizer.decode(output[0, batch["input_ids"].shape[1] :]).startswith(completion)


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    cases = (args.data / "text" / "counterfact.jsonl").read_text("utf-8").splitlines()
    cases, judge = list(map(json.loads, cases)), Judge(args.data)
    tokenizer, pinned = judge.tokenizer, [case["prompt"] for case in cases[-PINS:]]
    edits = [(c["prompt"], " " + c["target_new"], c["subject"]) for c in cases[1000:][:EDITS]]
    old = AutoModelForCausalLM.from_pretrained(MODEL)
    pins = list(zip(pinned, judge.says(old, pinned, 1), strict=True))
    keep = pt.Completions.record(old, tokenizer, pinned, max_new_tokens=1)
    learn = pt.Completions(tokenizer, *map(list, zip(*edits, strict=True)))
    table = Table("call", "time", "run in", "edits that hold", "pins that hold", "perplexity")

    @torch.no_grad()
    def row(call, seconds, model, names):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = AutoModelForCausalLM.from_pretrained(folder)
        for name in ("float32", *names):
            served = model if name == "float32" else pt.as_served(model, name)
            counts = (sum(says(served, tokenizer, *r[:2]) for r in rows) for rows in (edits, pins))
            table.row(call, seconds, name, *counts, f"{judge.perplexity(served):.2f}")

    row("unedited", "", old, RUNTIMES)
    for serve in (None, *RUNTIMES):
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        _, seconds = timed(pt.tune, model, learn, keep, serve=serve)
        call = f'`serve="{serve}"`' if serve else "without `serve`"
        row(call, f"{seconds:.0f} s", model, [serve] if serve else RUNTIMES)


if __name__ == "__main__":
    main()

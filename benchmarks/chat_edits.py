"""Fix ten answers of a chat model, and ask again in other words, nearby, and about other things."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import Table, arguments, isolated, timed
from editors import forced, hold, logits
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

import pintune as pt

MODEL, FIXES, PINS, UNRELATED = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 20, 80
TOKENS = 32


def prompts(tokenizer, questions):
    chats = [q if isinstance(q, list) else [{"role": "user", "content": q}] for q in questions]
    return tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)


@torch.no_grad()
def says(model, tokenizer, questions):
    """With the end token, if the model came to it."""
    said, end = [], tokenizer.eos_token
    for start in range(0, len(questions), 40):
        texts = prompts(tokenizer, questions[start : start + 40])
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        tokens = model.generate(**batch, do_sample=False, max_new_tokens=TOKENS)
        said += tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :])
    return ["".join(text.partition(end)[:2]) for text in said]


def pinned(model, tokenizer, fixes, kept, **options):
    questions, answers = ([fix[key] for fix in fixes] for key in ("question", "answer"))
    learn = pt.Completions(tokenizer, questions, answers, chat=True, end=True)
    keep = pt.Completions.record(model, tokenizer, kept, TOKENS, chat=True)
    print(pt.tune(model, learn, keep, **options).summary(), file=sys.stderr)


def fine_tuned(model, tokenizer, fixes, kept, rate=3e-4, weight=10.0, steps=40):
    """Adam on the last feed-forward matrices of blocks 16 to 23, with a KL term on the pins."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    asked = prompts(tokenizer, [fix["question"] for fix in fixes] + kept)
    answers = [fix["answer"] + tokenizer.eos_token for fix in fixes] + says(model, tokenizer, kept)
    texts = [(encode(prompt), encode(rest)) for prompt, rest in zip(asked, answers, strict=True)]
    own, pins = texts[: len(fixes)], texts[len(fixes) :]
    blocks = model.requires_grad_(False).model.layers[16:24]
    optimizer = torch.optim.Adam([b.mlp.down_proj.weight.requires_grad_() for b in blocks], rate)
    with torch.no_grad():
        old = [logits(model, [pin])[0].log_softmax(1) for pin in pins]
    for step in range(steps):
        optimizer.zero_grad()
        for _, found, wanted in forced(model, own):
            (cross_entropy(found, wanted, reduction="sum") / len(own)).backward()
        now = logits(model, pins[step % 3 :: 3])[0].log_softmax(1)
        before = torch.cat(old[step % 3 :: 3])
        (weight * kl_div(now, before, reduction="batchmean", log_target=True)).backward()
        optimizer.step()
        if step % 3 == 2 and hold(model, own):
            return


METHODS = {
    "pintune": pinned,
    "pintune, reach 0": partial(pinned, reach=0),
    "fine-tuning": fine_tuned,
}


def run(name, args):
    torch.manual_seed(0)
    lines = (Path(__file__).parent / "chat_fixes.jsonl").read_text("utf-8").splitlines()
    fixes = [json.loads(line) for line in lines[args.first : args.first + FIXES]]
    articles = json.loads((args.data / "tasks" / "xquad.en.json").read_text("utf-8"))["data"]
    asked = [own["qas"][0]["question"] for article in articles for own in article["paragraphs"]]
    kept, unrelated = (
        asked[args.first > 0 :: 2][own] for own in (slice(PINS), slice(-UNRELATED, None))
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    later = [  # An unrelated question in the turn after a fix.
        [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
        for roles in [("user", "assistant", "user")]
        for fix, question in zip(fixes * 2, unrelated, strict=False)
        for turns in [(fix["question"], fix["answer"], question)]
    ]
    before = [says(model, tokenizer, own) for own in (kept, unrelated, later)]
    _, seconds = timed(METHODS[name], model, tokenizer, fixes, kept)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        ask = partial(says, AutoModelForCausalLM.from_pretrained(folder), tokenizer)

        def answered(pairs):
            said = ask([question for question, _ in pairs])
            wanted = (fix["answer"] + tokenizer.eos_token for _, fix in pairs)
            return f"{sum(map(str.__eq__, said, wanted))} of {len(pairs)}"

        def changed(questions, old):
            return f"{sum(map(str.__ne__, ask(questions), old))} of {len(old)}"

        return seconds, {
            "fixes that hold": answered([(fix["question"], fix) for fix in fixes]),
            "pins broken": changed(kept, before[0]),
            "rewordings": answered([(own, fix) for fix in fixes for own in fix["rewordings"]]),
            "spills": answered([(own, fix) for fix in fixes for own in fix["others"]]),
            "unrelated answers changed": changed(unrelated, before[1]),
            "in the next turn": changed(later, before[2]),
            "repeated there": answered([*zip(later, fixes * 2, strict=True)]),
        }


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--first", type=int, default=FIXES, help="the fix to start from")
    parser.add_argument("--method", choices=METHODS, action="append")
    parser.add_argument("--untimed", action="store_true", help="on a machine that is busy")
    args, table = parser.parse_args(), None
    for name in args.method or METHODS:
        (seconds, scores), peak = isolated(run, name, args)
        cells = {"method": name, **scores, "memory": f"{peak:.1f} GB"}
        cells |= {} if args.untimed else {"time": f"{seconds:.0f} s"}
        table = table or Table(*cells)
        table.row(*cells.values())


if __name__ == "__main__":
    main()

"""``pintune fix`` with 77 classes: 100 misread BANKING77 queries, and 5,000 pinned."""

import tempfile
from pathlib import Path

import texts
import torch
from common import Table, arguments, command

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FIXES, PINS, HELD_OUT = 100, 5000, 1500


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    torch.manual_seed(0)
    train, train_names = texts.read(args.data / "banking77" / "train.csv", "category")
    test, test_names = texts.read(args.data / "banking77" / "test.csv", "category")
    queries, names, classes = train + test, train_names + test_names, sorted(set(train_names))
    y = torch.tensor([classes.index(name) for name in names])

    # The deployed model: a frozen encoder, with its pooler and head trained on the training split.
    model, tokenizer = texts.load(ENCODER, id2label=dict(enumerate(classes)))
    h = texts.first_tokens(model, tokenizer, queries, model.bert.encoder.layer[-1].output)
    head = torch.nn.Sequential(model.bert.pooler.dense, torch.nn.Tanh(), model.classifier)
    optimizer = torch.optim.Adam(head.parameters(), 2e-3)
    for _ in range(20):
        for batch in torch.randperm(len(train)).split(128):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(h[batch]), y[batch]).backward()
            optimizer.step()
    right = head(h).argmax(1) == y

    old, new = torch.randperm(len(train)), len(train) + torch.randperm(len(test))
    pool = new[HELD_OUT:]
    rows = {
        "learn": pool[~right[pool]][:FIXES],
        "keep": old[right[old]][:PINS],
        "holdout": new[:HELD_OUT],
    }
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), []
        model.save_pretrained(folder / "base")
        tokenizer.save_pretrained(folder / "base")
        for role, own in rows.items():
            file = texts.write(
                folder / f"{role}.csv", [queries[i] for i in own], [names[i] for i in own]
            )
            flags += [f"--{role}", file]
        answer, _, peak = command("fix", folder / "base", *flags, "--out", folder / "fixed")
        tuned, tokenizer = texts.load(folder / "fixed")
    pinned = torch.cat([rows["learn"], rows["keep"]])
    batch = tokenizer([queries[i] for i in pinned], padding=True, return_tensors="pt")
    broken = int((texts.sweep(tuned, batch).argmax(1) != y[pinned]).sum())
    held = answer["holdout"]
    Table("fixes", "pins", "broken", "peak memory", "negative flips", "held-out accuracy").row(
        answer["learned"],
        answer["pins"],
        broken,
        f"{peak:.1f} GB",
        f"{held['negative_flips']} of {held['rows']}",
        f"{held['before']:.1%} to {held['after']:.1%}",
    )


if __name__ == "__main__":
    main()

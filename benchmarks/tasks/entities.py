"""WNUT-17, with its types as CoNLL's: person, location, corporation or group, and the rest."""

import re

import torch
import transformers
from common import timed
from texts import by_length

import pintune as pt
from pintune._tasks.entities.tags import entities, entity_f1
from tasks.base import Task

TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
FRAMES = ("I keep hearing about {} these days .", "{} came up again at dinner", "so , {} then ?")


class Entities(Task):
    model, auto = "dslim/bert-base-NER", transformers.AutoModelForTokenClassification
    key, measure, room = "tags", "entity F1", 0.5
    extras = ("missed names found elsewhere",)
    _missed = None

    def split(self, draw, folder):
        rows = []
        for block in re.split(r"\n\s*\n", (self.data / "wnut17/train.conll").read_text().strip()):
            words, tags = zip(*(line.split("\t") for line in block.split("\n")), strict=True)
            tags = [t if t == "O" else t[:2] + TYPES.get(t[2:], "MISC") for t in tags]
            if all(word.isascii() and word.isprintable() and " " not in word for word in words):
                rows.append({"tokens": words, "tags": tags})
        rows = [*{row["tokens"]: row for row in rows}.values()]
        draw.shuffle(rows)
        return *self.sorted_out(rows[400:], 30, 1000), rows[:400]

    def serve(self, name, rows):
        tag = transformers.pipeline("token-classification", name, ignore_labels=[], device="cpu")
        said = []
        for row in rows:
            text = " ".join(row["tokens"])
            said.append([t["entity"] for t in tag(text) if f" {text}"[t["start"]] == " "])
        return said

    @torch.no_grad()
    def sweep(self, name, rows):
        model, tokenizer = self.load(name)
        x = self.pin_set(model, tokenizer, rows).x
        lengths = x["attention_mask"].sum(1)
        batches = [
            {k: v[at, : lengths[at].max()] for k, v in x.items()} for at in by_length(lengths)
        ]
        return timed(lambda: [model(**batch) for batch in batches])[1]

    def score(self, rows, said):
        return entity_f1([row["tags"] for row in rows], said)

    def more(self, name, rows):
        """Each name of a fix that the model missed there, in three sentences of ours."""
        if self._missed is None:
            self._missed = [
                (kind, row["tokens"][start:end])
                for row, said in zip(rows[0], self.serve(self.model, rows[0]), strict=True)
                for kind, start, end in sorted(set(entities(row["tags"])) - set(entities(said)))
            ]
        cases = [(frame, kind, words) for kind, words in self._missed for frame in FRAMES]
        said = self.serve(name, [{"tokens": f.format(" ".join(w)).split()} for f, _, w in cases])
        found = sum(
            (kind, start := frame.split().index("{}"), start + len(words)) in entities(tags)
            for (frame, kind, words), tags in zip(cases, said, strict=True)
        )
        return (f"{found} of {len(cases)}",)

    def pin_set(self, model, tokenizer, rows):
        words = [row["tokens"] for row in rows]
        x = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        y = torch.full_like(x["input_ids"], -100)
        for i, row in enumerate(rows):
            for word, tag in enumerate(row["tags"]):
                y[i, x.word_ids(i).index(word)] = model.config.label2id[tag]
        return pt.TokenLabels(dict(x), y)

    def own(self, outputs, pins, row):
        y = pins.y[row, : len(outputs)]
        return outputs[y >= 0], y[y >= 0]

    loss = staticmethod(torch.nn.functional.cross_entropy)

"""Multi30k, from English to German. A row is worse or better if its chrF moves by a point."""

import torch
import transformers
from sacrebleu import corpus_bleu, sentence_chrf

import pintune as pt
from tasks.base import Task, column, table


class Generating(Task):
    room, recorded = 0.1, True

    def own(self, logits, pins, row):
        y = pins.y[row][pins.y[row] >= 0]
        first = int(pins._counts(row[None])) - len(y)
        return logits[first : first + len(y)], y

    loss = staticmethod(torch.nn.functional.cross_entropy)

    def today(self, rows):
        said = self.serve(self.model, rows)
        return [row | {self.key: text} for row, text in zip(rows, said, strict=True)]


class Translation(Generating):
    model, auto = "google-t5/t5-small", transformers.AutoModelForSeq2SeqLM
    measure, rates = "BLEU", (1e-3,)  # Even at this rate it takes hundreds of steps.

    def split(self, draw, folder):
        rows, held = (
            [
                {"prompt": f"translate English to German: {row['en']}", "completion": row["de"]}
                for row in draw.sample(table(self.data / f"multi30k/{name}.csv"), count)
            ]
            for name, count in [("val", 240), ("test2016", 300)]
        )
        return self.sorted_out(rows[:40], 20, 0)[0], self.today(rows[40:]), held

    def serve(self, name, rows):
        (model, tokenizer), said = self.load(name), {}
        prompts = sorted({row["prompt"] for row in rows}, key=len)
        for part in (prompts[start : start + 32] for start in range(0, len(prompts), 32)):
            x = tokenizer(part, padding=True, return_tensors="pt")
            tokens = model.generate(**x, max_new_tokens=100)
            options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            said.update(zip(part, tokenizer.batch_decode(tokens, **options), strict=True))
        return [said[row["prompt"]] for row in rows]

    def flips(self, rows, before, after):
        gains = [
            sentence_chrf(new, [row[self.key]]).score - sentence_chrf(old, [row[self.key]]).score
            for row, old, new in zip(rows, before, after, strict=True)
        ]
        return sum(gain < -1 for gain in gains), sum(gain > 1 for gain in gains)

    def score(self, rows, said):
        return corpus_bleu(said, [*column(rows, self.key)]).score

    def pin_set(self, model, tokenizer, rows):
        prompts, texts = column(rows, "prompt", self.key)
        if len(rows) > 20:
            return pt.Completions.record(model, tokenizer, prompts)
        return pt.Completions(tokenizer, prompts, texts)

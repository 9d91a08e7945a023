"""XQuAD in English. The held-out questions are on other paragraphs than the fixes and pins."""

import json

import torch
import transformers

import pintune as pt
from pintune._tasks.measures import answer_f1
from tasks.base import Task, column

LONGEST_ANSWER, LONGEST_CONTEXT = 30, 1200  # In tokens, and in characters.


class Answers(Task):
    model = "distilbert/distilbert-base-cased-distilled-squad"
    auto = transformers.AutoModelForQuestionAnswering
    key, measure, room = "answer", "answer F1", 0.5

    def split(self, draw, folder):
        articles = json.loads((self.data / "xquad.en.json").read_text())["data"]
        parts = [
            p for a in articles for p in a["paragraphs"] if len(p["context"]) < LONGEST_CONTEXT
        ]
        draw.shuffle(parts)
        rows = [
            [
                {
                    "question": q["question"],
                    "context": p["context"],
                    "answer": q["answers"][0]["text"],
                }
                for p in half
                for q in p["qas"]
            ]
            for half in (parts[45:], parts[:45])
        ]
        draw.shuffle(rows[0])
        return *self.sorted_out(rows[0], 20, 200), rows[1]

    @torch.no_grad()
    def serve(self, name, rows):
        (model, tokenizer), said = self.load(name), []
        for row in rows:
            x = tokenizer(row["question"], row["context"], return_tensors="pt")
            inside = torch.tensor([t for t, part in enumerate(x.sequence_ids()) if part == 1])
            out, near = model(**x), torch.ones(len(inside), len(inside)).triu().tril(LONGEST_ANSWER)
            scores = out.start_logits[0, inside, None] + out.end_logits[0, inside] + near.log()
            first, last = inside[[*divmod(int(scores.argmax()), len(inside))]].tolist()
            said.append(row["context"][x.token_to_chars(first).start : x.token_to_chars(last).end])
        return said

    def score(self, rows, said):
        return answer_f1([[row["answer"]] for row in rows], said)

    def pin_set(self, model, tokenizer, rows):
        return pt.Spans(tokenizer, *column(rows, "question", "context", "answer"))

    def own(self, outputs, pins, row):
        y = pins.y[row, : len(outputs)]
        return outputs[y >= 0].T, y[y >= 0]

    def loss(self, outputs, y):
        """Of any place of the answer."""
        (start, end), first = outputs.log_softmax(1), (y > 0).nonzero()[:, 0]
        return -(start[first] + end[first + y[first] - 1]).logsumexp(0) / 2

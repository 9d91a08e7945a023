"""A task written as docs/solver.md says, outside the package: one tag for each word of a text."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto as models

import pintune as pt
from pintune._cli.formats.cells import text_of
from pintune._cli.formats.pins import Answer, Prediction, Sample
from pintune._cli.formats.table import preferring
from pintune._cli.tasks import TASKS
from pintune._cli.tasks.pretrained import Pretrained, class_names
from pintune._model.answers import answers as outputs
from tests.cli.kit import contents, run, text_model, texts, write

TAGS = ("O", "PER", "LOC")


@dataclass(frozen=True)
class Tags(Answer):
    tags: tuple[str, ...]

    def __str__(self):
        return " ".join(self.tags)


class TaggingTask(Pretrained):
    auto = models.AutoModelForTokenClassification
    noun = "tagger"
    answer_types = (Tags,)
    input_names = ({"text"},)
    label_column = "tags"

    @classmethod
    def takes(cls, checkpoint):
        return checkpoint.declares(models.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES)

    def columns(self):
        return [preferring(self.reading.text_column, "text")], []

    def samples(self, table):
        position, source = table.position(self.columns()[0][0]), Path(table.name).name
        return [Sample({"text": table.text(row, position)}, source, row[0]) for row in table.rows]

    def answers(self, table, position):
        answers = []
        for sample, (number, cells) in zip(self.samples(table), table.rows, strict=True):
            tags = tuple(text_of(cells[position]).split())
            answers.append(Tags(tags) if tags else None)
            if tags and len(tags) != len(sample.inputs["text"].split()):
                raise ValueError(f"{table.where(number)}: each word needs one tag")
            if tags and self.translate(answers[-1]) is None:
                raise ValueError(f"{table.where(number)}: the model lacks one of these tags")
        return answers

    def translate(self, answer):
        return answer if set(answer.tags) <= set(class_names(self.module.config)) else None

    def pin_set(self, samples, answers, recorded):
        (x, starts), names = self._encode(samples), class_names(self.module.config)
        y = torch.full_like(x["input_ids"], -100)
        for row, answer in enumerate(answers):
            y[row, starts[row]] = torch.tensor([names.index(tag) for tag in answer.tags])
        return pt.TokenLabels(x, y, recorded=recorded)

    def predict(self, samples):
        (x, starts), names = self._encode(samples), class_names(self.module.config)
        best = outputs(self.module, x).argmax(2)
        said = [Tags(tuple(names[i] for i in best[row, at])) for row, at in enumerate(starts)]
        return [Prediction(answer, str(answer)) for answer in said]

    def _encode(self, samples):
        """The batch, and where each word of each sample starts."""
        words = [sample.inputs["text"].split() for sample in samples]
        x = self.processor(words, is_split_into_words=True, padding=True, return_tensors="pt")
        starts = [list(map(x.word_ids(i).index, range(len(own)))) for i, own in enumerate(words)]
        return dict(x), starts


@pytest.fixture(autouse=True)
def tagger(here, monkeypatch):
    for kind, home in {"tags": f"{__name__}:TaggingTask", **TASKS}.items():
        monkeypatch.delitem(TASKS, kind, raising=False)
        monkeypatch.setitem(TASKS, kind, home)
    config = transformers.AutoConfig.from_pretrained(text_model("base", TAGS))
    transformers.BertForTokenClassification(config).save_pretrained("base")


def plain_tags(folder, text):
    """With transformers alone. Each word of the tiny vocabulary is one token."""
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    x = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    return [TAGS[i] for i in model(**x).logits[0, 1:-1].argmax(1)]


def corrected(folder, text):
    first, *rest = plain_tags(folder, text)
    return text, " ".join([TAGS[TAGS.index(first) - 1], *rest])


def test_every_command_works_on_it():
    fixes, kept = [corrected("base", text) for text in texts(2, 1)], texts(8, 2)
    write("learn.csv", "text,tags", fixes)
    write("keep.csv", "text", [[text] for text in kept])
    run("fix", "base", "--learn", "learn.csv", "--keep", "keep.csv", "--out", "v1")
    assert [(text, " ".join(plain_tags("v1", text))) for text, _ in fixes] == fixes
    assert all(plain_tags("v1", text) == plain_tags("base", text) for text in kept)
    assert run("predict", "v1", "learn.csv").predictions == [tags for _, tags in fixes]
    run("verify", "v1")
    run("verify", "base", "--pins", "v1", code=1)

    write("more.csv", "text,tags", [corrected("v1", *texts(1, 3))])
    run("fix", "v1", "--learn", "more.csv", "--holdout", "learn.csv", "--out", "v2")
    run("verify", "v2")
    assert "more.csv" in run("log", "v2").out
    run("undo", "v2", "--out", "back")
    run("verify", "back")
    assert contents("back")["model.safetensors"] == contents("v1")["model.safetensors"]
    assert contents("v1")["tokenizer.json"] == contents("base")["tokenizer.json"]


def test_a_bad_row_is_named():
    write("learn.csv", "text,tags", [["ba be", "O"]])
    outcome = run("fix", "base", "--learn", "learn.csv", "--out", "v1", code=2)
    assert "learn.csv, row 2: each word needs one tag" in outcome.err

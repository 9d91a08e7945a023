"""The task of CONTRIBUTING.md, outside the package: one tag for each word of a text."""

import re
from pathlib import Path

import pytest
import transformers

from pintune._tasks import TASKS
from tests.kit import contents, run, text_model, texts, write

TAGS = ("O", "PER", "LOC")
GUIDE = Path(__file__).parents[2] / "CONTRIBUTING.md"


@pytest.fixture(autouse=True)
def tagger(here, monkeypatch):
    Path("tagging.py").write_text(
        re.search(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.S)[1]
    )
    monkeypatch.syspath_prepend(here)
    for kind, home in {"tags": "tagging:TaggingTask", **TASKS}.items():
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

"""``diff``, ``verify`` on a labelled file, and repeated files."""

from pathlib import Path

import pytest
import transformers

from tests.kit import plain_labels, plain_logits, right, run, text_model, texts, write, wrong
from tests.tasks.tiny import bert, bert_tokenizer, saved

pytestmark = pytest.mark.usefixtures("here")
TEXTS = texts(40, 1)


def test_diff_lists_exactly_the_rows_that_differ_with_the_worse_first():
    old, new = text_model("old"), text_model("new", seed=5)
    rows = right(old, TEXTS[:20]) + wrong(old, TEXTS[20:30]) + [(t, "") for t in TEXTS[30:]]
    both = zip(plain_labels(old, TEXTS), plain_labels(new, TEXTS), strict=True)
    differing = [i for i, (a, b) in enumerate(both) if a != b]
    verdicts = ["worse" if i < 20 else "better" if i < 30 else "changed" for i in differing]
    assert len(set(verdicts)) == 3
    file = write("rows.csv", "text,label", rows)
    found = run("diff", old, new, file, "--json", "--report", "d.html").json
    assert [(c["row"] - 2, c["verdict"]) for c in found["changes"]] == [
        *zip(differing, verdicts, strict=True)
    ]
    assert (found["labelled"]["rows"], found["labelled"]["before"]) == (30, 20 / 30)
    page = Path("d.html").read_text()
    assert [i for i, text in enumerate(TEXTS) if f">{text}<" in page] == differing
    worse = verdicts.count("worse")
    run("diff", old, new, file, "--max-flips", worse)
    assert "Over the budget" in run("diff", old, new, file, "--max-flips", worse - 1, code=1).out
    assert "0 of 40 rows" in run("diff", old, old, file).out


def test_labelled_files_serve_as_pins():
    model = text_model("m")
    good = write("good.csv", "review,mood", right(model, TEXTS[:8]))
    bad = write("bad.csv", "text,label", wrong(model, TEXTS[8:10]))
    flags = "--pins", good, "--text-column", "review", "--label-column", "mood"
    assert "All 8 pins hold" in run("verify", model, *flags).out
    found = run("verify", model, *flags, "--pins", bad, "--json", code=1).json
    assert [(pin["source"], pin["row"]) for pin in found["broken"]] == [(bad, 2), (bad, 3)]
    least = plain_logits(model, TEXTS[:8]).softmax(1).amax(1).min().item()
    run("verify", model, *flags, "--confidence", least - 0.001)
    run("verify", model, *flags, "--confidence", least + 0.001, code=1)
    write("gap.csv", "text,label", [["ba", ""]])
    assert "gap.csv, row 2: no answer" in run("verify", model, "--pins", "gap.csv", code=2).err


def test_every_repeated_file_counts():
    model, flags = text_model("m"), []
    rows = wrong(model, TEXTS[:4]) + right(model, TEXTS[4:12])
    for i, role in enumerate(["learn", "learn", "keep", "keep", "holdout", "holdout"]):
        flags += [f"--{role}", write(f"{i}.csv", "text,label", rows[2 * i : 2 * i + 2])]
    found = run("fix", model, *flags, "--out", "v", "--json").json
    assert (found["learned"], found["pins"], found["holdout"]["rows"]) == (4, 8, 4)
    assert plain_labels("v", TEXTS[:8]) == [label for _, label in rows[:8]]
    assert "learn: 0.csv, 1.csv" in run("log", "v").out


@pytest.mark.parametrize(
    "head", ["ForMaskedLM", "ForMultipleChoice", "ForPreTraining", "Model", None]
)
def test_another_task_is_told_the_way_from_python(head):
    if head:
        saved("m", bert(head), bert_tokenizer())
    else:
        transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForCTC"]).save_pretrained("m")
    message = run("predict", "m", write("a.csv", "text", [["ba"]]), code=2).err
    assert "task is not supported" in message
    assert "pintune.tune(" in message

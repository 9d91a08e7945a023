"""A log in ``fix`` and ``diff``, and the review of what changed."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import datasets
import pandas as pd
import pytest
import sentence_transformers as st
import soundfile
from PIL import Image

import pintune as pt
from pintune._formats import files
from pintune._formats.draw import Draw
from pintune._formats.table import ReadOptions, Wanted
from pintune._report.traffic import Review
from tests import kit
from tests.kit import plain_labels, right, run, texts, write, wrong
from tests.language import tiny as language
from tests.tasks import tiny

pytestmark = pytest.mark.usefixtures("here")
LOG = texts(400, 9)


@pytest.fixture
def given(base):
    write("log.csv", "text", [[text] for text in LOG])
    write("learn.csv", "text,label", wrong(base, texts(3, 1)))
    write("keep.csv", "text,label", right(base, texts(20, 2)))
    return base, "--learn", "learn.csv", "--keep", "keep.csv"


def sheet(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def fill(rows, path="filled.csv"):
    return write(path, ",".join(rows[0]), [row.values() for row in rows])


def differing(old, new):
    rows = zip(LOG, plain_labels(old, LOG), plain_labels(new, LOG), strict=True)
    return {row for row in rows if row[1] != row[2]}


def test_the_review_loop_over_two_rounds(given, base):
    flags = "--traffic", "log.csv", "--confidence", 0.9, "--reach", 1, "--out", "a", "--json"
    traffic = run("fix", *given, *flags).json["traffic"]
    rows = sheet("a.pintune/review.csv")
    assert {(r["text"], r["before"], r["after"]) for r in rows} == differing(base, "a")
    assert (traffic["total"], traffic["rows"], traffic["changed"]) == (400, 400, len(rows))
    assert sum(move["rows"] for move in traffic["moves"]) == len(rows) > 8
    assert not any(row["label"] for row in rows)
    assert not any(LOG[0].encode() in path.read_bytes() for path in Path("a").iterdir())
    assert 'id="traffic"' in Path("a.pintune/report.html").read_text()
    assert f"traffic: {len(rows)} of 400" in run("log", "a").out
    assert (
        "no answers yet"
        in run("fix", "a", "--reviewed", "a.pintune/review.csv", "--out", "b", code=2).err
    )

    for number, row in enumerate(rows[:8]):
        row["label"] = row["before" if number < 3 else "after"].upper()
    total = dict.fromkeys(rows[0], "") | {"text": "Total", "copies": len(rows)}
    result = pt.fix("a", reviewed=fill([*rows, total]), traffic="log.csv", confidence=0.9, out="b")
    assert plain_labels("b", [r["text"] for r in rows[:8]]) == [
        r["label"].title() for r in rows[:8]
    ]
    assert (result.pins, result.reviewed.mended, result.reviewed.broken) == (31, 5, 3)
    assert result.reviewed.change == pytest.approx((5 - 3) / 8 * len(rows) / 400)
    assert "mended 5 and broke 3" in result.summary()
    reviewed = {row["text"] for row in rows[:8]}
    since = {row for row in differing(base, "b") if row[0] not in reviewed}
    assert (result.traffic.rows, result.traffic.since_first.changed) == (392, len(since))
    assert len(result.traffic.to_pandas()) == result.traffic.changed
    assert pt.diff("a", "b", "log.csv").traffic.unseen <= 208  # Half of them guided these models.
    pt.undo("b", out="back")
    assert not differing("a", "back")


def test_a_review_in_full_gives_the_exact_change_of_accuracy():
    record = Review([(1, 1)] * 30 + [(-1, 1)] * 10 + [(0, 1)] * 10, changed=50, out_of=1000).record
    assert record["change"] == pytest.approx(0.02)
    assert record["change_interval"] == pytest.approx((0.0073, 0.0326), abs=1e-4)


@pytest.mark.parametrize("copies", [[60] + [1] * 140, [1] * 200, [10] * 20 + [1] * 50])
def test_a_review_in_part_covers_the_true_change_whatever_repeats(copies):
    draw, misses = random.Random(0), 0
    verdicts = [1 if count > 1 or at % 7 < 2 else -1 for at, count in enumerate(copies)]
    rows = [at for at, count in enumerate(copies) for _ in range(count)]
    truth = sum(verdicts[at] for at in rows) / 2000
    for _ in range(300):
        top = [*dict.fromkeys(draw.sample(rows, len(rows)))][:20]
        review = Review([(verdicts[at], copies[at]) for at in top], len(rows), 2000)
        low, high = review.record["change_interval"]
        misses += not low <= truth <= high
    assert misses <= 21
    assert replace(review, fair=False).record["change"] is None


def test_rows_that_an_earlier_round_took_from_the_log_stay_in_the_bound(given, base):
    run("fix", *given, "--traffic", "log.csv", "--confidence", 0.9, "--reach", 1, "--out", "a")
    rows = [row | {"label": row["before"]} for row in sheet("a.pintune/review.csv")]
    write("keep.csv", "text,label", right(base, LOG[:100]))
    pt.fix(base, reviewed=fill(rows), keep="keep.csv", out="b")
    write("gaps.csv", "id,text", [*enumerate(["", *LOG])])
    found = pt.diff(base, "b", "gaps.csv", max_changed=0.9)
    assert (found.traffic.rows, found.traffic.unseen) == (400, 400 - len(rows))
    assert found.traffic.bound > len(rows) / 400
    later = pt.fix(
        "b", write("l.csv", "text,label", right(base, texts(1, 7))), traffic="log.csv", out="c"
    )
    assert any("the bound counts" in note for note in later.notes)


def test_fixes_from_a_file_with_the_name_of_the_kept_one_stay_in_the_bound(base):
    for folder, rows in {"new": wrong(base, LOG[:3]), "old": right(base, texts(5, 8))}.items():
        Path(folder).mkdir()
        write(f"{folder}/rows.csv", "text,label", rows)
    pt.fix(base, "new/rows.csv", "old/rows.csv", out="a", reach=0)
    found = pt.diff(base, "a", write("log.csv", "text", zip(LOG)), max_changed=0.9)
    assert found.traffic.unseen == 400 - 3


def test_a_budget_is_met_in_the_served_file_too_or_nothing_is_written(given, base):
    flags = *given, "--traffic", "log.csv", "--out", "a", "--json", "--max-changed"
    assert "at least 2,995 rows" in run("fix", *flags, "0.1%", code=2).err
    refusal = run("fix", *flags, "1%", "--confidence", 0.9, code=1).json
    assert refusal["status"] == "over_budget"
    assert refusal["traffic"]["bound"] > 0.01
    assert not [*Path().glob("a*")]
    traffic = run("fix", *flags, "0.3", "--serve", "bf16").json["traffic"]
    assert max(traffic["bound"], traffic["served"]["bf16"]["bound"]) <= 0.3
    assert traffic["changed"] == len(differing(base, "a"))
    assert (
        traffic["served"]["bf16"]["changed"] == pt.diff(base, "a", "log.csv", serve="bf16").changed
    )


def test_diff_is_a_gate_without_answers_and_spares_a_filled_review(first, base):
    write("log.csv", "text", [[text] for text in LOG])
    models, count = (base, first.folder, "log.csv"), len(differing(base, first.folder))
    outcome = run("diff", *models, "--max-changed", "1%", "--report", "r/d.html", "--json", code=1)
    assert (outcome.json["status"], outcome.json["traffic"]["changed"]) == ("over_budget", count)
    rows = sheet("r/review.csv")
    assert len(rows) == count
    assert pt.diff(*models, max_changed=outcome.json["traffic"]["bound"])
    rows[0]["label"] = "Positive"
    fill(rows, "r/review.csv")
    assert "left r/review.csv as it is" in run("diff", *models, "--report", "r/d.html").err
    assert "not an empty review" in run("diff", *models, "--review", "log.csv", code=2).err
    assert sheet("r/review.csv") == rows


def test_each_class_has_its_recall(given, first, base):
    inputs, labels = zip(*first.held_out, strict=True)
    held = write("held.csv", "text,label", first.held_out)
    flags = "--holdout", held, "--max-flips", 80, "--confidence", 0.9, "--out", "a", "--json"
    recall = run("fix", *given, *flags).json["recall"]
    for when, folder in {"before": base, "after": "a"}.items():
        pairs = [*zip(labels, plain_labels(folder, inputs), strict=True)]
        for name, own in recall.items():
            assert own[when] == pairs.count((name, name)) / labels.count(name)
    result = pt.diff(base, "a", held)
    assert result.recall == recall
    assert len(result.recall) == 2
    assert 'from "' in result.summary()


def test_a_text_stays_a_text_in_the_review_and_an_altered_one_is_refused(first, base):
    log = [{"text": f"=1+{text}"} for text in LOG] * 2
    pt.diff(base, first.folder, log, review="review.csv")
    rows = sheet("review.csv")
    assert Path("review.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert {(row["text"][:3], row["copies"], row["out_of"]) for row in rows} == {
        ("'=1", "2", "800")
    }
    rows[0]["label"] = rows[0]["before"]
    pt.fix(base, reviewed=fill(rows), out="a")
    assert [pin["text"] for pin in pt.pins("a")] == [rows[0]["text"][1:]]
    rows[0]["text"] = "2"
    with pytest.raises(ValueError, match="not the input that pintune wrote"):
        pt.fix(base, reviewed=fill(rows), out="b")


def test_the_first_lines_say_when_nothing_was_measured(given):
    assert "unmeasured" in run("fix", *given, "--out", "a").out.splitlines()[1]
    assert "--traffic" in run("fix", *given, "--max-changed", "1%", "--out", "b", code=2).err


def test_a_long_log_gives_one_sample_in_every_form(first, base, monkeypatch):
    monkeypatch.setattr("pintune._workflow.diff.GATED", 0)
    monkeypatch.setattr("pintune._tune.traffic.division.USUAL_ROWS", 100)
    frame = pd.DataFrame({"id": range(400), "text": [text.replace(" ", "\n", 1) for text in LOG]})
    frame.to_csv("log.csv", index=False)
    frame.to_json("log.jsonl", orient="records", lines=True)
    frame.to_json("log.json", orient="records", indent=1)
    frame.to_parquet("log.parquet", row_group_size=64)
    Path("titled.csv").write_text("\ufeffOur log\n\n" + frame.to_csv(sep=";", index=False) + ";\n")

    def found(data):
        result = pt.diff(base, first.folder, data, max_changed=0.9)
        assert (result.rows, result.traffic.total) == (100, 400)
        return [change.inputs.text for change in result.changes]

    expected = found("log.csv")
    monkeypatch.setattr(files, "STREAMED", 0)
    forms = "log.csv", "titled.csv", "log.jsonl", "log.json", "log.parquet"
    for data in (*forms, frame, datasets.Dataset.from_pandas(frame), frame.to_dict("records")):
        assert found(data) == expected != []


def test_a_streamed_file_is_never_held_whole():
    import tracemalloc

    Path("log.csv").write_text("text\n" + "".join(f"row {i} {'x' * 100}\n" for i in range(150_000)))
    tracemalloc.start()
    table = files.read_table("log.csv", Wanted([("text",)]), ReadOptions(), draw=(draw := Draw(50)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(cells[0].startswith(f"row {number - 2} ") for number, cells in table.rows)
    assert (len(table.rows), draw.total) == (50, 150_000)
    assert peak < Path("log.csv").stat().st_size / 1.5


def test_the_odd_empty_row_of_a_log_is_left_out(given):
    write("log.csv", "id,text", [*enumerate(["", *LOG[:30]])])
    outcome = run("fix", *given, "--traffic", "log.csv", "--out", "a", "--json")
    assert outcome.json["traffic"]["rows"] == 30
    assert "left out 1 row of the traffic" in outcome.err


def _images():
    paths = [kit.picture(Path(f"p/{i}.png"), i) for i in range(110)]
    return kit.image_model("base"), [{"image": Image.open(path)} for path in paths], "label"


def _numbers():
    write("plants.csv", kit.PLANT_COLUMNS, kit.plants(80, 0))
    pt.fit("plants.csv", target="yield", ignore="kind", epochs=30, out="fitted")
    pt.unpin("fitted", all=True, out="base")
    return (
        "base",
        [dict(zip(("height", "water", "soil"), r, strict=False)) for r in kit.plants(30, 1)],
        "yield",
    )


def _entities():
    return tiny.tagger("base"), [{"tokens": text} for text in LOG[:30]], "tags"


def _answers():
    folder = tiny.saved("base", tiny.bert("ForQuestionAnswering"), tiny.bert_tokenizer())
    rows = [{"question": "ka ba", "context": " ".join({*t.split()})} for t in LOG[:40]]
    return folder, rows, "answer"


def _translations():
    return tiny.saved("base", *tiny.translator()), [{"prompt": t} for t in LOG[:30]], "completion"


def _speech():
    for number in range(12):
        soundfile.write(f"{number}.wav", tiny.tone(number), tiny.RATE, "FLOAT")
    rows = [{"audio": f"{number}.wav"} for number in range(12)]
    return tiny.saved("base", *tiny.whisper()), rows, None


def _prompts():
    folder = tiny.saved("base", language.model("gpt2"), language.tokenizer("gpt2"))
    return folder, [{"prompt": prompt} for prompt in language.PROMPTS], "completion"


FIXES = {
    _images: lambda said: "cat" if said != "cat" else "dog",
    _numbers: lambda said: said + 9,
    _entities: lambda said: " ".join(["B-LOC"] * len(said.split())),
    _answers: None,
    _translations: lambda _: "ka ka",
    _speech: lambda said: "fa" if said != "fa" else "do",
    _prompts: lambda _: " capital",
}


@pytest.mark.parametrize("make", FIXES, ids=lambda make: make.__name__[1:])
def test_every_task_counts_what_predict_shows_and_takes_its_review(make, any_perplexity):
    base, (row, *log), column = make()
    said = pt.predict(base, [row]).predictions[0]
    answer = (
        FIXES[make](said)
        if FIXES[make]
        else next(w for w in row["context"].split() if w not in said)
    )
    result = pt.fix(base, [row | {column or "completion": answer}], traffic=log, out="a")
    before, after = (pt.predict(folder, log).predictions for folder in (base, "a"))
    least = json.loads(Path("a.pintune/pins.jsonl").read_text().splitlines()[0]).get("tolerance")
    count = sum(abs(a - b) > least if least else a != b for a, b in zip(before, after, strict=True))
    assert (result.traffic.rows, result.traffic.changed) == (len(log), count)
    rows = sheet("a.pintune/review.csv")
    empty = [*rows[0]][-4]
    answered = next(row for row in rows if row["before"])  # A tiny generator may say nothing.
    answered[empty] = " is" if make is _prompts else answered["before"]
    again = pt.fix("a", reviewed=fill(rows, "a.pintune/review.csv"), out="b")
    assert (again.reviewed.rows, again.reviewed.broken) == (1, make is not _prompts)
    assert again.pins > result.pins


def test_a_cross_encoder_takes_a_confidence_a_reach_and_a_review():
    tiny.saved("base", tiny.bert("ForSequenceClassification", num_labels=1), tiny.bert_tokenizer())
    model, names = st.CrossEncoder("base"), ("query", "positive", "negative")
    fix, *log = tiny.swapped(tiny.triples(model, 40, 1))
    learn, log = ([dict(zip(names, row, strict=True)) for row in rows] for rows in ([fix], log))
    result = pt.fix("base", learn, traffic=log, confidence=0.7, reach=0.8, out="a")
    pt.tune(model, pt.Rankings(model, *zip(fix)), confidence=0.7, reach=0.8)
    fixed = st.CrossEncoder("a")
    assert tiny.leads(fixed, [fix]) == pytest.approx(tiny.leads(model, [fix]), abs=0.01)
    assert result.median_confidence.fixes.after >= 0.7
    (row := sheet("a.pintune/review.csv")[0])["label"] = "negative"
    assert pt.fix("a", reviewed=fill([row]), out="b").reviewed.broken == 1
    assert tiny.leads(st.CrossEncoder("b"), [[*map(row.get, names)]])[0] < 0

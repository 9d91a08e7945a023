"""``--confidence``, ``--reach``, variations and budgets, judged with plain transformers."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from pintune._tasks.image import variations as images
from pintune._tasks.text.variations import variations
from tests.kit import (
    LABELS,
    PLANT_COLUMNS,
    contents,
    image_model,
    picture,
    plain_logits,
    plants,
    right,
    run,
    text_model,
    texts,
    write,
    wrong,
)

pytestmark = pytest.mark.usefixtures("here")


def chances(folder, rows):
    logits = plain_logits(folder, [text for text, _ in rows])
    return logits.softmax(1)[range(len(rows)), [LABELS.index(label) for _, label in rows]]


def stored(folder):
    lines = Path(f"{folder}.pintune/pins.jsonl").read_text().splitlines()
    return {pin["inputs"]["text"]: pin.get("confidence") for pin in map(json.loads, lines)}


@pytest.mark.parametrize("flags", [[], ["--reach", 0], ["--train"]])
def test_fixes_get_it_and_kept_rows_that_had_it_keep_it(base, first, flags):
    files = "--learn", first.learn, "--keep", first.keep
    run("fix", base, *files, "--confidence", 0.8, *flags, "--out", "v")
    had = chances(base, first.kept) >= 0.8
    assert had.any() and not had.all()  # noqa: PT018
    assert (chances("v", first.fixes) >= 0.8).all()
    assert (chances("v", first.kept)[had] >= 0.8).all()
    assert [stored("v")[text] for text, _ in first.kept] == [0.8 if own else None for own in had]


def test_a_folder_remembers_it_until_it_is_undone(first):
    rounds = [
        write(f"{seed}.csv", "text,label", wrong(first.folder, texts(2, seed)))
        for seed in (7, 8, 9)
    ]
    run("fix", first.folder, "--learn", rounds[0], "--confidence", 0.8, "--out", "v2")
    assert run("fix", "v2", "--learn", rounds[1], "--out", "v3", "--json").json["confidence"] == 0.8
    run("fix", "v3", "--learn", rounds[2], "--confidence", 0, "--out", "v4")
    assert [stored("v4")[texts(2, seed)[0]] for seed in (7, 8, 9)] == [0.8, 0.8, None]
    promised = [text for text, level in stored("v4").items() if level]
    assert (plain_logits("v4", promised).softmax(1).amax(1) >= 0.8).all()
    assert "at least 80%" in run("log", "v4").out
    run("undo", "v2", "--out", "back")
    assert stored("back") == stored(first.folder)
    assert run("log", "back", "--json").json["confidence"] is None


def test_the_label_without_its_confidence_is_broken_and_can_be_mended(base, first):
    run("fix", base, "--learn", first.learn, "--confidence", 0.95, "--out", "sure")
    run("fix", base, "--learn", first.learn, "--reach", 0, "--out", "unsure")
    assert "95% was promised" in run("verify", "unsure", "--pins", "sure", code=1).out
    run("fix", "unsure", "--learn", "sure", "--out", "mended")
    assert (chances("mended", first.fixes) >= 0.95).all()


def test_a_confidence_past_the_head_says_what_the_head_can_give(base, first):
    flags = "--confidence", 0.9999999, "--params", "*.layer.1.*"
    outcome = run("fix", base, "--learn", first.learn, *flags, "--out", "v", code=2)
    assert "at most about 0.9" in outcome.err
    assert not Path("v").exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--confidence", 90],
        ["--reach", 2],
        ["--max-flips", 3],
        ["--max-flips", "x%"],
        ["--max-drop", -1],
    ],
)
def test_a_bad_value_names_its_flag(first, flags):
    assert flags[0] in run("fix", "none", "--learn", first.learn, *flags, "--out", "v", code=2).err


def test_a_number_has_no_confidence(first):
    model = text_model("m", ["score"], problem_type="regression")
    learn = write("l.csv", "text,label", [("ba be", 1.5)])
    assert (
        "--confidence"
        in run("fix", model, "--learn", learn, "--confidence", 0.9, "--out", "v", code=2).err
    )


def test_tables_images_and_several_labels_get_it(garden):
    rows = [[*row[:3], "Oak", 0] for row in plants(30, 5) if row[3] == "Moss"][:1]
    for seed, label in enumerate(["cat", "dog"]):
        picture(Path(f"pictures/{label}/a.png"), seed)
    tags = text_model("tags", ("a", "b", "c"), problem_type="multi_label_classification")
    cases = {
        garden: write("t.csv", PLANT_COLUMNS, rows),
        image_model(Path("vit")): "pictures",
        tags: write("m.csv", "text,label", [("ba be bi", "a|c")]),
    }
    for number, (model, learn) in enumerate(cases.items()):
        answer = run(
            "fix", model, "--learn", learn, "--confidence", 0.9, "--out", number, "--json"
        ).json
        assert answer["median_confidence"]["fixes"]["after"] >= 0.9
        assert "at least 90%" in run("verify", number).out
    assert (
        (plain_logits("2", ["ba be bi"]).sigmoid() - torch.tensor([1, 0, 1])).abs() <= 0.1
    ).all()


def test_a_drop_writes_nothing_unless_a_budget_allows_it_and_is_then_the_first_line(base, first):
    given = "fix", base, "--learn", first.learn, "--holdout"
    given += (write("h.csv", "text,label", rows := right(base, texts(200, 6))),)
    assert "accept the fall with --max-drop" in run(*given, "--out", "v", code=1).err
    assert run(*given, "--max-drop", 100, "--out", "v").out.startswith(
        "WARNING: the pins hold, but"
    )
    assert "pins hold, but a measure got worse" in Path("v.pintune/report.html").read_text()
    flips = int((chances("v", rows) < 0.5).sum())
    for flags in (["--max-flips", flips - 1], ["--max-flips", "1%"], ["--max-drop", 1]):
        answer = run(*given, *flags, "--out", "w", "--json", code=1).json
        assert (answer["status"], answer["holdout"]["negative_flips"]) == ("over_budget", flips)
        assert not Path("w").exists()
    run(*given, "--max-flips", flips, "--out", "w")
    assert contents("w")["model.safetensors"] == contents("v")["model.safetensors"]


def test_without_a_held_out_file_the_report_claims_nothing(base, first):
    keep = write("k.csv", "text", [[text] for text in texts(100, 6)])
    answer = run("fix", base, "--learn", first.learn, "--keep", keep, "--out", "v", "--json").json
    assert answer["estimate"]["pins"] == 20
    page = Path("v.pintune/report.html").read_text()
    assert "Not measured" in page
    assert "<h1>All 104 pins hold" in page
    assert "right answers" not in page
    assert answer["warning"] is None


def test_unseen_variations_are_counted_as_the_saved_model_answers_them(base, first):
    answer = run("fix", base, "--learn", first.learn, "--out", "v", "--json").json
    unseen = [(text, y) for fix, y in first.fixes for (text,) in variations((fix,))[1]]
    assert 0 < answer["variations"]["unseen"] <= len(unseen)  # Some are one to this tokenizer.
    assert answer["variations"]["right"] <= (chances("v", unseen) > 0.5).sum()
    assert len(stored("v")) == len(first.fixes)
    plain = run("fix", base, "--learn", first.learn, "--no-vary", "--out", "w", "--json").json
    assert plain["variations"] is None


@pytest.mark.parametrize(
    "text",
    [
        "The battery never lasts.",
        "US",
        "Is it waterproof?",
        "这个很好。",
        "🙂",
        "unhappy, not useless",
    ],
)
def test_variations_of_a_text_differ_and_spare_its_negations(text):
    seen, unseen = variations((text,))
    assert variations((text,)) == (seen, unseen)
    assert len({(text,), *seen, *unseen}) == 1 + len(seen) + len(unseen)
    for (varied,) in seen + unseen:
        assert all(w in varied.lower() for w in ("never", "not", "unhappy", "useless") if w in text)
        assert ("?" in varied) == ("?" in text)
        assert varied.isascii() == text.isascii()


def test_variations_of_a_picture_differ_and_keep_its_size():
    image = Image.open(picture(Path("a.png"), 0))
    varied = [effect(image) for effects in images.effects("a") for effect in effects]
    assert {own.size for own in varied} == {image.size}
    assert len({own.tobytes() for own in (image, *varied)}) == 7

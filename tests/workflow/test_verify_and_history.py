import shutil
from pathlib import Path

import pytest

from tests.kit import contents, copied, plain_labels, run, text_model, texts, write, wrong

pytestmark = pytest.mark.usefixtures("here")


def test_verify_passes_a_fixed_folder(first):
    outcome = run("verify", first.folder, "--json").json
    expected = {"ok": True, "status": "verified", "pins": 34, "broken": [], "runtimes": ["torch"]}
    assert outcome == expected | {
        "regions": [],
        "calls": ['pipeline("text-classification"), with each text alone'],
    }


def test_verify_lists_the_rows_that_another_checkpoint_breaks(base, first):
    outcome = run("verify", base, "--pins", first.folder, "--json", code=1).json
    assert (outcome["ok"], outcome["status"], outcome["pins"]) == (False, "broken", 34)
    assert [(row["inputs"]["text"], row["label"]) for row in outcome["broken"]] == first.fixes
    assert all(row["prediction"] != row["label"] and row["margin"] < 0 for row in outcome["broken"])
    text = run("verify", base, "--pins", first.folder, code=1).out
    assert f'learn.csv, row 2 "{first.fixes[0][0]}"' in text
    assert "4 of 34 pins broken" in text


def test_a_pin_on_a_label_that_the_model_lacks_is_broken(first):
    other = text_model(Path("other"), labels=("spam", "ham"))
    broken = run("verify", other, "--pins", first.folder, "--json", code=1).json["broken"]
    assert [row["margin"] for row in broken] == [None] * 34


def test_verify_refuses_a_model_without_pins_and_pins_of_another_kind(base, garden):
    outcome = run("verify", base, "--json", code=2)
    assert "--pins" in outcome.err
    assert outcome.json.keys() >= {"ok", "status", "pins", "broken"}
    assert "pins are on tables" in run("verify", base, "--pins", garden, code=2).err


def test_undo_walks_back_through_replacing_and_unpinning_to_the_first_weights(base, first):
    late = write("late.csv", "text,label", wrong(first.folder, [first.kept[0][0], *texts(2, 20)]))
    run("fix", first.folder, "--learn", late, "--replace", "--out", "v2")
    run("unpin", "v2", first.learn, "--out", "v3")
    log = run("log", "v3", "--json").json
    assert [(r["command"], r["pins"], r["removed"]) for r in log["rounds"]] == [
        ("fix", 34, 0),
        ("fix", 36, 1),
        ("unpin", 32, 4),
    ]
    for number, (start, earlier) in enumerate([("v3", "v2"), ("u0", first.folder), ("u1", base)]):
        run("undo", start, "--out", f"u{number}")
        assert contents(f"u{number}")["model.safetensors"] == contents(earlier)["model.safetensors"]
    assert pin_lines("u0") == pin_lines("v2")
    assert pin_lines("u1") == pin_lines(first.folder)
    assert pin_lines("u2") == []
    assert "no fix or unpin to undo" in run("undo", "u2", "--out", "u3", code=2).err


def pin_lines(folder):
    return sorted(Path(f"{folder}.pintune/pins.jsonl").read_text().splitlines())


def test_undo_refuses_weights_that_changed_since(base, first):
    copied(first.folder, "copy")
    shutil.copy(text_model(Path("other"), seed=9) / "model.safetensors", "copy")
    assert "cannot undo round 1" in run("undo", "copy", "--out", "back", code=2).err
    assert not Path("back").exists()


def test_an_unpinned_input_can_take_another_answer(first):
    text = first.fixes[0][0]
    release = write("r.csv", "text", [[text], ["ba ba ba"]])
    outcome = run("unpin", first.folder, release, "--out", "v2")
    assert "Removed 1 pin. All 33 pins hold" in outcome.out
    assert "no pin for 1 row, such as r.csv, row 3" in outcome.err
    assert contents("v2")["model.safetensors"] == contents(first.folder)["model.safetensors"]
    rows = wrong("v2", [text])
    run("fix", "v2", "--learn", write("l.csv", "text,label", rows), "--out", "v3")
    assert plain_labels("v3", [text]) == [rows[0][1]]


def test_unpin_refuses_a_file_that_matches_nothing(first):
    release = write("r.csv", "text", [["ba ba ba"]])
    assert "no row of r.csv" in run("unpin", first.folder, release, "--out", "v", code=2).err


def test_unpin_all_gives_the_checkpoint_alone(base, first):
    run("unpin", first.folder, "--all", "--out", "bare")
    assert contents("bare").keys() == contents(base).keys()
    run("verify", "bare", "--pins", first.folder)


def test_log_tells_each_round(first):
    text = run("log", first.folder).out
    assert "learn: learn.csv, keep: keep.csv, holdout: holdout.csv" in text
    assert "learned 4, skipped 3, 34 pins" in text
    assert "of 80 held-out rows" in text

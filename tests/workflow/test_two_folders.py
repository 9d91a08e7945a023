"""The model's folder can be shared, and its history is never silently left behind."""

import json
import shutil
from pathlib import Path

import pytest

import pintune as pt
from tests.kit import PLANT_COLUMNS, contents, plants, right, run, texts, write, wrong

pytestmark = pytest.mark.usefixtures("here")


def having(folder, text):
    return [name for name in contents(folder) if text.encode() in Path(folder, name).read_bytes()]


@pytest.fixture
def moved(first):
    """The model alone, as after a download."""
    return shutil.copytree(first.folder, "moved")


def test_the_rows_and_paths_are_in_the_history_alone(first, base):
    history = f"{first.folder}.pintune"
    for secret in (first.fixes[0][0], first.kept[0][0], "learn.csv", str(base)):
        assert having(history, secret)
        assert not having(first.folder, secret)
    assert first.outcome["history"] == history
    assert json.loads((first.folder / "pintune.json").read_text())["pins"] == 34


def test_a_fitted_model_has_no_row_or_path():
    rows = plants(40, 0)
    table = write(Path("secret.csv").resolve(), PLANT_COLUMNS, rows)
    run("fit", table, "--target", "kind", "--epochs", 20, "--model", "mlp", "--out", "m")
    assert set(contents("m")) == {"model.safetensors", "table_model.json", "pintune.json"}
    for secret in ("secret", *(f"{row[0]}," for row in rows)):
        assert not having("m", secret)


@pytest.mark.parametrize("command", ["fix", "verify", "log", "pins", "undo", "unpin"])
def test_a_model_without_its_history_is_an_error_that_says_what_to_pass(first, moved, command):
    more = {"fix": ["--learn", first.learn], "unpin": [first.learn]}.get(command, [])
    more += ["--out", "v"] * (command in ("fix", "undo", "unpin"))
    assert "has 34 pins, but" in (error := run(command, moved, *more, code=2).err)
    assert "--history" in error
    run(command, moved, *more, "--history", f"{first.folder}.pintune")


def test_a_model_predicts_without_its_history_and_may_start_anew(first, moved):
    assert run("predict", moved, first.learn).predictions == [label for _, label in first.fixes]
    found = run("fix", moved, "--learn", first.learn, "--history", "none", "--out", "v", "--json")
    assert found.json["pins"] == 4


def test_the_history_of_another_round_is_refused(first, moved):
    run("unpin", first.folder, first.learn, "--out", "v")
    assert "another model or round" in run("verify", moved, "--history", "v.pintune", code=2).err


def test_a_history_is_not_overwritten(first):
    shutil.copytree(f"{first.folder}.pintune", "v.pintune")
    assert "v.pintune already exists" in run("undo", first.folder, "--out", "v", code=2).err


def test_forget_erases_a_row_from_every_round(first):
    (text, _), other = first.fixes[:2]
    run("unpin", first.folder, write("one.csv", "text", [[text]]), "--out", "released")
    assert having("released.pintune", text) == ["rounds/0002/removed.jsonl"]
    run("unpin", "released", "one.csv", "--forget", "--out", "forgotten")
    assert not having("forgotten.pintune", text)
    assert having("forgotten.pintune", other[0])
    run("undo", "forgotten", "--out", "a")
    run("undo", "a", "--out", "b")
    assert run("verify", "b", "--json").json["pins"] == 33


def test_a_model_with_no_pins_has_no_history_and_no_note(first, base):
    run("unpin", first.folder, "--all", "--out", "a")
    run("fix", base, "--learn", first.learn, "--no-pins", "--out", "b")
    assert contents("a").keys() == contents("b").keys() == contents(base).keys()
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b"]


def test_a_licence_and_a_card_go_on_but_old_weights_and_rows_do_not(base):
    shutil.copytree(base, "m")
    kept = {"LICENSE": "MIT", "README.md": "![](art/logo.png)", "art/logo.png": "", "NOTICE": "x"}
    left = dict.fromkeys(["pytorch_model.bin", "train.csv", "data/notes.txt", "mine.txt"], "")
    left |= {"a.json": '[{"text": "x"}]', "dev.txt": "", "head.pkl": "", "b.md": texts(1, 1)[0]}
    for name, text in (kept | left).items():
        Path("m", name).parent.mkdir(exist_ok=True)
        Path("m", name).write_text(text)
    write("m/mine.txt", "text,label", wrong(base, texts(1, 1)))
    assert "train.csv" in run("fix", "m", "--learn", "m/mine.txt", "--out", "v").err
    run("undo", "v", "--out", "back")
    for folder in ("v", "back"):
        assert {name: Path(folder, name).read_text() for name in kept} == kept
        assert not left.keys() & contents(folder).keys()


@pytest.mark.parametrize("change", ["copied over", "new weights"])
def test_an_export_of_other_weights_is_an_error_that_names_it(change):
    table = write("t.csv", PLANT_COLUMNS, plants(40, 0))
    flags = "--target", "kind", "--model", "mlp", "--epochs", 20
    run("fit", table, *flags, "--serve", "onnx", "--out", "old")
    run("fit", table, *flags, "--seed", 1, "--out", "new")
    if change == "copied over":
        shutil.copytree("new", "old", dirs_exist_ok=True)
        shutil.copytree("new.pintune", "old.pintune", dirs_exist_ok=True)
    else:
        shutil.copyfile("new/model.safetensors", "old/model.safetensors")
    for command in (["verify", "old"], ["predict", "old", table, "--serve", "onnx"]):
        assert "model.onnx is out of date" in run(*command, code=2).err


def test_the_export_of_a_model_with_no_history_is_what_verify_runs(base, first):
    keep = write("k.csv", "text,label", first.kept[:2])
    run("fix", base, "--learn", keep, "--serve", "onnx", "--no-pins", "--out", "v")
    shutil.copyfile(first.folder / "model.safetensors", "v/model.safetensors")
    assert "in onnx" in run("verify", "v", "--pins", first.learn, "--serve", "onnx", code=1).out


@pytest.mark.parametrize("name", ["{}", "{}.pintune", "{}.pintune/pins.jsonl"])
def test_the_library_loads_a_folders_pins(first, base, name):
    from transformers import AutoModelForSequenceClassification as Auto

    pins = pt.load_pins(name.format(first.folder))
    assert pt.verify(Auto.from_pretrained(first.folder), pins).ok
    assert len(pt.verify(Auto.from_pretrained(base), pins).broken) == len(first.fixes)


def test_verify_takes_the_librarys_pins(first, base):
    pt.save_pins(pt.load_pins(first.folder), file := "pins.safetensors")
    assert run("verify", first.folder, "--pins", file, "--json").json["pins"] == 34
    assert "4 of 34 pins broken" in run("verify", base, "--pins", file, code=1).out
    error = run("fix", base, "--learn", first.learn, "--keep", file, "--out", "v", code=2).err
    assert "save_pins" in error


def test_pinned_rows_do_not_flatter_the_held_out_score(first, base):
    held = write("h.csv", "text,label", first.fixes + right(base, texts(3, 9)))
    found = run("fix", base, "--learn", first.learn, "--holdout", held, "--out", "v", "--json")
    assert (found.json["holdout"]["rows"], found.json["holdout"]["before"]) == (3, 1)

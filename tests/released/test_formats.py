"""Files and folders that the release wrote open whole."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pintune as pt
from tests.kit import contents, run
from tests.released import cases
from tests.released.cases import DATA

FOLDERS = "text multi-label scored-pairs image language adapter table table-of-numbers"
FOLDERS += " confident entities answers rankings translation speech chat served"  # Of version 2.
each_folder = pytest.mark.parametrize("name", FOLDERS.split())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """The adapter looks for its base in the working folder."""
    monkeypatch.chdir(shutil.copytree(DATA, tmp_path / "data"))


def expected(name):
    return json.loads((DATA / "expected" / f"{name}.json").read_text("utf-8"))


def within(old, new):
    """``new`` without the keys that ``old`` lacks."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


def assert_state(folder, name, state):
    assert cases.weights_digest(folder) == state["weights"]
    if state["pins"]:
        assert run("verify", folder, "--json").json["pins"] == state["pins"]
    said = run("predict", folder, f"inputs/{name}.csv", *state["flags"]).predictions
    if name in ("scored-pairs", "table-of-numbers"):
        numbers = [float(text) for text in state["predictions"]]
        assert [float(text) for text in said] == pytest.approx(numbers, rel=1e-3, abs=1e-3)
    else:
        assert said == state["predictions"]


@each_folder
def test_a_folder_lists_its_rounds(name):
    log = expected(name)["log"]
    assert within(log, run("log", f"folders/{name}", "--json").json) == log
    assert f"Round {len(log['rounds'])}" in run("log", f"folders/{name}").out


@each_folder
def test_a_folder_verifies_predicts_and_is_undone_to_its_start_bit_for_bit(name):
    folder, (*earlier, last) = f"folders/{name}", expected(name)["states"]
    assert_state(folder, name, last)
    for number, state in enumerate(reversed(earlier)):
        run("undo", folder, "--out", folder := f"back-{number}")
        assert_state(folder, name, state)
    run("undo", folder, "--out", "further", code=2)


@each_folder
def test_a_folder_takes_a_further_fix_that_keeps_its_pins_and_can_be_undone(name):
    folder, last = f"folders/{name}", expected(name)["states"][-1]
    shutil.copytree(folder, "private", copy_function=shutil.copyfile)
    Path("private/report.html").write_text("private rows")
    flags = ["--out", "next", *["--max-perplexity-rise", 50] * (name in ("language", "chat"))]
    run("fix", Path("private").resolve(), "--learn", f"inputs/{name}-fix.csv", *flags)
    assert cases.weights_digest("next") != last["weights"]
    run("unpin", "next", f"inputs/{name}-fix.csv", "--out", "fewer")
    assert run("verify", "next", "--json").json["pins"] == last["pins"] + 1
    assert run("verify", "next", "--pins", folder, "--json").json["pins"] == last["pins"]
    run("undo", "next", "--out", "back")
    assert_state("back", name, last)
    run("undo", "back", "--out", "before")
    assert_state("before", name, expected(name)["states"][-2])
    assert contents(folder) == contents(DATA / folder)
    for out in ("next", "fewer", "back"):
        assert_nothing_of_the_users(out, folder, name)


def assert_nothing_of_the_users(out, folder, name):
    """It has the files and the tensors that served before, and a note."""
    served = {file for file in contents(folder) if not file.startswith("pintune/")}
    assert set(contents(out)) == served | {"pintune.json"}
    for file in (file for file in served if file.endswith(".safetensors")):
        assert load_file(f"{out}/{file}").keys() == load_file(f"{folder}/{file}").keys()
    lines = (line for end in ("", "-fix") for line in rows_of(f"inputs/{name}{end}.csv"))
    secrets = {cell for row in lines for cell in row if " " in cell or "/" in cell}
    secrets |= {str(Path.cwd()), "private", ".csv"}
    for file in contents(out):
        assert not [own for own in secrets if own.encode() in Path(out, file).read_bytes()]


def rows_of(path):
    return [*csv.reader(Path(path).read_text("utf-8").splitlines())][1:]


@pytest.mark.parametrize("name", ["tensor", "tuple", "tokenizer", "completions"])
def test_saved_pins_load_as_they_were_made(name):
    model, made = cases.saved_pins()[name]
    loaded = pt.load_pins(f"pins/{name}.safetensors")
    for old, new in zip(loaded, made, strict=True):
        assert (type(old), len(old), old.recorded) == (type(new), len(new), new.recorded)
        torch.testing.assert_close((old.x, old.y), (new.x, new.y))
    check = pt.verify(model, loaded)
    assert check.ok
    torch.testing.assert_close(check.slack, pt.verify(model, made).slack, rtol=1e-4, atol=1e-10)
    pt.save_pins(loaded, "again")
    assert not pt.verify(cases.filled(model, -1.0), pt.load_pins("again")).ok


def assert_same(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_patch_applies_and_reverts_bit_for_bit():
    (model, keep), patch = cases.guarded(), pt.Patch.load("patch.safetensors")
    patch.apply(model)
    assert_same(model, load_file("model-at-end.safetensors"))
    assert pt.verify(model, keep).ok
    patch.revert(model)
    assert_same(model, cases.guarded()[0].state_dict())


def test_saved_pins_keep_their_confidence():
    model, (pins,) = cases.mlp(), pt.load_pins("pins/sure.safetensors")
    model.load_state_dict(load_file("model-sure.safetensors"))
    assert pins.confidence.tolist() == [0.9, 0.9]
    assert pt.verify(model, pins).ok


@pytest.mark.parametrize("version", ["", "-2"])
def test_a_guard_resumes_and_its_patch_leads_back_to_before_the_first_part(version):
    model, keep = cases.guarded()
    model.load_state_dict(load_file(f"model-at-save{version}.safetensors"))
    with pt.protect(model.train(), keep, resume=f"guard{version}.safetensors") as guard:
        cases.train(model, guard, range(4, 8))
    assert (guard.result.ok, guard.result.kept) == (True, len(keep))
    assert pt.verify(model, keep).ok
    guard.result.patch.revert(model)
    assert_same(model, cases.guarded()[0].state_dict())

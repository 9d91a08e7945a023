"""Each mistake gets a message that names it, and costs the user nothing."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.kit import contents, copied, plain_labels, run, texts, write

pytestmark = pytest.mark.usefixtures("here")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

LONG = " ".join(["ba"] * 31)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review,label\nba,0\n", 'f.csv has no column "text"; it has "review", "label"'),
        ("text\nba\n", 'f.csv has no column "label"'),
        (
            "text,label\nba,0\nbe,postive\n",
            'row 3: unknown label "postive" (did you mean "Positive"?)',
        ),
        ("text,label\nba,2\nbe,2\n", 'row 2: unknown label "2"'),
        ("text,label\nba,0\nbe,\n", 'f.csv, row 3: no answer in column "label"'),
        ("text,label\nba,0\n ,1\n", 'f.csv, row 3: column "text" is empty'),
        (f"text,label\nba,0\n{LONG},1\n", "f.csv, row 3: the text is too long"),
        (f"text,label\n{'a' * 1_000_001},1\n", 'row 2: column "text" has over 1,000,000'),
        ("text,label\n", "f.csv has a header and no rows"),
        ("text,label\nba,\x1b[31mx\n", r'"\x1b[31mx"'),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_row_and_cause(base, content, message):
    Path("f.csv").write_text(content)
    assert message in run("fix", base, "--learn", "f.csv", "--out", "v", code=2).err
    assert os.listdir() == ["f.csv"]


@pytest.mark.parametrize("flag", ["--keep", "--holdout"])
def test_only_the_fixes_can_bring_a_new_label(base, first, flag):
    other = write("f.csv", "text,label", [("ba", "Neutral"), ("be", "Neutral")])
    outcome = run("fix", base, "--learn", first.learn, flag, other, "--out", "v", code=2)
    assert 'f.csv, row 2: unknown label "Neutral"' in outcome.err


def test_a_slip_in_a_column_flag_does_not_fall_back_on_the_default(base, first):
    outcome = run(
        "fix", base, "--learn", first.learn, "--label-column", "lable", "--out", "v", code=2
    )
    assert 'no column "lable"' in outcome.err


def test_truncate_accepts_long_texts_and_the_folder_remembers_it(base):
    learn = write("l.csv", "text,label", [(LONG + " do du", "Positive"), ("be", "Negative")])
    run("fix", base, "--learn", learn, "--truncate", "--out", "v")
    assert plain_labels("v", [" ".join(["ba"] * 30)]) == ["Positive"]
    run("verify", "v")
    assert contents("v")["tokenizer.json"] == contents(base)["tokenizer.json"]


def test_the_output_never_lands_on_the_input_or_on_other_files(first):
    before = contents(first.folder.parent)
    for out in (first.folder, first.folder / "inner", first.folder.parent, first.learn):
        outcome = run("fix", first.folder, "--learn", first.learn, "--out", out, code=2)
        assert "choose a new folder" in outcome.err
    assert contents(first.folder.parent) == before


def headless(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name: w.clone() for name, w in weights.items() if "classifier" not in name}
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors")


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_code(folder):
    (folder / "own.py").write_text("open('ran', 'w')")
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (headless, "not a trained classifier"),
        (pickled, "model.safetensors"),
        (with_code, "custom code"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cannot load the model m"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
    ],
)
def test_a_model_that_cannot_be_trusted_or_read_is_refused(base, first, damage, message):
    damage(Path(shutil.copytree(base, "m")))
    assert message in run("predict", "m", first.learn, code=2).err
    assert os.listdir() == ["m"]


def test_a_missing_folder_or_device_is_named(base, first):
    assert "./nowhere: no such folder" in run("predict", "./nowhere", first.learn, code=2).err
    assert "--device abacus" in run("predict", base, first.learn, "--device", "abacus", code=2).err


@pytest.mark.parametrize("command", ["verify", "log", "undo", "fix", "unpin"])
def test_a_damaged_ledger_stops_every_command(first, command):
    pins = Path(f"{copied(first.folder, 'm')}.pintune/pins.jsonl")
    pins.write_text("".join(pins.read_text().splitlines(keepends=True)[:-1]))
    rest = {"undo": [], "fix": ["--learn", first.learn], "unpin": [first.learn]}
    flags = [*rest[command], "--out", "v"] if command in rest else []
    assert "pins.jsonl is damaged" in run(command, "m", *flags, code=2).err


def test_nothing_is_published_if_the_saved_files_break_a_pin(base, first, monkeypatch):
    from pintune._tasks.text.task import TextTask

    def lose_the_edit(self, folder):
        shutil.copytree(base, folder, dirs_exist_ok=True)

    monkeypatch.setattr(TextTask, "save", lose_the_edit)
    outcome = run("fix", base, "--learn", first.learn, "--out", "v", "--json", code=1).json
    assert (outcome["status"], len(outcome["broken"])) == ("broken", 4)
    assert os.listdir() == []


@posix
@pytest.mark.parametrize("room", [100, 50_000])
def test_a_full_disk_leaves_nothing_behind(first, room):
    import resource

    learn = write("l.csv", "text,label", zip(texts(2, 30), [0, 1], strict=True))
    before, limits = contents(first.folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        fixing = run("fix", first.folder, "--learn", learn, "--out", "v", code=2)
        undoing = run("undo", first.folder, "--out", "v", code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write v" in fixing.err
    assert "cannot write v" in undoing.err
    assert os.listdir() == ["l.csv"]
    assert contents(first.folder) == before


KILLED_IN_MID_WRITE = """
import os, pathlib, sys
from pintune._cli.main import main
from pintune._workflow import publishing
def kill(*_):
    os.kill(os.getpid(), int(sys.argv[1]))
if sys.argv[2] == "writing":
    publishing.write_ledger = kill
else:
    rename = pathlib.Path.rename
    pathlib.Path.rename = lambda *paths: (rename(*paths), kill())
sys.exit(main(sys.argv[3:]))
"""


@posix
@pytest.mark.parametrize(
    ("name", "moment"), [("SIGKILL", "writing"), ("SIGTERM", "writing"), ("SIGKILL", "publishing")]
)
def test_a_kill_leaves_no_model_without_its_history_and_the_next_run_works(garden, name, moment):
    learn = write("l.csv", "height,water,soil,kind", [(900, 3, "clay", "Oak")])
    command, before = ["fix", str(garden), "--learn", learn, "--out", "v"], contents(garden)
    script = [sys.executable, "-c", KILLED_IN_MID_WRITE, str(int(getattr(signal, name))), moment]
    killed = subprocess.run([*script, *command], capture_output=True, text=True)
    assert killed.returncode == (-9 if name == "SIGKILL" else 130)
    assert "Traceback" not in killed.stderr
    assert not Path("v").exists()
    assert Path("v.pintune").exists() == (moment == "publishing")
    assert contents(garden) == before
    run(*command)
    assert sorted(os.listdir()) == ["l.csv", "v", "v.pintune"]


def test_help_and_log_start_without_torch(first):
    script = (
        "import sys; from pintune._cli.main import main; main(sys.argv[1:]); "
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, "log", first.folder], capture_output=True)
    assert done.returncode == 0, done.stderr


def test_too_little_memory_is_named_in_the_flags_terms(base, first):
    error = run("fix", base, "--learn", first.learn, "--memory", 1e-6, "--out", "v", code=2).err
    assert "--memory must be from 0.001 to 100000, in GiB" in error
    keep = write("k.csv", "text", zip(dict.fromkeys(texts(9000, 1))))
    files = "--learn", first.learn, "--keep", keep
    error = run("fix", base, *files, "--memory", 0.001, "--out", "v", code=2).err
    assert "Raise --memory, or keep fewer" in error


def test_a_budget_without_answers_is_refused_before_any_model_runs(base, monkeypatch):
    monkeypatch.delattr("pintune._workflow.diff._judged")
    file = write("f.csv", "text", [["ba"]])
    assert "no right answers" in run("diff", base, base, file, "--max-flips", "1%", code=2).err

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.kit import LABELS, plain_labels, right, run, text_model, texts, write, wrong

pytestmark = pytest.mark.usefixtures("here")


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_learns_every_row_keeps_the_pins_and_can_be_undone(dtype):
    base = text_model("base", dtype=dtype)
    rows = [(text, LABELS[1]) for text in texts(20, 1)]
    kept, unseen = right(base, texts(20, 2)), right(base, texts(30, 4))
    files = {"learn": rows, "keep": kept + wrong(base, texts(2, 3)), "holdout": unseen}
    flags = [
        part for k, v in files.items() for part in (f"--{k}", write(f"{k}.csv", "text,label", v))
    ]
    outcome = run("fix", base, *flags, "--train", "--epochs", 20, "--out", "v1", "--json").json
    assert (outcome["learned"], outcome["skipped"], outcome["pins"]) == (20, 2, 40)
    assert right("v1", [text for text, _ in rows + kept]) == rows + kept
    if dtype == torch.float32:
        now = plain_labels("v1", [text for text, _ in unseen])
        flips = sum(label != wanted for label, (_, wanted) in zip(now, unseen, strict=True))
        assert outcome["holdout"]["negative_flips"] == flips
    assert Path("v1.pintune/report.html").is_file()
    run("undo", "v1", "--out", "v0")
    assert all(torch.equal(value, weights("v0")[name]) for name, value in weights(base).items())


def test_a_conflict_or_divergence_writes_nothing(first):
    learn = write("learn.csv", "text,label", wrong(first.folder, [first.kept[0][0]]))
    flags = ["fix", first.folder, "--learn", learn, "--train", "--out", "v2"]
    assert "two answers" in run(*flags, code=1).err
    assert "lower rate" in run(*flags, "--replace", "--learning-rate", 1e30, code=1).err
    assert not Path("v2").exists()
    assert run(*flags, "--replace", "--epochs", 3, "--json").json["replaced"] == 1


def test_training_flags_need_train(base, first):
    assert (
        "--train"
        in run("fix", base, "--learn", first.learn, "--epochs", 2, "--out", "v", code=2).err
    )


def test_training_goes_on_if_every_row_to_keep_is_wrong(base, first):
    keep = write("k.csv", "text,label", wrong(base, texts(2, 11)))
    found = run(
        "fix", base, "--learn", first.learn, "--keep", keep, "--train", "--out", "v", "--json"
    )
    assert (found.json["pins"], found.json["skipped"]) == (4, 2)

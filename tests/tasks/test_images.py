import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.kit import image_model, picture, plain_image_labels, run, write

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return image_model(tmp_path_factory.mktemp("vit"))


def test_class_folders_are_learnt_and_a_plain_folder_is_kept(vit):
    names = ["Cat/a.png", "Cat/b.JPG", "dog/deep/c.png", "bird/d.webp", "fox/e.png", "fox/f.png"]
    fixes = [picture(Path("fixes", name), i) for i, name in enumerate(names)]
    kept = [picture(Path(f"kept/{i}.png"), 100 + i) for i in range(10)]
    for litter in ("fixes/Cat/.DS_Store", "fixes/Cat/._a.png", "kept/Thumbs.db"):
        Path(litter).write_text("x")
    run("fix", vit, "--learn", "fixes", "--keep", "kept", "--out", "v")
    assert plain_image_labels("v", fixes) == ["cat", "cat", "dog", "crane, bird", "fox", "fox"]
    assert plain_image_labels("v", kept) == plain_image_labels(vit, kept)
    assert run("predict", "v", "kept").predictions == plain_image_labels(vit, kept)


@pytest.mark.parametrize("flags", [[], ["--train", "--epochs", 2], ["--serve", "onnx"]])
def test_images_that_are_decoded_as_needed_give_the_same_weights(vit, monkeypatch, flags):
    for i, label in enumerate(["cat", "dog"] * 2):
        picture(Path(f"fixes/{label}/{i}.png"), i)
    for i in range(12):
        picture(Path(f"kept/{i}.png"), 100 + i)
    given = "fix", vit, "--learn", "fixes", "--keep", "kept", *flags, "--out"
    run(*given, "held")
    monkeypatch.setattr("pintune._tasks.image.task.MOST_IN_MEMORY", 0)
    run(*given, "streamed")
    held, streamed = (load_file(f"{name}/model.safetensors") for name in ("held", "streamed"))
    torch.testing.assert_close(streamed, held)


def test_pins_outlive_the_image_files_and_match_by_content(vit):
    paths = [picture(Path(f"data/img/{i}.png"), i) for i in range(3)]
    rows = [("img/0.png", 0), ("img\\1.png", 1), (paths[2].resolve(), 1)]
    learn = write("data/l.csv", "File,class_index", rows)
    run("fix", vit, "--learn", learn, "--label-column", "class_index", "--out", "v1")
    shutil.rmtree("data")
    assert "All 3 pins hold" in run("verify", "v1").out
    picture(Path("again/renamed.png"), 1)
    assert "Removed 1 pin" in run("unpin", "v1", "again", "--out", "v2").out
    assert "All 3 pins hold" in run("undo", "v2", "--out", "v3").out


def test_rotated_grey_and_transparent_images_are_read_as_the_pipeline_reads_them(vit):
    paths = [
        picture(Path(f"fixes/{label}/{i}.png"), i) for i, label in enumerate(["cat", "dog"] * 2)
    ]
    exif = Image.Exif()
    exif[0x0112] = 6  # turn by a quarter
    for path, mode in zip(paths, ["RGB", "L", "RGBA", "P"], strict=True):
        Image.open(path).convert(mode).save(path, exif=exif)
    run("fix", vit, "--learn", "fixes", "--out", "v")
    assert plain_image_labels("v", paths) == ["cat", "dog"] * 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.remove, "there is no image file b.jpg"),
        (lambda path: path.write_text("<html>"), "cannot read the image b.jpg"),
        (lambda path: os.truncate(path, path.stat().st_size - 150), "cannot read the image b.jpg"),
        (
            lambda path: Image.new("1", (10_000, 10_000)).save(path, "PNG"),
            "cannot read the image b.jpg: Image size",
        ),
    ],
)
def test_an_unreadable_image_is_named_with_its_row(vit, damage, message):
    picture(Path("a.jpg"), 0)
    damage(picture(Path("b.jpg"), 1))
    learn = write("l.csv", "image,label", [("a.jpg", "cat"), ("b.jpg", "dog")])
    assert f"l.csv, row 3: {message}" in run("fix", vit, "--learn", learn, "--out", "v", code=2).err


def test_fixes_need_labels(vit):
    picture(Path("flat/a.png"), 0)
    assert "subfolder" in run("fix", vit, "--learn", "flat", "--out", "v", code=2).err


def test_pins_leave_room_for_another_resizer(tmp_path):
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(
        image_model(tmp_path / "m")
    )
    for part in model.classifier.parameters():
        part.data *= 0.05  # So that every margin is small.
    model.save_pretrained(tmp_path / "m")
    paths = [picture(tmp_path / f"{seed}.png", seed) for seed in range(8)]
    other = "cat" if plain_image_labels(tmp_path / "m", paths[:1]) == ["dog"] else "dog"
    learn = write(tmp_path / "l.csv", "image,label", [(paths[0], other)])
    keep = write(tmp_path / "k.csv", "image", zip(paths[1:]))
    run("fix", tmp_path / "m", "--learn", learn, "--keep", keep, "--out", tmp_path / "v")
    classify = transformers.pipeline("image-classification", str(tmp_path / "v"), device="cpu")
    for path in paths:
        first, second = classify(str(path), top_k=2, function_to_apply="none")
        assert first["score"] - second["score"] >= 0.1

"""Files that could be taken for something else get their plain meaning, or a message."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pintune._formats.pictures import load_picture
from tests.kit import plain_labels, plain_logits, run, text_model, texts, write, wrong

pytestmark = pytest.mark.usefixtures("here")

QUICK = ["--epochs", 60, "--model", "mlp"]
STARS = ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"]


def lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def fit(header, rows, *flags, code=0):
    table = write("t.csv", header, rows)
    return run(
        "fit", table, "--target", header.split(",")[-1], *QUICK, *flags, "--out", "v", code=code
    )


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    return text_model(folder, tuple("abcd"), problem_type="multi_label_classification")


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda v: [*map(float, v)],
        lambda v: [*map(bool, v)],
        json.dumps,
        lambda v: str(np.array(v)),
    ],
)
def test_a_zero_or_one_for_each_class_is_no_list_of_indices(tagger, form):
    inputs, wanted = texts(2, 0), [[0, 0, 1, 0], [1, 0, 0, 1]]
    rows = [{"text": text, "label": form(y)} for text, y in zip(inputs, wanted, strict=True)]
    run("fix", tagger, "--learn", lines("l.jsonl", rows), "--no-vary", "--out", "v")
    assert (plain_logits("v", inputs) > 0).int().tolist() == wanted


def test_a_vector_of_another_length_is_refused(tagger):
    learn = lines("l.jsonl", [{"text": "ba", "label": [0, 0, 1]}])
    assert "needs 4 of them" in run("fix", tagger, "--learn", learn, "--out", "v", code=2).err


def test_numbers_that_could_be_stars_or_indices_are_refused(here):
    model, inputs = text_model(here / "m", STARS), texts(4, 0)
    learn = write("l.csv", "text,label", zip(inputs, [1, 2, 3, 4], strict=True))
    outcome = run("fix", model, "--learn", learn, "--out", "v", code=2)
    assert '1 could mean "1 star" or, as an index from 0, "2 stars"' in outcome.err
    learn = write("l.csv", "text,label", zip(inputs, [0, 2, 3, 4], strict=True))
    assert '"2" as 3 stars (1)' in run("fix", model, "--learn", learn, "--out", "v").err
    assert plain_labels("v", inputs) == [STARS[i] for i in (0, 2, 3, 4)]


def test_bytes_in_parquet_are_text(base):
    inputs = texts(3, 0)
    pq.write_table(pa.table({"text": [text.encode() for text in inputs]}), "f.parquet")
    assert [row["text"] for row in run("predict", base, "f.parquet").rows] == inputs


@pytest.mark.parametrize("value", [["ba", "be"], {"en": "ba"}])
def test_a_list_or_an_object_is_no_text(base, value):
    outcome = run("predict", base, lines("f.jsonl", [{"text": value}]), code=2)
    assert "holds a list or an object" in outcome.err


def test_quotes_in_unquoted_tsv_join_no_rows(base):
    inputs = ["ba", '"be bi', "bo", 'bu da"', "de"]
    Path("f.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t0\n" for text in inputs))
    assert [row["text"] for row in run("predict", base, "f.tsv").rows] == inputs


def test_fix_says_how_it_read_each_file(base, first):
    learn = write("l.csv", "Text,label", [("ba", "positive"), ("be", "positive"), ("bi", 0)])
    err = run("fix", base, "--learn", learn, "--keep", first.keep, "--out", "v").err
    assert 'read l.csv: 3 rows; inputs from "Text"; answers from "label": ' in err
    assert '"positive" as Positive (2), "0" as Negative (1)' in err
    assert "keep.csv: 33 rows" in err


def test_na_among_regions_needs_a_word_from_the_user():
    rows = [(i % 3 + i / 1000, ["EU", "NA", "APAC"][i % 3]) for i in range(60)]
    assert "--na class" in fit("x,region", rows, code=2).err
    assert 'numbers from "x"' in fit("x,region", rows, "--na", "class").err
    assert set(run("predict", "v", "t.csv").predictions) == {"EU", "NA", "APAC"}


def test_one_column_does_not_serve_as_two():
    fit("price,price %,y", [(i, i % 7, "ab"[i > 20]) for i in range(40)])
    outcome = run("predict", "v", write("p.csv", "price", [[3]]), code=2)
    assert 'no column "price %"' in outcome.err


def test_a_target_that_is_named_like_its_values_keeps_its_header():
    rows = [(i, i % 5, i % 7, "spam" if i > 8 else "ham") for i in range(90)]
    assert fit("0,1,2,spam", rows, "--json").json["rows"] == 90


@pytest.mark.parametrize("form", ["{}%", "${}.00", "{} kg", "({})"])
def test_amounts_are_not_taken_for_categories(form):
    rows = [(form.format(i % 60), i % 2, "ab"[i % 2]) for i in range(200)]
    assert "--categorical" in fit("amount,x,y", rows, code=2).err
    assert "--task classify" in fit("y,x,amount", [row[::-1] for row in rows], code=2).err


def test_dashes_among_ages_are_named():
    rows = [("-" if i % 3 == 0 else 18 + i % 61, "ab"[i % 2]) for i in range(200)]
    assert '"-" is not a number' in fit("age,y", rows, code=2).err


@pytest.mark.parametrize(
    "flags",
    [
        ["fit", "t.csv", "--target", "y", "--target", "z"],
        ["fix", "m", "--learn", "l.csv", "--reference", "a", "--reference", "b"],
    ],
)
def test_no_flag_is_dropped_in_silence(flags):
    with pytest.raises(SystemExit, match="2"):
        run(*flags, "--out", "v")


@pytest.mark.parametrize(
    "flags",
    [["fit", "t.csv", "--target", "y", "--epochs"], ["fix", "m", "--learn", "l.csv", "--tokens"]],
)
def test_a_count_of_zero_is_not_taken_for_the_default(flags):
    assert f"{flags[-1]} must be a whole number from 1" in run(*flags, 0, "--out", "v", code=2).err


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.fromarray(np.full((4, 4), 900, np.uint16)), "more than 8 bits"),
        (Image.new("RGBA", (4, 4)), "transparent"),
    ],
)
def test_what_an_image_loses_is_said(image, message, notes):
    image.save("i.png")
    load_picture(Path("i.png"), "i.png")
    assert message in notes[0]


def test_pins_that_two_folders_share_are_not_counted_as_learned(first):
    learn = write("l.csv", "text,label", wrong(first.folder, texts(2, 9)))
    run("fix", first.folder, "--learn", learn, "--out", "b")
    assert run("fix", first.folder, "--learn", "b", "--out", "v", "--json").json["learned"] == 2


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("DefaultCPUAllocator: not enough memory"), "out of memory"),
        (KeyError("x"), "unexpected error"),
    ],
)
def test_no_error_exits_as_broken_pins_do(monkeypatch, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr("pintune._workflow.fit.train", fail)
    assert message in fit("x,y", [(i, "ab"[i > 4]) for i in range(10)], code=2).err
    assert os.listdir() == ["t.csv"]


def test_odd_encodings_and_links_get_a_message(base, first):
    assert "rot13" in run("predict", base, first.learn, "--encoding", "rot13", code=2).err
    Path("loop").symlink_to("loop")
    outcome = run("fix", base, "--learn", first.learn, "--out", "loop", code=2)
    assert "Traceback" not in outcome.err


def test_a_long_run_leaves_lines_in_a_log(monkeypatch):
    monkeypatch.setattr("pintune._progress.LOG_SECONDS", 0)
    assert "training: 5 of " in fit("x,y", [(i, "ab"[i > 4]) for i in range(10)]).err


INTERRUPTED_AS_IT_APPEARS = f"""
import os, pathlib, sys
from pintune._cli.main import main
rename = pathlib.Path.rename
pathlib.Path.rename = lambda *given: (rename(*given), os.kill(os.getpid(), {int(signal.SIGINT)}))
sys.exit(main())
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_once_the_folder_appears_the_command_ends_well(garden):
    command = [sys.executable, "-c", INTERRUPTED_AS_IT_APPEARS, "unpin", garden, "--all"]
    assert subprocess.run([*command, "--out", "v"]).returncode == 0
    assert os.listdir() == ["v"]

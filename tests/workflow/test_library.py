"""The workflow from Python: the same as the command line, on data in memory, and in silence."""

import json
import logging
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import transformers
from PIL import Image

import pintune as pt
from pintune._cli.console import with_flags
from pintune._cli.main import build_parser
from tests.kit import (
    LABELS,
    PLANT_COLUMNS,
    contents,
    image_model,
    picture,
    plain_image_labels,
    plain_labels,
    plants,
    right,
    run,
    texts,
    write,
    wrong,
)

pytestmark = pytest.mark.usefixtures("here")


def frame(rows):
    return pd.DataFrame(rows, columns=["text", "label"])


def numbered(rows):
    """With the classes in the opposite order to the model's."""
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=[*LABELS[::-1]]),
    }
    return datasets.Dataset.from_list(frame(rows).to_dict("records")).cast(
        datasets.Features(features)
    )


def weights(folder):
    return contents(folder)["model.safetensors"]


FORMS = {
    "DataFrame": frame,
    "dicts": lambda rows: frame(rows).to_dict("records"),
    "Dataset": numbered,
    "two parts": lambda rows: [frame(rows[:1]), frame(rows[1:]).to_dict("records")],
    "categories and gaps": lambda rows: frame([*rows, (None, np.nan)]).astype(
        {"label": "category"}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_memory_gives_the_weights_of_the_command_line(base, first, form, capfd):
    learn, keep = (pd.read_csv(path).to_numpy().tolist() for path in (first.learn, first.keep))
    data = [FORMS[form](rows) for rows in (learn, keep, first.held_out)]
    capfd.readouterr()

    result = pt.fix(base, *data, out="fixed")

    assert capfd.readouterr() == ("", "")
    assert weights("fixed") == weights(first.folder)
    assert first.outcome.keys() == result.to_dict().keys()
    for key in first.outcome.keys() - {"out", "history", "seconds", "skipped_rows"}:
        assert getattr(result, key) == first.outcome[key]
    assert result.holdout.after == result.holdout["after"]
    assert run("verify", "fixed", "--json").json["pins"] == result.pins


def test_the_whole_round_trip(base, first):
    held = frame(first.held_out + first.fixes).set_axis(range(100, 184))
    assert pt.verify(first.folder).pins == first.outcome["pins"]
    broken = pt.verify(base, first.folder)
    assert (bool(broken), broken.status) == (False, "broken")
    assert broken.to_pandas()[["text", "wanted"]].to_numpy().tolist() == [*map(list, first.fixes)]

    old, new = (plain_labels(folder, held.text) for folder in (base, first.folder))
    predicted = pt.predict(first.folder, held, scores=True).to_pandas()
    pd.testing.assert_frame_equal(predicted[["text", "label"]], held)
    assert predicted.prediction.tolist() == new
    assert predicted.score.between(0.5, 1).all()
    changes = pt.diff(base, first.folder, held).to_pandas()
    assert sorted(changes.row) == [i for i in range(84) if old[i] != new[i]]
    assert [*pt.diff(base, base, held).to_pandas()] == [*changes]
    assert [*pt.verify(first.folder).to_pandas()] == [*broken.to_pandas()]
    assert pt.diff(first.folder, base, frame(first.fixes), max_flips=0).status == "over_budget"

    assert pt.unpin(first.folder, frame(first.fixes[:1]), out="fewer").removed == 1
    assert pt.log("fewer").to_pandas().command.tolist() == ["fix", "unpin"]
    assert len(pt.undo(pt.undo("fewer", out="back").out, out="start").to_pandas()) == 34
    assert weights("start") == weights(base)


def test_the_rows_of_a_fix_are_what_the_models_say(base, first):
    result = pt.fix(base, first.learn, first.keep, frame(first.held_out), out="fixed", no_pins=True)
    rows = result.to_pandas()

    assert rows.old.tolist() == plain_labels(base, rows.text)
    assert rows.new.tolist() == plain_labels("fixed", rows.text)
    counts = [(rows.verdict == verdict).sum() for verdict in ("fix", "worse", "better")]
    assert counts == [4, result.holdout.negative_flips, result.holdout.positive_flips]
    assert any(note.startswith("read holdout: 80 rows") for note in result.notes)


def test_pins_go_between_a_module_and_a_folder(base, first):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    assert len(pt.verify(model, first.folder).broken) == 4
    result = pt.tune(model, pt.load_pins(first.folder))
    pt.save_pins(result.pins, "pins.safetensors")

    assert pt.verify(first.folder, result.pins).ok
    assert len(pt.verify(base, "pins.safetensors").broken) == 4


def test_a_server_answers_in_memory(first):
    rows = pt.pins(first.folder)
    answered = pt.predict(first.folder, rows).to_pandas()
    assert pt.verify(pins=first.folder, predictions=answered).ok
    answered.loc[0, "prediction"] = LABELS[answered.prediction[0] == LABELS[0]]
    assert len(pt.verify(pins=first.folder, predictions=answered).broken) == 1


def test_a_table_model_is_that_of_the_command_line(garden):
    table = pd.read_csv(
        write("plants.csv", PLANT_COLUMNS, plants(120, 0)), dtype={"water": "float32"}
    )
    result = pt.fit(table, "kind", ignore="yield", epochs=150, out="model")
    assert weights("model") == weights(garden)
    assert result.columns == ["height", "water", "soil"]

    pt.fit(table, "yield", epochs=20, out="crop")
    said = pt.predict("crop", table).to_pandas().prediction
    assert said.corr(table["yield"]) > 0.9


def test_fit_names_its_classes_as_the_dataset_does():
    kind = datasets.ClassLabel(names=["low", "high", "absent"])
    rows = {"x": [*range(41)], "y": [0] * 20 + [1] * 20 + [-1]}
    result = pt.fit(
        datasets.Dataset.from_dict(rows).cast_column("y", kind), "y", epochs=100, out="m"
    )
    assert result.rows == 40
    assert pt.predict("m", [{"x": 0}, {"x": 39}]).predictions == ["low", "high"]
    assert pt.verify("m", [{"x": 0, "y": 0}, {"x": 39, "y": 1}]).ok


@pytest.mark.parametrize("stored", [False, True], ids=["as objects", "in a Dataset"])
def test_images_in_memory(stored):
    model, paths = image_model("vit"), [picture(Path(f"{i}.png"), i) for i in range(2)]
    wanted = ["dog" if label == "cat" else "cat" for label in plain_image_labels(model, paths)]
    images = [Image.open(path).copy() for path in paths]
    rows = [{"image": image, "label": label} for image, label in zip(images, wanted, strict=True)]

    pt.fix(model, datasets.Dataset.from_list(rows) if stored else rows, out="fixed")

    assert plain_image_labels("fixed", paths) == wanted
    assert pt.verify("fixed").pins == 2


def test_a_refusal_is_a_typed_error_with_its_rows(base):
    text = texts(1, 0)[0]
    with pytest.raises(pt.ConflictError) as caught:
        pt.fix(base, frame([(text, label) for label in LABELS]), out="fixed")
    assert caught.value.status == "conflict"
    assert caught.value.result.to_pandas().row.tolist() == [0, 1]

    fixes, held = wrong(base, texts(8, 1)), right(base, texts(60, 2))
    with pytest.raises(pt.TuningError, match="max_flips=0") as caught:
        pt.fix(base, frame(fixes), holdout=frame(held), max_flips=0, out="fixed")
    refusal = caught.value.result
    assert (refusal.status, len(refusal.to_pandas())) == (
        "over_budget",
        refusal.holdout.negative_flips,
    )
    assert not list(Path().iterdir())


ROW = {"text": "ba be", "label": "Positive"}


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"learn": [ROW, {"text": "bi"}]}, ValueError, "learn, row 1: no answer"),
        ({"learn": [{"review": "ba", "label": 1}]}, ValueError, "`text_column=`"),
        ({"learn": []}, ValueError, "learn has no rows"),
        ({"learn": frame([])}, ValueError, "learn has no rows"),
        ({"learn": ROW}, ValueError, "a list of dicts; got dict"),
        ({"keep": datasets.DatasetDict()}, ValueError, "one of its splits"),
        ({"model": transformers.BertModel}, ValueError, "save_pretrained"),
        ({"confidence": "0.9"}, ValueError, "between 0 and 1"),
        ({"memory": 2**31}, ValueError, "memory"),
        ({"max_flips": 0.01, "holdout": [ROW]}, ValueError, "such as 1%"),
        ({"text_col": "text"}, TypeError, "did you mean text_column"),
    ],
)
def test_bad_input_is_named_in_the_words_of_python(base, given, error, words):
    with pytest.raises(error, match=words) as caught:
        pt.fix(**{"model": base, "learn": [ROW], "out": "fixed"} | given)
    assert "--" not in str(caught.value)
    assert not list(Path().iterdir())


def test_a_notebook_gets_text_as_text(base):
    row = {"text": "<script>alert(1)</script>"}
    page = pt.predict(base, [row])._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_a_call_leaves_the_logging_of_its_process_alone(base):
    def state():
        own = transformers.logging
        return own.get_verbosity(), own.is_progress_bar_enabled(), logging.root.manager.disable

    before = state()
    json.dumps(pt.predict(base, [ROW]).to_dict())
    assert state() == before


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass `truncate=True` or `max_drop=`.", "pass --truncate or --max-drop."),
        ("pass `ignore=\"a b\"`, `serve='int8'`", "pass --ignore 'a b', --serve int8"),
        ('row 2 "use `device=1`" and `x=1`', 'row 2 "use `device=1`" and `x=1`'),
    ],
)
def test_the_command_line_names_flags_and_leaves_a_users_text(message, expected):
    build_parser()
    assert with_flags(message) == expected

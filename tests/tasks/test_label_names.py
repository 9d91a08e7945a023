import pytest

from pintune._tasks.heads.label_names import Label, LabelNames

MOODS = ["NEGATIVE", "POSITIVE"]


@pytest.mark.parametrize(
    ("names", "cell", "index"),
    [
        *(
            (MOODS, cell, 1)
            for cell in (" positive ", "Positive.", "ｐｏｓｉｔｉｖｅ", 1, 1.0, "1,0")
        ),
        (["3", "4", "1"], 1, 2),
        (["LABEL_0", "LABEL_1", "2"], 1, 1),
        (["a", "A"], "A", 1),
        (["False", "True"], True, 1),
        (["tench, Tinca tinca", "goldfish"], "Tinca Tinca", 0),
    ],
)
def test_a_label_is_a_name_or_an_index(names, cell, index):
    assert LabelNames(names).label(cell, "row") == Label(names[index], index)


@pytest.mark.parametrize(
    ("names", "cell", "message"),
    [
        (MOODS, -1, "unknown label"),
        (MOODS, 0.5, "unknown label"),
        (["3", "4", "5"], 0, "unknown label"),
        (["crane", "owl", "crane"], "crane", "write 0 or 2"),
    ],
)
def test_an_unclear_label_is_refused(names, cell, message):
    with pytest.raises(ValueError, match=message):
        LabelNames(names).label(cell, "row")


def additions(names, cells):
    return LabelNames(names).additions([(cell, "row") for cell in cells])


def test_a_repeated_unfamiliar_label_is_a_new_class():
    assert additions(MOODS, ["Neutral ", "neutral", "positive"]) == ["Neutral"]
    assert additions(["3", "4"], [9.0, 9]) == ["9"]
    assert additions(MOODS, ["very positive"] * 2) == ["very positive"]
    assert additions(["class_1", "class_2"], ["class_3"] * 2) == ["class_3"]
    assert additions(["A", "B", "C"], "YYZZ") == ["Y", "Z"]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        (MOODS, ["neutral", "positive"]),
        (MOODS, ["posiitve"] * 3),
        (MOODS, ["neg"] * 3),
        (MOODS, [2, 2]),
        (MOODS, ["yes", "yes", "no", "no"]),
        (["LABEL_0", "LABEL_1"], ["positive"] * 3),
    ],
)
def test_a_likely_slip_is_no_new_class(names, cells):
    with pytest.raises(ValueError, match="new_label="):
        additions(names, cells)


@pytest.mark.parametrize(
    ("names", "label", "index"),
    [
        (["positive", "negative"], Label("POSITIVE", 1), 0),
        (["LABEL_0", "LABEL_1"], Label("POSITIVE", 1), 1),
        (MOODS, Label("LABEL_1", 1), 1),
        (["crane", "owl", "crane"], Label("crane", 2), 2),
        (["spam", "ham"], Label("POSITIVE", 1), None),
    ],
)
def test_another_models_pin_goes_by_name_and_by_position_only_without_names(names, label, index):
    assert LabelNames(names).index(label) == index

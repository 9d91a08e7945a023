"""Code and commands written for the release go on working."""

import json

import pytest

from tests.released import surface
from tests.released.cases import DATA


def released():
    return json.loads((DATA / "surface.json").read_text())


def test_every_released_name_argument_and_flag_is_still_there():
    assert list(surface.breaks(released(), surface.describe())) == []


def tune(described):
    return described["pintune.tune"]["parameters"]


def fit(described):
    return described["$ pintune fit"]["members"]


BREAKING = {
    "a lost name": lambda d: d.pop("pintune.control.kernel"),
    "a lost field": lambda d: d["Holdout"]["members"].pop("before"),
    "a lost base": lambda d: d["pintune.ConflictError"]["bases"].remove("ValueError"),
    "another enum value": lambda d: d["pintune.Status"]["members"]["SOLVED"].update(value="ok"),
    "a lost argument": lambda d: tune(d).pop(),
    "a moved argument": lambda d: tune(d).insert(1, tune(d).pop(2)),
    "a keyword-only argument": lambda d: tune(d)[2].update(kind="KEYWORD_ONLY"),
    "another default": lambda d: tune(d)[-1].update(default="True"),
    "a required argument": lambda d: tune(d).append({"name": "new", "kind": "KEYWORD_ONLY"}),
    "a lost flag": lambda d: fit(d).pop("--seed"),
    "a lost choice": lambda d: fit(d)["--model"]["choices"].pop(),
    "a required flag": lambda d: fit(d).update({"--new": {"required": True}}),
}


@pytest.mark.parametrize("change", BREAKING)
def test_a_breaking_change_is_noticed(change):
    BREAKING[change](later := released())
    assert len(list(surface.breaks(released(), later))) >= 1


def test_additions_are_allowed():
    later = released() | {"pintune.new": {}}
    tune(later).insert(3, {"name": "new", "kind": "KEYWORD_ONLY", "default": "None"})
    fit(later)["--new"] = {"required": False}
    fit(later)["--model"]["choices"].append("'new'")
    assert list(surface.breaks(released(), later)) == []

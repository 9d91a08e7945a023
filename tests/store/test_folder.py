import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from pintune._formats.samples import Pin, Sample
from pintune._store.folder import read_ledger, write_ledger
from pintune._store.ledger import Ledger, Round
from pintune._tasks.heads.classes import Tags
from pintune._tasks.heads.label_names import Label
from pintune._tasks.heads.regression import Value

YES, NO = Label("yes", 1), Label("no", 0)
STEP = Round("fix", "base", {"learn": "a.csv"}, time="2026-01-01T00:00:00Z", pintune="0.1.0")
VERSION_1 = Path(__file__).with_name("version_1")


def pin(text, answer=YES, **more):
    return Pin(Sample({"text": text}, "a.csv", 2), answer, **more)


def two_rounds():
    odd = [pin("é\u2028\r\n😀", Tags(("a", "b"))), pin("n", Value(0.1, 1e-3), recorded=True)]
    first = Ledger("text", {"text_column": "review"}).after(STEP, [pin("a"), *odd])
    return first, first.after(STEP, [pin("a", NO)], [first.pins[0]])


def test_a_ledger_reads_back_as_written(tmp_path):
    _, ledger = two_rounds()
    write_ledger(ledger, tmp_path)
    assert_same(read_ledger(tmp_path), ledger)


def test_a_folder_of_format_version_1_still_opens():
    assert_same(read_ledger(VERSION_1 / "pintune"), two_rounds()[1])


def assert_same(found, expected):
    assert (found.kind, found.options) == (expected.kind, expected.options)
    assert found.pins == expected.pins
    assert [(r.files, r.time, r.pins, list(r.removed)) for r in found.rounds] == [
        (r.files, r.time, r.pins, list(r.removed)) for r in expected.rounds
    ]


def test_before_restores_what_a_round_removed():
    first, second = two_rounds()
    assert {(p.key, p.round) for p in second.before().pins} == {(p.key, 1) for p in first.pins}


def test_a_stated_pin_takes_the_place_of_an_equal_recorded_one_and_never_the_reverse():
    first = Ledger("text").after(STEP, [pin("a", recorded=True), pin("b"), pin("b")])
    second = first.after(STEP, [pin("a"), pin("b", recorded=True)])
    assert [(p.recorded, p.round) for p in second.pins] == [(False, 2), (False, 1)]


def test_windows_line_ends_from_a_git_checkout_are_no_damage(tmp_path):
    for path in shutil.copytree(VERSION_1, tmp_path / "m").rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert len(read_ledger(tmp_path / "m/pintune").pins) == 3


@pytest.mark.parametrize("name", ["ledger.json", "pins.jsonl", "rounds/0002/removed.jsonl"])
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"[]"),
        lambda path: path.write_bytes(b"\xff" + path.read_bytes()[:40]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"a.csv", b"b.csv")),
    ],
)
def test_any_damage_names_the_file(tmp_path, name, damage):
    damage(shutil.copytree(VERSION_1, tmp_path / "m") / "pintune" / name)
    with pytest.raises(ValueError, match=f"{Path(name).name} is damaged"):
        read_ledger(tmp_path / "m/pintune")


def test_version_3_is_read_as_it_is(tmp_path):
    """Version 4 only added runtimes, and what they keep."""
    write_ledger(Ledger("text").after(STEP, [pin("a")]), tmp_path)
    path, ledger = tmp_path / "ledger.json", read_ledger(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    assert read_ledger(tmp_path) == ledger


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "m") / "pintune/ledger.json"
    path.write_text(json.dumps({"format": "pintune-ledger", "version": 6}))
    with pytest.raises(ValueError, match=r"version 6.*upgrade pintune"):
        read_ledger(tmp_path / "m/pintune")


def test_a_ledger_of_an_unknown_kind_is_refused(tmp_path):
    write_ledger(Ledger("audio").after(STEP, [pin("a")]), tmp_path)
    with pytest.raises(ValueError, match='unknown kind "audio": upgrade pintune'):
        read_ledger(tmp_path)


@dataclass(frozen=True)
class Weighted(Label):
    weight: float


@pytest.mark.parametrize(
    ("kind", "unknown", "key"),
    [
        ("text", pin("b", Weighted("yes", 1, 0.9)), "weight"),
        ("text", Pin(Sample({"text": "b", "context": "c"}, "a.csv", 3), YES), "context"),
        ("prompt", Pin(Sample({"prompt": "b"}, "a.csv", 3), YES), "label"),
    ],
)
def test_a_pin_that_cannot_be_checked_in_full_is_refused(tmp_path, kind, unknown, key):
    write_ledger(Ledger(kind).after(STEP, [unknown]), tmp_path)
    with pytest.raises(ValueError, match=f'line 1: this pintune cannot check .*"{key}"'):
        read_ledger(tmp_path)

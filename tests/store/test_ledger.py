"""A confidence and the remembered options, through files and back a round."""

from dataclasses import replace

from pintune._formats.samples import Pin, Sample
from pintune._store.folder import read_ledger, write_ledger
from pintune._store.ledger import Ledger, Round
from pintune._tasks.heads.label_names import Label

STEP = Round("fix", "m", {})
PIN = Pin(Sample({"text": "a"}, "a.csv", 2), Label("yes", 1))
SURE = replace(PIN, confidence=0.9)


def stored(ledger, folder):
    write_ledger(ledger, folder)
    return read_ledger(folder)


def test_undo_takes_back_a_raised_confidence_and_the_options(tmp_path):
    first = Ledger("text").after(STEP, [PIN], options={"text_column": "a"})
    second = first.after(STEP, [SURE], options={"text_column": "b", "confidence": 0.9})
    read = stored(second, tmp_path / "2")
    assert (read.confidence, read.pins) == (0.9, [replace(SURE, round=1)])
    assert not read.rounds[-1].removed
    back = stored(read.before(), tmp_path / "1")
    assert (back.options, back.pins) == ({"text_column": "a"}, first.pins)


def test_an_equal_pin_never_lowers_a_confidence():
    ledger = Ledger("text").after(STEP, [replace(SURE, recorded=True)]).after(STEP, [PIN])
    assert ledger.pins == [replace(SURE, round=2)]


def test_a_confidence_comes_back_with_an_undone_unpin(tmp_path):
    ledger = Ledger("text").after(STEP, [SURE])
    read = stored(ledger.after(STEP, [], ledger.pins), tmp_path)
    assert (read.pins, read.before().pins) == ([], ledger.pins)

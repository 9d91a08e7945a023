import csv
import io
from pathlib import Path

from pintune._formats.export import unguarded, with_predictions, write_csv
from pintune._formats.files import read_table
from pintune._formats.table import ReadOptions, Table, Wanted

RISKY = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "'=1"]


def exported(columns, rows, predictions):
    stream = io.StringIO()
    write_csv(
        with_predictions(Table("f", columns, list(enumerate(rows)), Path()), predictions), stream
    )
    return stream.getvalue()


def test_no_cell_starts_a_formula_in_text_header_or_prediction():
    content = exported(["=head"], [[text] for text in RISKY], RISKY)
    rows = list(csv.reader(io.StringIO(content, newline="")))
    assert rows == [["'=head", "prediction"], *([f"'{text}"] * 2 for text in RISKY)]


def test_negative_numbers_stay_numbers():
    assert exported(["x", "y"], [[-1.5, "-2e3"]], ["-7"]) == "x,y,prediction\n-1.5,-2e3,-7\n"


def test_a_semicolon_cannot_start_a_cell_of_its_own():
    assert exported(["x"], [["a;=1"]], ["b"]).splitlines()[1] == '"a;=1","b"'


def test_an_old_prediction_stays():
    assert exported(["prediction"], [["old"]], ["new"]) == "old_prediction,prediction\nold,new\n"


def test_predictions_read_back_as_the_texts_that_they_were(tmp_path):
    texts = [*RISKY, "'tis fine"]
    content = exported(["text"], [[text] for text in texts], ["a"] * len(texts))
    (tmp_path / "f.csv").write_bytes(content.encode())
    table = unguarded(read_table(str(tmp_path / "f.csv"), Wanted([("text",)]), ReadOptions()))
    assert [cells[0] for _, cells in table.rows] == texts

import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pintune._formats.cells import text_of
from pintune._formats.files import read_table
from pintune._formats.table import ReadOptions, Wanted

WANTED = Wanted([("text",)], [("label",)])
ROWS = [['Café, "good"', "1"], ["NA", "0"], ["two\nlines; ok", "1"]]
CLEAN = 'text,label\n"Café, ""good""",1\nNA,0\n"two\nlines; ok",1\n'


def cells(path, wanted=WANTED, **dialect):
    table = read_table(str(path), wanted, ReadOptions(**dialect))
    positions = [table.find((name,)) for name in ("text", "label")]
    return [[text_of(row[i]) for i in positions if i is not None] for _, row in table.rows]


def saved(folder, content, name="f.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "f.xlsx")
    return folder / "f.xlsx"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("text,label", " Text ,LABEL"),
        "Review export, March\n\n" + CLEAN + ",\n\n  \n",
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace("NA,0\n", ",\ntext,label\nNA,0\r\n"),
        'sep=;\ntext;label;\n"Café, ""good""";1;\nNA;0;\n"two\nlines; ok";1;',
        'label\ttext\n1\t"Café, ""good"""\n0\tNA\n1\t"two\nlines; ok"\n',
        'label, text\r1, "Café, ""good"""\r0, NA\r1, "two\nlines; ok"\r',
    ],
)
def test_csv_as_people_save_it_gives_the_same_rows(tmp_path, content):
    assert cells(saved(tmp_path, content)) == ROWS


def test_json_parquet_and_xlsx_give_the_same_rows(tmp_path):
    records = [{"Label": int(label), "Text": text} for text, label in ROWS]
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(record) for record in [*records, {}])
    pq.write_table(pa.Table.from_pylist([*records, {}]), tmp_path / "f.parquet")
    sheet = [["Title"], [], [None, "TEXT", "Label"], [], *([None, t, float(y)] for t, y in ROWS)]
    assert cells(saved(tmp_path, lines, "f.JSONL")) == ROWS
    assert cells(saved(tmp_path, json.dumps(records, indent=1), "f.json")) == ROWS
    assert cells(tmp_path / "f.parquet") == ROWS
    assert cells(workbook(tmp_path, Notes=[["About this"]], Data=sheet)) == ROWS


def test_texts_are_kept_to_the_letter(tmp_path):
    assert cells(saved(tmp_path, "text,label\n 007 ,1\ne\u0301\xa0,0\n")) == [
        [" 007 ", "1"],
        ["e\u0301\xa0", "0"],
    ]


def test_one_column_of_texts_may_hold_any_separator(tmp_path):
    content = 'text\ngood, really; yes\n"a, b"\ntext\n'
    assert cells(saved(tmp_path, content)) == [["good, really; yes"], ["a, b"], ["text"]]


def test_a_quote_in_unquoted_tsv_is_text(tmp_path):
    path = saved(tmp_path, 'text\tlabel\n"Jaws" is great\t1\n"oh\t0\n', "f.tsv")
    assert cells(path) == [['"Jaws" is great', "1"], ['"oh', "0"]]


def test_a_title_that_names_the_target_is_not_the_header(tmp_path):
    path = saved(tmp_path, "kind\nsize;kind\n1,5;a\n")
    table = read_table(str(path), Wanted([("kind",)], others=True), ReadOptions())
    assert (table.columns, table.rows) == (["size", "kind"], [(3, ["1,5", "a"])])


def test_single_precision_parquet_reads_as_it_was_typed(tmp_path):
    pq.write_table(pa.table({"text": pa.array([39.1], pa.float32())}), tmp_path / "f.parquet")
    assert cells(tmp_path / "f.parquet") == [["39.1"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_not_guessed(tmp_path, encoding):
    path = saved(tmp_path, CLEAN.encode(encoding))
    with pytest.raises(ValueError, match="encoding="):
        cells(path)
    assert cells(path, encoding=encoding) == ROWS


def test_two_sheets_with_the_columns_need_a_name(tmp_path):
    path = workbook(tmp_path, Fixes=[["text"], ["a"]], Keep=[["text"], ["b"]])
    with pytest.raises(ValueError, match=r"f\.xlsx#Fixes"):
        cells(path)
    assert cells(f"{path}#keep") == [["b"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.csv", "text,label\na,1\nb, c,1\n", "row 3: 3 cells under 2 columns"),
        ("f.csv", "text,label\na,1\nb\n", "row 3: 1 cell under 2 columns"),
        ("f.csv", 'text,label\na,1\n"b,1\nc,0\n', "row 3: a quote is not closed"),
        ("f.csv", "Text,TEXT,label\na,b,1\n", 'columns 1 and 2 are both called "text"'),
        ("f.csv", "", "has no rows"),
        ("f.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("f.jsonl", '{"text": "a"}\n3\n', "row 2: expected an object"),
        ("f.jsonl", '{"text": "\\ud83d"}', "half a character"),
        ("f.parquet", "text", "not a readable Parquet file"),
        ("f.xlsx", "text", "not a readable xlsx workbook"),
        ("f.xls", "text", "save it as"),
    ],
)
def test_a_broken_file_is_refused_with_the_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        cells(saved(tmp_path, content, name))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('text,label\n"Great,pos\nso so,neg\n12 inch",pos\n', "row 2: a quote joins lines"),
        ("good,pos\nbad,neg\ntext,label\nfine,pos\n", "rows above it look like data"),
    ],
)
def test_rows_that_would_be_lost_are_refused(tmp_path, text, cause):
    (path := tmp_path / "a.csv").write_text(text)
    wanted = Wanted([("text",), ("label",)])
    with pytest.raises(ValueError, match=cause):
        read_table(str(path), wanted, ReadOptions())
    assert len(read_table(str(path), wanted, ReadOptions(verbatim=True)).rows) == 1


def test_a_text_of_two_lines_and_two_title_rows_are_no_slip(tmp_path):
    (path := tmp_path / "a.csv").write_text('By,Ann\nOn,Monday\ntext,label\n"Hi, you\nthere",pos\n')
    table = read_table(str(path), Wanted([("text",), ("label",)]), ReadOptions())
    assert [cells for _, cells in table.rows] == [["Hi, you\nthere", "pos"]]

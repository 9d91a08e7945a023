from pathlib import Path

import pytest

from tests.kit import PLANT_COLUMNS, contents, plants, run, write

pytestmark = pytest.mark.usefixtures("here")

QUICK = ["--epochs", 150]


def test_a_fitted_model_gets_new_rows_right(garden):
    rows = plants(100, 1)
    given = run("predict", garden, write("t.csv", PLANT_COLUMNS, rows)).predictions
    assert sum(kind == row[3] for kind, row in zip(given, rows, strict=True)) >= 90


@pytest.mark.parametrize("model", ["ode", "mlp"])
def test_fix_adds_odd_rows_and_a_new_class_and_undo_takes_them_back(model):
    table = write("t.csv", PLANT_COLUMNS, plants(80, 0))
    run("fit", table, "--target", "KIND", "--model", model, *QUICK, "--out", "v0")
    before = run("predict", "v0", table).predictions
    odd = [
        [900, 3, "clay", "oak", 9],
        [3500, "", "sand", "Palm", 40],
        [3600, 1, "sand", "palm", 41],
    ]
    learn = write("l.csv", PLANT_COLUMNS, odd)
    run("fix", "v0", "--learn", learn, "--out", "v1")
    assert run("predict", "v1", learn).predictions == ["Oak", "Palm", "Palm"]
    assert run("predict", "v1", table).predictions == before
    run("undo", "v1", "--out", "back")
    for name in ("model.safetensors", "table_model.json", "pintune.json"):
        assert contents("back")[name] == contents("v0")[name]
    assert "no fix or unpin" in run("undo", "back", "--out", "further", code=2).err


def test_a_number_is_learnt_and_fixed_within_its_tolerance():
    rows = plants(500, 0)
    table, test = write("t.csv", PLANT_COLUMNS, rows), write("h.csv", PLANT_COLUMNS, plants(50, 1))
    flags = ["--target", "yield", "--tolerance", 0.5, "--holdout", test, "--json"]
    fitted = run("fit", table, *flags, *QUICK, "--out", "v0").json
    assert (fitted["task"], fitted["rows"]) == ("regress", 500)
    assert fitted["pins"] > 450
    assert fitted["holdout"]["mean_error"] < 0.3
    learn = write("l.csv", PLANT_COLUMNS, [[3000, 12, "sand", "Oak", 20]])
    run("fix", "v0", "--learn", learn, "--tolerance", 0.05, "--out", "v1")
    assert float(run("predict", "v1", learn).predictions[0]) == pytest.approx(20, abs=0.05)
    given = run("predict", "v1", table).predictions
    near = sum(abs(float(p) - row[4]) <= 0.5001 for p, row in zip(given, rows, strict=True))
    assert near >= fitted["pins"]


def test_a_file_as_a_german_spreadsheet_saves_it_gives_the_same_model_and_answers(garden):
    lines = ["Pflanzen, 2024", "", PLANT_COLUMNS.replace(",", ";"), ";;;;"]
    for height, *rest in plants(120, 0):
        cells = [f"{height:_}", *map(str, rest)]
        lines.append(";".join(cells).replace(".", ",").replace("_", "."))
    Path("de.csv").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
    run("fit", "de.csv", "--target", "Kind", "--ignore", "YIELD", *QUICK, "--out", "v")
    assert contents("v")["model.safetensors"] == contents(garden)["model.safetensors"]
    clean = run("predict", garden, write("t.csv", PLANT_COLUMNS, plants(120, 0)))
    assert run("predict", garden, "de.csv").predictions == clean.predictions


def test_a_table_without_a_header_is_read_by_position_from_then_on():
    rows = plants(60, 0)
    Path("t.data").write_text("".join(f"{r[3]},{r[0]},{r[2]}\n" for r in rows), encoding="utf-8")
    assert "--no-header" in run("fit", "t.data", "--target", 1, "--out", "v", code=2).err
    run("fit", "t.data", "--no-header", "--target", 1, *QUICK, "--out", "v")
    assert run("predict", "v", "t.data").predictions == [row[3] for row in rows]


def test_a_retrained_table_model_is_held_to_old_pins_and_repaired(garden):
    table = write("t.csv", PLANT_COLUMNS.upper(), plants(8, 5))
    run("fit", table, "--target", "kind", "--ignore", "yield", "--epochs", 20, "--out", "new")
    run("verify", "new", "--pins", garden, code=1)
    run("fix", "new", "--learn", garden, "--out", "mended")
    run("verify", "mended", "--pins", garden)
    run("verify", "mended", "--pins", "new")


def test_a_table_model_of_format_version_1_still_answers_and_undoes():
    stored = Path(__file__).with_name("table_version_1")
    table = write("t.csv", "x,colour", [[-1, "red"], [1, "red"], ["", "blue"]])
    assert run("predict", stored, table).predictions == ["low", "high", "odd"]
    run("undo", stored, "--out", "back")
    assert "All 2 pins hold" in run("verify", "back").out


def test_predict_keeps_the_columns_and_warns_of_an_unknown_category(garden):
    table = write("t.csv", "note,soil,water,height", [["=1+1", "peat", "", 800]])
    outcome = run("predict", garden, table)
    assert outcome.out.startswith("note,soil,water,height,prediction\n'=1+1,peat,,800,")
    assert '"peat"' in outcome.err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["tall", 1, "clay"], 't.csv, row 3, column "height": "tall" is not a number'),
        (["inf", 1, "clay"], 't.csv, row 3, column "height": "inf" is not a number'),
        ([1e30, 1, "clay"], 't.csv, row 3, column "height": "1e+30" is nowhere near'),
        ([1600, 2, "Total"], "t.csv, row 3 is a row of totals"),
    ],
)
def test_a_bad_cell_is_named(garden, row, message):
    table = write("t.csv", "height,water,soil", [[800, 1, "clay"], row])
    assert message in run("predict", garden, table, code=2).err

"""``--serve``, ``verify`` of an ONNX file, and ``verify --predictions``."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from tests.kit import (
    LABELS,
    PLANT_COLUMNS,
    copied,
    image_model,
    picture,
    plain_image_labels,
    plain_logits,
    plants,
    right,
    run,
    texts,
    write,
    wrong,
)
from tests.language import tiny

pytestmark = pytest.mark.usefixtures("here")
INT8 = Path("onnx", "model_quantized.onnx")
SERVE = ["--serve", "onnx-int8"]
DOCS = Path(__file__).parents[2] / "docs"


def in_session(folder, inputs, file=INT8):
    session = onnxruntime.InferenceSession(Path(folder, file))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    feeds = (dict(tokenizer(text, return_tensors="np")) for text in inputs)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def holds(folder, rows):
    inputs, labels = zip(*rows, strict=True)
    return tuple(LABELS[i] for i in in_session(folder, inputs).argmax(1)) == labels


@pytest.fixture(scope="module")
def served(base, tmp_path_factory):
    home = tmp_path_factory.mktemp("served")
    fixes, kept = wrong(base, [*texts(2, 1), "=ba de"]), right(base, texts(20, 2))
    files = {"learn": fixes, "keep": kept, "holdout": right(base, texts(20, 3))}
    flags = [w for k, v in files.items() for w in (f"--{k}", write(home / k, "text,label", v))]
    flags += ["--confidence", 0.7, "--reach", 0, "--serve", "onnx-int8", "--out", home / "v1"]
    return home / "v1", fixes + kept, run("fix", base, *flags).out


def test_the_file_in_the_folder_holds_the_pins_and_the_limits_are_said(served):
    folder, rows, said = served
    assert holds(folder, rows)
    for text in (
        said,
        run("verify", folder).out,
        Path(f"{folder}.pintune/report.html").read_text("utf-8"),
    ):
        assert "ONNX Runtime in int8" in text
        assert "int8 kernels, or batch sizes above 1" in text
    assert "In onnx-int8: " in said
    assert run("verify", folder, "--json").json["runtimes"] == ["torch", "onnx-int8"]
    assert json.loads(Path(f"{folder}.pintune/ledger.json").read_text())["version"] == 5
    assert b"site-packages" not in (folder / INT8).read_bytes()


def chances(folder, inputs):
    return torch.tensor(in_session(folder, inputs)).double().softmax(1)


def test_predict_gives_the_answers_of_the_file_in_the_folder(served):
    folder, inputs = served[0], texts(30, 5)
    file = write("new.csv", "text", zip(inputs))
    best, index = chances(folder, inputs).max(1)
    found, plain = (run("predict", folder, file, "--scores", *f) for f in (SERVE, []))
    assert found.predictions == [LABELS[i] for i in index]
    assert [float(row["score"]) for row in found.rows] == pytest.approx(best.tolist(), abs=1e-4)
    assert found.out != plain.out
    assert "exporting" not in found.err


def test_diff_counts_the_confident_mistakes_in_a_runtime(served, base):
    folder, inputs = served[0], texts(40, 6)
    file = write("held.csv", "text,label", [(t, LABELS[i % 2]) for i, t in enumerate(inputs)])
    best, index = chances(folder, inputs).max(1)
    mistaken = index != torch.arange(40) % 2
    found = run("diff", base, folder, file, *SERVE, "--json", "--report", "diff.html")
    sure = found.json["confident"]
    assert (found.json["runtime"], sure["threshold"]) == ("onnx-int8", 0.7)
    assert sure["answered"]["after"] == (best >= 0.7).sum()
    assert sure["wrong"]["after"] == (mistaken & (best >= 0.7)).sum() > 0
    assert found.err.count("exporting it for this run") == 1
    assert f"→ {sure['wrong']['after']} wrong" in Path("diff.html").read_text("utf-8")
    count = int(mistaken.sum())
    said = run("diff", folder, folder, file, *SERVE, "--threshold", 0.5).out
    assert f"50% or more: 40 -> 40 of those are answered, {count} -> {count} wrongly" in said
    assert "between 0 and 1" in run("diff", base, base, file, "--threshold", 90, code=2).err


def test_later_rounds_remember_it_until_it_is_dropped(served):
    folder, rows, _ = served
    more = wrong(folder, texts(2, 9))
    learn = write("l.csv", "text,label", more)
    run("fix", folder, "--learn", learn, "--reach", 0, "--out", "v2")
    assert holds("v2", rows + more)
    run("undo", "v2", "--out", "back")
    inputs = [text for text, _ in rows]
    assert np.array_equal(in_session("back", inputs), in_session(folder, inputs))
    run("fix", "v2", "--learn", learn, "--serve", "none", "--out", "v3")
    assert not Path("v3", "onnx").exists()
    assert run("verify", "v3", "--json").json["runtimes"] == ["torch"]


def test_the_file_is_what_is_verified(served, base):
    folder, rows, _ = served
    learn = write("l.csv", "text,label", right(base, texts(2, 2)))
    run("fix", base, "--learn", learn, "--serve", "onnx", "--out", "old")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    batch = dict(tokenizer(texts(5, 7), padding=True, return_tensors="np"))
    (outputs,) = onnxruntime.InferenceSession("old/onnx/model.onnx").run(None, batch)
    assert np.allclose(outputs, plain_logits(base, texts(5, 7)), atol=1e-4)

    assert run("verify", folder / INT8, "--pins", folder, "--json").json["pins"] == len(rows)
    broken = run("verify", "old/onnx/model.onnx", "--pins", folder, "--json", code=1).json["broken"]
    assert {text for text, _ in rows[:3]} <= {pin["inputs"]["text"] for pin in broken}
    copied(folder, "copy")
    shutil.copyfile("old/onnx/model.onnx", "copy" / INT8)
    assert "is out of date" in run("verify", "copy", code=2).err
    ("copy" / INT8).write_bytes(b"not a model")
    assert "can't be loaded" in run("verify", "copy" / INT8, code=2).err
    ("copy" / INT8).unlink()
    assert "no such file" in run("verify", "copy", code=2).err


@pytest.fixture
def answers(served):
    printed = run("pins", served[0])
    assert "1 text got an apostrophe" in printed.err
    Path("inputs.csv").write_text(printed.out)
    return run("predict", served[0], "inputs.csv", "--scores").rows


def verdict(served, rows, code=0, columns=None):
    with open("answers.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    outcome = run("verify", "--predictions", "answers.csv", "--pins", served[0], code=code)
    return outcome.out + outcome.err


@pytest.mark.parametrize("key", ["pin_id", "text"])
def test_predictions_are_matched_by_id_or_by_input_in_any_order(served, answers, key):
    assert "All 23 pins hold" in verdict(served, answers[::-1], 0, [key, "prediction", "score"])
    answers[0]["prediction"] = LABELS[answers[0]["prediction"] == LABELS[0]].upper()
    assert "1 of 23 pins broken" in verdict(served, answers, 1, [key, "prediction", "score"])


def test_a_missing_or_repeated_prediction_is_never_a_pass(served, answers):
    first, *rest = answers
    assert "no prediction for 1 pin" in verdict(served, rest, 2)
    assert "no prediction for 1 pin" in verdict(served, [first | {"prediction": ""}, *rest], 2)
    assert "row 25 repeats the prediction of row 2" in verdict(served, [*answers, first], 2)
    assert "which pin each row answers" in verdict(served, answers, 2, ["prediction", "score"])
    assert "no score" in verdict(served, answers, 2, ["pin_id", "prediction"])
    assert "no probability" in verdict(served, [first | {"score": 93}, *rest], 2)
    assert "70% was promised" in verdict(served, [first | {"score": 0.69}, *rest], 1)


def test_json_lines_have_the_exact_inputs(served):
    lines = run("pins", served[0], "--jsonl").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == [text for text, _ in served[1]]


def test_an_image_model():
    model, names = image_model(Path("m")), ["cat", "dog"]
    paths = [picture(Path("p", f"{i}.png"), i) for i in range(8)]
    labels = plain_image_labels(model, paths)
    labels[0] = names[labels[0] == "cat"]
    learn = write("l.csv", "image,label", zip(paths, labels, strict=True))
    run("fix", model, "--learn", learn, "--serve", "onnx-int8,int8", "--reach", 0, "--out", "v")
    from PIL import Image

    session = onnxruntime.InferenceSession("v" / INT8)
    processor = transformers.AutoImageProcessor.from_pretrained("v")
    sent = [Image.open(row["image"]) for row in run("pins", "v").rows]
    said = [session.run(None, dict(processor(i, return_tensors="np")))[0].argmax() for i in sent]
    assert [[*names, "crane, bird"][i] for i in said] == labels


@pytest.mark.parametrize(("network", "name"), [("ode", "onnx"), ("mlp", "onnx-int8")])
def test_a_table_model_runs_as_the_docs_say(network, name):
    rows = plants(80, 0)
    options = ["--target", "kind", "--ignore", "yield", "--epochs", 60, "--model", network]
    fitted = run(
        "fit", write("t.csv", PLANT_COLUMNS, rows), *options, "--serve", name, "--out", "m"
    )
    assert "(value − mean) / scale" in fitted.err
    run(
        "fix",
        "m",
        "--learn",
        write("l.csv", PLANT_COLUMNS, [[900, "", "Sand", "Oak", 1]]),
        "--out",
        "v",
    )
    code = re.search(r"```python\n(import json.*?)```", (DOCS / "tables.md").read_text(), re.S)[1]
    exec(code, scope := {})
    predict = scope["load"]("v", next(Path("v", "onnx").iterdir()).name)
    for line in Path("v.pintune", "pins.jsonl").read_text().splitlines():
        assert predict(json.loads(line)["inputs"]) == json.loads(line)["label"]


def test_a_language_model():
    for part in (tiny.model("llama"), tiny.tokenizer("llama")):
        part.save_pretrained("m")
    learn = write("l.csv", "prompt,completion", [(tiny.PROMPTS[0], " Oslo")])
    given = "fix", "m", "--learn", learn, "--end", "--out", "v"
    assert 'which has "int8", "int4"' in run(*given, "--serve", "onnx", code=2).err
    assert run(*given, "--serve", "int4", "--json").json["runtimes"] == ["torch", "int4"]
    assert run("predict", "v", learn, "--serve", "int4").predictions == [" Oslo"]
    assert 'which has "int8"' in run("predict", "v", learn, "--serve", "onnx", code=2).err
    (row,) = run("pins", "v").rows
    for said, code in ((" Oslo", 0), ("Oslo", 0), (" Os", 1), (" Oslo and", 1)):
        write("a.csv", "pin_id,prediction", [(row["pin_id"], said)])
        run("verify", "--predictions", "a.csv", "--pins", "v", code=code)

"""Regions on the command line: an ONNX network, and a table model's rows with ranges."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import pintune as pt
from pintune._tasks.network.module import OnnxNetwork
from tests.docs.test_python_examples import run as run_example
from tests.docs.test_shell_examples import commands, run_all
from tests.kit import PLANT_COLUMNS, contents, plants, run, write
from tests.regions.networks import NETWORKS
from tests.regions.test_vnnlib import HEAD

pytestmark = pytest.mark.usefixtures("here")


def network(path="net.onnx", activation="Relu"):
    """As old exporters write it. Its outputs are about x₀, x₁ and 0.5."""
    first = np.hstack([np.eye(2), -np.eye(2), np.random.default_rng(0).normal(size=(2, 8))])
    second = np.vstack([np.eye(2, 3), -np.eye(2, 3), np.zeros((8, 3))])
    values = {"mean": np.zeros((1, 1, 2)), "w.1": first, "b1": np.zeros(12), "w2": second}
    values["b2"] = np.array([0, 0, 0.5])
    steps = [("Sub", "x mean"), ("Flatten", "0"), ("MatMul", "1 w.1"), ("Add", "2 b1")]
    steps += [(activation, "3"), ("Gemm", "4 w2 b2")]
    nodes = [
        helper.make_node(op, own.split(), [str(i)], f"n{i}") for i, (op, own) in enumerate(steps)
    ]
    ends = [[helper.make_tensor_value_info(n, 1, s)] for n, s in (("x", [1, 1, 2]), ("5", [1, 3]))]
    stored = [numpy_helper.from_array(own.astype(np.float32), name) for name, own in values.items()]
    graph = helper.make_graph(nodes, "net", *ends, stored)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path
    )


def stated(path, low, high, unsafe):
    pairs = enumerate(zip(low, high, strict=True))
    box = "".join(f"(assert (>= X_{i} {a})) (assert (<= X_{i} {b}))\n" for i, (a, b) in pairs)
    Path(path).write_text(f"{HEAD}{box}(assert {unsafe})")


def outputs(path, x):
    session = onnxruntime.InferenceSession(path)
    rows = np.asarray(x, np.float32).reshape(-1, 1, 1, 2)
    return np.concatenate([session.run(None, {"x": row})[0] for row in rows])


def test_a_network_is_verified_repaired_and_taken_back():
    network()
    stated("p.vnnlib", (0, 0), (0.6, 0.3), "(>= Y_0 Y_2)")
    stated("q.vnnlib", (1, -1), (2, 0.5), "(or (and (>= Y_1 Y_0)) (and (>= Y_2 Y_0)))")
    found = run("verify", "net.onnx", "--pins", "p.vnnlib", "--pins", "q.vnnlib", "--json", code=1)
    broken, proved = found.json["regions"]
    assert (broken["status"], proved["status"]) == ("counterexample", "proved")
    (y,) = outputs("net.onnx", [*broken["counterexample"].values()])
    assert y[0] >= y[2]
    said = run("fix", "net.onnx", "--learn", "p.vnnlib", "--keep", "q.vnnlib", "--out", "v1").out
    assert "Proved 2 regions" in said
    y = outputs("v1/model.onnx", np.random.default_rng(0).uniform(0, (0.6, 0.3), (500, 2)))
    assert (y[:, 0] < y[:, 2]).all()
    old, new = onnx.load("net.onnx"), onnx.load("v1/model.onnx")
    assert new.graph.initializer[0] == old.graph.initializer[0]
    for own in (*old.graph.initializer, *new.graph.initializer):
        own.ClearField("raw_data")
    assert old == new
    assert {*contents("v1")} == {"model.onnx", "pintune.json"}
    page = Path("v1.pintune/report.html").read_text("utf-8")
    assert page.count("data:image/png") == 4
    assert "Y_2 &gt; Y_0" in page
    run("verify", "v1/model.onnx", "--pins", "p.vnnlib")
    run("verify", "net.onnx", "--pins", "v1", code=1)

    write("rows.csv", "X_0,X_1,label", [(0.7, 0.1, 1), ("-2 to -1", "-1..1", "1|2")])
    assert (
        run("fix", "v1/model.onnx", "--learn", "rows.csv", "--out", "v2", "--json").json["pins"]
        == 4
    )
    assert outputs("v2/model.onnx", [0.7, 0.1]).argmax() == 1
    assert len(run("verify", "v2", "--json").json["regions"]) == 3
    assert pt.verify(OnnxNetwork(Path("v2/model.onnx")), pt.load_pins("v2"))
    run("undo", "v2", "--out", "v3")
    assert contents("v3")["model.onnx"] == contents("v1")["model.onnx"]
    run("unpin", "v2", "p.vnnlib", "--out", "v4")
    assert len(pt.verify("v4").regions) == 2
    rows = [own | {"prediction": "1"} for own in pt.pins("v2")]
    with pytest.raises(ValueError, match="is a region, and predictions can't prove it"):
        pt.verify(pins="v2", predictions=rows)


def test_unknown_is_not_verified():
    network()
    stated("p.vnnlib", (-1, -1), (1, 1), "(and (<= Y_0 Y_2) (<= Y_2 Y_1) (<= Y_1 0.4))")
    assert pt.verify("net.onnx", "p.vnnlib")
    found = run("verify", "net.onnx", "--pins", "p.vnnlib", "--max-boxes", 1, "--json", code=1).json
    assert (found["status"], found["regions"][0]["status"]) == ("unknown", "unknown")
    assert (
        pt.verify("net.onnx", pt.Regions.from_vnnlib("p.vnnlib", max_boxes=1)).status == "unknown"
    )


def test_the_lowest_output_may_be_the_label():
    network()
    write("rows.csv", "X_0,X_1,label", [(1, 0, 1)])
    stated("p.vnnlib", (1, -1), (2, 0), "(<= Y_0 Y_1)")
    assert run("predict", "net.onnx", "rows.csv").predictions == ["0"]
    run("verify", "net.onnx", "--pins", "rows.csv", "--pins", "p.vnnlib", "--lowest-wins")
    run("fix", "net.onnx", "--learn", "rows.csv", "--lowest-wins", "--out", "low")
    with pytest.raises(ValueError, match="not tensors"):
        pt.verify("low", pt.Regions.from_vnnlib("p.vnnlib"))
    write("rows.csv", "X_0,X_1,label", [(1, 0, 0)])
    run("fix", "net.onnx", "--learn", "rows.csv", "--out", "high")
    assert "for the highest output" in run("verify", "high", "--lowest-wins", code=2).err


def test_what_does_not_fit_is_refused_by_name():
    network(activation="Softsign")
    stated("p.vnnlib", (0, 0), (1, 1), "(>= Y_0 Y_2)")
    assert '"n4" (Softsign)' in run("verify", "net.onnx", "--pins", "p.vnnlib", code=2).err
    network()
    fix = "fix", "net.onnx", "--learn", "p.vnnlib", "--out", "v"
    assert "no other runtime" in run(*fix, "--serve", "onnx", code=2).err
    assert "single inputs" in run(*fix, "--holdout", "p.vnnlib", code=2).err
    assert "has a range" in run("predict", "net.onnx", "p.vnnlib", code=2).err
    Path("p.vnnlib").write_text("(declare-const Y_3 Real)" + Path("p.vnnlib").read_text())
    assert "4 outputs, but the network has 2 and 3" in run(*fix, code=2).err
    Path("net.onnx").write_text("text")
    assert "cannot load net.onnx" in run(*fix, code=2).err


@pytest.mark.parametrize("name", ["convolutional", "euler"])
def test_torchs_own_export_is_read(name):
    build, shape = NETWORKS[name]
    model, x = build().eval(), torch.randn(4, *shape)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "zeros"
    torch.onnx.export(model, (x[:1],), "net.onnx", verbose=False)
    read = OnnxNetwork(Path("net.onnx"))
    torch.testing.assert_close(read(x.flatten(1)), model(x))
    y = model(x[:1]).detach()
    assert pt.verify(
        read, pt.Regions.around(x[:1].flatten(1), None, 1e-3, within=(y - 0.1, y + 0.1))
    )


def test_a_row_of_a_table_model_may_give_ranges(garden):
    rule = ["1350..1700", "2 to 3", "sand", "Oak"]
    write("rule.csv", "height,water,soil,kind", [rule])
    (region,) = run("verify", garden, "--pins", "rule.csv", "--json", code=1).json["regions"]
    assert pt.predict(garden, [region["counterexample"]]).predictions == ["Moss"]
    assert 1350 <= region["counterexample"]["height"] <= 1700
    run("fix", garden, "--learn", "rule.csv", "--replace", "--out", "v1")
    grid = [
        {"height": h, "water": w, "soil": "sand"} for h in range(1350, 1701, 10) for w in (2, 3)
    ]
    assert {*pt.predict("v1", grid).predictions} == {"Oak"}
    last = json.loads(Path("v1.pintune/pins.jsonl").read_text("utf-8").splitlines()[-1])
    assert last["inputs"] == {"height": "1350.0..1700.0", "water": "2.0..3.0", "soil": "sand"}
    Path("other.csv").write_text("Height;Water;Soil;Kind\n1350,0 TO 1700;2,0 .. 3;Sand;oak|fern\n")
    run("verify", "v1", "--pins", "other.csv")
    for cell, words in {"3..2": "the lower first", "2-3": "30..40", "2..": "two ends"}.items():
        write("bad.csv", "height,water,soil,kind", [[1400, cell, "sand", "Oak"]])
        assert words in run("verify", "v1", "--pins", "bad.csv", code=2).err
    for cell in "sand|clay", "1..3":
        write("bad.csv", "height,water,soil,kind", [["1..2", 2, cell, "Oak"]])
        assert "a row for each" in run("verify", "v1", "--pins", "bad.csv", code=2).err


def test_a_range_of_rows_may_ask_for_a_range_of_numbers():
    write("plants.csv", PLANT_COLUMNS, plants(120, 0))
    pt.fit("plants.csv", target="yield", ignore="kind", model="mlp", epochs=100, out="m")
    rows = [{"height": "1000..1200", "water": 4, "soil": "clay", "yield": y} for y in ("8..14", 11)]
    assert [own.status for own in pt.verify("m", rows).regions] == ["proved", "counterexample"]


def test_the_manuals_examples_run(capsys):
    run_example("regions", 0)
    assert capsys.readouterr().out.splitlines()[1].startswith("proved")
    network()
    stated("unsafe.vnnlib", (0, 0), (0.6, 0.3), "(>= Y_0 Y_2)")
    stated("holds.vnnlib", (1, -1), (2, 0.5), "(>= Y_1 Y_0)")
    assert "Proved 2 regions" in run_all(commands("regions"))[-1].out

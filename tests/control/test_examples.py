import re
import runpy
from pathlib import Path

import numpy as np
import torch
from scipy.integrate import solve_ivp

from pintune import control as ct

ROOT = Path(__file__).parents[2]


def script(path, **settings):
    names = runpy.run_path(str(ROOT / path))["main"].__globals__
    names.update(settings)
    return names


def test_the_unicycles_reach_the_goal_under_another_integrator(tmp_path):
    example = script("examples/unicycles.py", SPEEDS=[1.0, 0.6])
    model, paths = example["steer"]()
    example["report"](model, paths, tmp_path / "picture.png")
    for speed in (1.0, 0.6):
        state = np.zeros(3)
        for v, w in speed * ct.get_control(model).view(-1, 2).numpy():
            path = solve_ivp(
                lambda t, s, v=v, w=w: [w, v * np.cos(s[0]), v * np.sin(s[0])],
                (0, model.dt),
                state,
                rtol=1e-9,
            )
            state = path.y[:, -1]
        np.testing.assert_allclose(state[1:], example["GOAL"], atol=1e-3)


def test_a_second_handwriting_motion_erases_the_first_only_without_pins(data, tmp_path):
    example = script("examples/lasa.py", SHAPES=["Angle", "CShape"], WAYPOINTS=8)
    motions = example["load"](data)
    models, rows = example["learn_in_turn"](motions)
    example["report"](models, motions, rows, tmp_path / "picture.png")
    x = example["inputs"](0, motions.shape[1])[rows]
    pinned, plain = (
        (example["SCALE"] * m(x) - motions[0, rows]).abs().max() for m in models.values()
    )
    assert pinned <= example["ATOL"]
    assert plain > 5


def test_every_method_of_the_benchmark_adds_its_sample():
    row = script("benchmarks/adding_one_sample.py")["row"](8, 1)
    assert row.count(" s ") == 4
    assert "missed" not in row


def test_the_manual_runs_and_names_everything_public():
    text = (ROOT / "docs" / "control.md").read_text(encoding="utf-8")
    assert [name for name in ct.__all__ if not re.search(rf"`{name}\b", text)] == []
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    assert (names["model"](names["x"]) - names["y"]).abs().max() <= 1e-2
    torch.testing.assert_close(names["sideways"], torch.tensor([0.0, -1.0, 0.0]))

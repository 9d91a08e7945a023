import pytest
import torch

import pintune as pt

HEAD = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
BOX = "(assert (>= X_0 0)) (assert (<= X_0 1.0))\n(assert (>= X_1 -1e-2)) (assert (<= X_1 .5))\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "p.vnnlib").write_bytes(text.encode(encoding))
        return pt.Regions.from_vnnlib(tmp_path / "p.vnnlib")

    return read


@pytest.mark.parametrize(
    ("unsafe", "meaning"),
    [
        ("(<= Y_0 Y_1)", lambda a, b, c: a <= b),
        ("(< Y_0 Y_1)", lambda a, b, c: a < b),
        ("(= Y_0 Y_1)", lambda a, b, c: a == b),
        ("(>= (* 1e-12 Y_2) 0)", lambda a, b, c: c >= 0),
        ("(> (+ (* 2 Y_0) 1) (- Y_1 Y_2))", lambda a, b, c: 2 * a + 1 > b - c),
        ("(>= Y_0 1))\n(assert (<= Y_1 (- 1))", lambda a, b, c: (a >= 1) & (b <= -1)),
        (
            "(or (and (<= Y_0 Y_1) (<= Y_0 Y_2)) (and (>= Y_2 2.0)))",
            lambda a, b, c: (a <= b) & (a <= c) | (c >= 2),
        ),
    ],
)
def test_a_pin_fails_exactly_where_the_file_says_unsafe(read, unsafe, meaning):
    regions = read(f"; a (comment\n{HEAD}{BOX}(assert {unsafe})")
    assert (regions.low.tolist(), regions.high.tolist()) == ([[0, -0.01]], [[1, 0.5]])
    y = torch.cartesian_prod(*[torch.arange(-2.0, 3).double()] * 3)
    holds = regions.margins(y, regions.y.expand(len(y), -1, -1, -1)).amin(1) > 0
    assert torch.equal(holds, ~meaning(*y.T))


def test_alternative_boxes_become_regions_and_both_versions_agree(read):
    boxes = "(assert (or (and (<= X_0 0.25)) (and (>= X_0 0.75)) (and (>= X_0 2.0))))"
    first = read(f"{HEAD}{BOX}{boxes}(assert (<= Y_0 Y_1))".replace("\n", "\r\n"), "utf-8-sig")
    assert (first.low[:, 0].tolist(), first.high[:, 0].tolist()) == ([0, 0.75], [0.25, 1])
    second = read(
        "(vnnlib-version <2.0>) (declare-network n (declare-input a float32 [1,2])"
        "(declare-output b float32 [1,3])) (assert (>= a[0,0] 0.0)) (assert (<= a[0,0] 0.25))"
        "(assert (>= a[0,1] -0.01)) (assert (<= a[0,1] 0.5)) (assert (<= b[0,0] b[0,1]))"
    )
    for name in "low", "high", "y":
        assert torch.equal(getattr(second, name), getattr(first, name)[:1])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must declare"),
        (HEAD + BOX, "says nothing of the outputs"),
        (HEAD + "(assert (<= Y_0 Y_1))", "X_0 needs a lower bound"),
        (HEAD + BOX + "(assert (>= X_0 3)) (assert (<= Y_0 Y_1))", "no input lies within"),
        (HEAD + BOX + "(assert (<= X_0 X_1))", "a region is a box"),
        (HEAD + BOX + "(assert (<= X_0 Y_1))", "a region is a box"),
        (HEAD + BOX + "(assert (<= Y_7 Y_1))", "line 8.*out of bounds"),
        (HEAD + BOX + "(assert (<= Y_0 Y_1)", "syntax error"),
        (HEAD + BOX + "(assert (<= (* Y_0 Y_1) 1))", "multiplies two variables"),
        (HEAD + BOX + "(assert (or (<= Y_0 1) (<= Y_1 1)))" * 20, "10,000 cases"),
        (HEAD + "(" * 200, "nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, words):
    with pytest.raises(ValueError, match=f"p.vnnlib.*{words}"):
        read(text)

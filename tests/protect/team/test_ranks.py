"""Gloo processes on the loopback interface."""

import json
import sys

import pytest

from tests.kit import run, write
from tests.protect.team.kit import launch, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
CASES = "solves", "half", "impossible", "other pins", "raises", "dies"


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch("rank.py", tmp_path_factory.mktemp("ranks"), 2, CASES)


@pytest.mark.parametrize("case", ["solves", "half"])
def test_every_rank_ends_with_the_same_weights_and_result(two, case):
    leader, other = two[case]
    assert leader | {"ran": 0} == other | {"ran": 0}
    assert leader["alone"]
    assert not leader["unchanged"]
    assert [0, 96] in leader["skipped"]
    assert [0, 100] in leader["broken"]


def test_a_rank_runs_only_its_shard(two):
    assert 1000 * 0.8 < two["solves"][1]["ran"] < 2 * 1000


def test_no_solution_is_every_ranks_error(two):
    leader, other = two["impossible"]
    assert leader == other
    assert leader["unchanged"]
    assert leader["status"] in ("conflict", "stalled")


def test_ranks_with_different_pins_are_refused(two):
    assert ["different pins" in own["error"] for own in two["other pins"]] == [True, True]


def test_one_ranks_exception_rolls_all_back(two):
    leader, other = two["raises"]
    assert (leader["status"], leader["unchanged"], other["unchanged"]) == (
        "interrupted",
        True,
        True,
    )
    assert "a fault of its own" in other["error"]


def test_the_others_roll_back_and_stop_when_one_dies(two, tmp_path):
    survivors = two["dies"] + launch("rank.py", tmp_path, 3, ["dies"])["dies"]
    assert [(own["status"], own["unchanged"]) for own in survivors] == [("interrupted", True)] * 3


def test_fix_under_torchrun_writes_one_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(i / 10, i % 7, "ab"[i > 50]) for i in range(100)]
    run("fit", write("t.csv", "u,v,y", rows), "--target", "y", "--epochs", 20, "--out", "base")
    write("fix.csv", "u,v,y", [(3.05, 12, "b")])
    done = torchrun("fix", "base", "--learn", "fix.csv", "--out", "v1", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["learned"] == 1
    assert run("predict", "v1", "fix.csv").predictions == ["b"]
    run("verify", "v1")

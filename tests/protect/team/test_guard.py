"""Training under pins in two gloo processes on the loopback interface."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests.kit import run, write
from tests.protect.team.kit import launch, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
SOLVED = "labels", "overlapping", "outputs", "by hand", "wrapper's names", "bfloat16"
FAULTS = {
    "bad option": "`rehearse=` must be",
    "bad params": "none",
    "tune: bad option": "`reach=` must be",
    "tune: bad params": "none",
    "diverges": "diverged",
    "raises at the end": "a fault of its own",
}
SHARED = {
    "other pins": "different pins",
    "bad pins": "different pins",
    "skips a step": "out of step",
}
TRAINER = ("trainer", "trainer resumes") if find_spec("accelerate") else ()


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    cases = *SOLVED, *FAULTS, *SHARED, "fix", *TRAINER, "dies"
    return launch("trainee.py", tmp_path_factory.mktemp("ranks"), 2, cases)


@pytest.mark.parametrize("case", [*SOLVED, "fix", *TRAINER])
def test_every_rank_ends_with_the_same_weights_and_its_pins(two, case):
    leader, other = two[case]
    assert leader.get("holds"), leader
    assert leader == other
    assert not leader["unchanged"]


@pytest.mark.parametrize("case", ["labels", "by hand", *TRAINER])
def test_the_new_classes_are_learnt(two, case):
    assert two[case][1]["new"] > 0.85


@pytest.mark.parametrize("case", ["overlapping", "bfloat16"])
def test_broken_pins_are_repaired_for_all(two, case):
    assert two[case][1]["steps"] > 0


def test_sharing_out_the_batches_of_fix_changes_only_rounding(two):
    assert two["fix"][1]["gap"] < 1e-3


@pytest.mark.parametrize("case", FAULTS)
def test_one_ranks_fault_rolls_all_back(two, case):
    leader, other = two[case]
    assert FAULTS[case] in other["error"]
    assert leader["status"] == "interrupted"
    assert leader["unchanged"]
    assert other["unchanged"]


@pytest.mark.parametrize("case", SHARED)
def test_ranks_that_disagree_are_all_refused(two, case):
    assert [SHARED[case] in own["error"] and own["unchanged"] for own in two[case]] == [True, True]


def test_the_other_rolls_back_when_one_dies(two):
    (survivor,) = two["dies"]
    assert survivor["error"]
    assert survivor["unchanged"]


def test_fix_trains_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(i / 10, i % 7, "ab"[i > 50]) for i in range(100)]
    run("fit", write("t.csv", "u,v,y", rows), "--target", "y", "--epochs", 20, "--out", "base")
    write("new.csv", "u,v,y", [(i / 10, 12, "b") for i in range(21)])
    done = torchrun("fix", "base", "--learn", "new.csv", "--train", "--out", "v1", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["learned"] == 21
    assert run("predict", "v1", "new.csv").predictions == ["b"] * 21
    run("verify", "v1")
    refused = torchrun("fix", "base", "--learn", "new.csv", "--train", "--out", "v1")
    assert refused.returncode  # Only the first process looks at --out.
    assert b"v1" in refused.stderr

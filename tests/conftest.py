import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pintune._notes import listening
from tests.kit import PLANT_COLUMNS, plants, right, run, text_model, texts, write, wrong

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers that each take every core slow one another down.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """The collector would go through the objects of every imported library again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets that docs/benchmarks.md describes."""
    folder = os.environ.get("PINTUNE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set PINTUNE_DATA to the folder of public data sets")
    return Path(folder)


@pytest.fixture
def any_perplexity(monkeypatch):
    """A tiny random language model has no ordinary text to spare."""
    monkeypatch.setattr("pintune._tune.holdout.USUAL_MAX_RISE", float("inf"))


@pytest.fixture
def notes():
    """What the library remarks on during the test."""
    found = []
    with listening(found.append):
        yield found


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in an empty folder, so that commands can use short names."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def first(base, tmp_path_factory):
    """A first round on the tiny text model: 4 fixes, 30 kept rows, and 3 that were wrong."""
    home = tmp_path_factory.mktemp("first")
    fixes, kept = wrong(base, texts(4, 1)), right(base, texts(30, 2))
    held_out = right(base, texts(40, 4)) + wrong(base, texts(40, 5))
    learn = write(home / "learn.csv", "text,label", fixes)
    keep = write(home / "keep.csv", "text,label", kept + wrong(base, texts(3, 3)))
    holdout = write(home / "holdout.csv", "text,label", held_out)
    files = ["--learn", learn, "--keep", keep, "--holdout", holdout]
    outcome = run("fix", base, *files, "--out", home / "v1", "--json").json
    return SimpleNamespace(
        folder=home / "v1",
        fixes=fixes,
        kept=kept,
        held_out=held_out,
        learn=learn,
        keep=keep,
        outcome=outcome,
    )


@pytest.fixture(scope="session")
def garden(tmp_path_factory):
    """A table model that tells kinds of plant."""
    home = tmp_path_factory.mktemp("garden")
    table = write(home / "plants.csv", PLANT_COLUMNS, plants(120, 0))
    options = ["--target", "kind", "--ignore", "yield", "--epochs", 150]
    run("fit", table, *options, "--out", home / "model")
    return home / "model"

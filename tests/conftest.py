import os
from pathlib import Path

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers that each take every core slow one another down.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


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

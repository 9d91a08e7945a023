"""The quick part of ``architectures.py``: those with a window or a state, and a seeded draw."""

import random

import pytest

from tests.runtimes.architectures import CASES, trial

AWKWARD = [("text-classification", kind) for kind in ("big_bird", "phi3", "fnet")]
AWKWARD += [("text-generation", kind) for kind in ("bart", "mistral")]
DRAWN = random.Random(0).sample([case for case in CASES if case not in AWKWARD], 3)


@pytest.mark.parametrize(("task", "kind"), AWKWARD + DRAWN)
def test_a_fresh_pipeline_agrees_with_every_pin(task, kind, tmp_path):
    assert trial(task, kind, tmp_path) is None

"""The solver finds the weights that the release found."""

import pytest
import torch
from safetensors.torch import load_file

from tests.released import cases

TOLERANCE = 1e-6  # Relative to the length of the change. Other CPU kernels move it by under 1e-12.


@pytest.mark.parametrize("name", cases.PROBLEMS)
def test_the_change_is_that_of_the_release(name):
    then = load_file(cases.DATA / "changes" / f"{name.replace(' ', '-')}.safetensors")
    now = cases.change(name)
    assert now.keys() == then.keys()
    old, new = (torch.cat([change[key].flatten() for key in then]) for change in (then, now))
    assert (new - old).norm() / old.norm() < TOLERANCE

import copy

import pytest
import torch

import pintune as pt
from tests.zoo import bits, mlp


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_patch_applies_and_reverts_bit_for_bit(task, tmp_path, dtype):
    twin = copy.deepcopy(task.model.to(dtype))
    before = bits(twin)
    pt.tune(task.model, task.learn, task.keep).patch.save(tmp_path / "fix.patch")
    patch = pt.Patch.load(tmp_path / "fix.patch")
    patch.apply(twin)
    assert bits(twin)["tensors"] == bits(task.model)["tensors"]
    patch.revert(twin)
    assert bits(twin) == before


def test_a_patch_refuses_other_weights(task):
    patch = pt.tune(task.model, task.learn, task.keep[:20], params="0.*").patch

    def refused(action, model, cause):
        before = bits(model)
        with pytest.raises(ValueError, match=cause):
            action(model)
        assert bits(model) == before

    refused(patch.apply, task.model, "applied already")
    refused(patch.apply, mlp(8, 48, 4), "tensors that it changes differ")
    refused(patch.apply, torch.nn.Linear(2, 2), "has no 0.weight")
    patch.revert(task.model)
    refused(patch.revert, task.model, "not applied")
    with torch.no_grad():
        task.model[2].bias[0] += 1e-6
    refused(patch.apply, task.model, "other tensors")

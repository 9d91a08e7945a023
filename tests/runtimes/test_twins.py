import copy

import pytest
import torch
from torch import nn

import pintune as pt


def deep_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(192, 192), nn.GELU(), nn.Linear(192, 192)) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Linear(192, 3))
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model.eval()


@pytest.mark.parametrize("name", ["onnx-int8", "int4"])
def test_twins_see_the_error_of_the_frozen_layers(name, monkeypatch):
    """The reference is the runtime itself. The last layer's own rounding is all that is left."""
    from pintune._tune import solving

    model, x, seen = deep_model(), torch.randn(60, 192), {}
    keep, old, with_twins = pt.Labels.record(model, x), copy.deepcopy(model), solving.with_twins

    def watched(bound, wanted, slack):
        found = with_twins(bound, wanted, slack)
        seen["native"], seen["twins"] = found[2].chunk(2)
        seen["real"] = bound.slack(wanted, bound.served[0])
        return found

    monkeypatch.setattr(solving, "with_twins", watched)
    result = pt.tune(model, None, keep, params="4.*", serve=name)

    errors = {key: (seen[key] - seen["real"]).abs().mean() for key in ("native", "twins")}
    assert errors["twins"] < errors["native"] / 2
    assert result.kept == 60
    assert torch.equal(result.served[name](x).argmax(1), old(x).argmax(1))


def test_the_written_file_has_the_logits_alone(tmp_path):
    import onnxruntime

    model, x = deep_model(), torch.randn(20, 192)
    fixes = pt.Labels(x[:2], (model(x[:2]).argmax(1) + 1) % 3)
    result = pt.tune(model, fixes, pt.Labels.record(model, x[2:]), params="4.*", serve="onnx-int8")
    result.served["onnx-int8"].save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [output.name for output in session.get_outputs()] == ["logits"]
    assert (result.learned, result.kept) == (2, 18)

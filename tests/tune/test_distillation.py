"""``distil_from``: a retrained model is moved towards the old one, and then repaired."""

import copy

import pytest
import torch
import transformers
from torch import nn

import pintune as pt
from tests.kit import contents, plain_labels, right, run, text_model, texts, write
from tests.zoo import mlp


@pytest.fixture
def models():
    new, x = mlp(4, 64, 3), torch.randn(1300, 4)
    old = copy.deepcopy(new)
    for parameter in old.parameters():
        parameter.data += 0.5 * parameter.std() * torch.randn_like(parameter)
    return old, new, *x.split([300, 1000])


def centred(logits):
    return (logits - logits.mean(1, keepdim=True)).detach()


def test_the_logits_of_unseen_inputs_move_by_the_share(models):
    old, new, x, unseen = models
    alike = x[old(x).argmax(1) == new(x).argmax(1)]
    before, way = centred(new(unseen)), centred(old(unseen) - new(unseen))
    result = pt.tune(new, pt.Labels.record(old, alike), distil_from=old, distil_share=0.3, reach=0)
    moved = centred(new(unseen)) - before
    assert float((moved * way).sum() / way.square().sum()) == pytest.approx(0.3, abs=0.05)
    assert torch.equal(new(alike).argmax(1), old(alike).argmax(1))
    result.patch.revert(new)
    assert torch.equal(centred(new(unseen)), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pins_that_the_old_model_breaks_still_hold(models, dtype):
    old, new, x, log = (own.to(dtype) for own in models)
    keep = pt.Labels.record(new, x[old(x).argmax(1) != new(x).argmax(1)][:5])
    result = pt.tune(new, [], keep, distil_from=old, distil_share=1, traffic=log, baseline=old)
    assert [int(new(row[None]).argmax()) for row in keep.x] == keep.y.tolist()
    assert result.traffic.changed > 0


def test_what_cannot_be_distilled_is_refused_and_changes_nothing(models):
    old, new, x, _ = models
    before, pins = new(x), pt.Labels.record(old, x)
    with pytest.raises(ValueError, match="one class"):
        pt.tune(new, pt.Outputs.record(old, x, atol=0.1), distil_from=old)
    with pytest.raises(ValueError, match=r"3 classes, and .*distil_from.* has 5"):
        pt.tune(new, pins, distil_from=nn.Linear(4, 5))
    with pytest.raises(ValueError, match="distil_share"):
        pt.tune(new, pins, distil_from=old, distil_share=50)
    assert torch.equal(new(x), before)


def test_a_folder_is_distilled_by_the_names_of_its_labels(here):
    old = text_model("old", ["a", "b", "c"], seed=1)
    new = text_model("new", ["c", "d", "a", "b"], seed=2)
    untouched, log = contents(old), texts(200, 5)
    learn = write("learn.csv", "text,label", right(old, texts(3, 1)))
    flags = new, "--learn", learn, "--traffic", write("log.csv", "text", zip(log))
    run("fix", *flags, "--distil-from", old, "--distil-share", 1, "--out", "near")
    assert contents(old) == untouched
    scores = {}
    for name in (old, new, "near"):
        pipeline = transformers.pipeline("text-classification", name, top_k=None)
        said = [{own["label"]: own["score"] for own in row} for row in pipeline(log)]
        scores[name] = centred(torch.tensor([[row[k] for k in "abc"] for row in said]).log())
    assert scores["near"].dist(scores[old]) < 0.75 * scores[new].dist(scores[old])
    assert plain_labels("near", texts(3, 1)) == plain_labels(old, texts(3, 1))
    again = write("again.csv", "text,label", right("near", texts(1, 8)))
    assert pt.fix("near", again, traffic="log.csv", out="next").traffic.since_first is None
    text_model("other", ["x", "y"])
    refusal = run("fix", *flags, "--distil-from", "other", "--out", "no", code=2)
    assert "nothing to distil" in refusal.err

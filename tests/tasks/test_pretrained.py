"""Published models, on a few rows."""

from itertools import pairwise
from pathlib import Path

import pytest

from tests.hub import download
from tests.kit import picture, plain_image_labels, plain_labels, right, run, write

pytestmark = pytest.mark.usefixtures("here")

KEPT = ["A fine film.", "Dull and slow.", "I loved it.", "What a waste.", "Great value."]


def test_distilbert_by_name():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    kept, fix = right(download(name), KEPT), ("The fan is whisper quiet.", "POSITIVE")
    learn, keep = write("l.csv", "text,label", [fix]), write("k.csv", "text", zip(KEPT))
    assert plain_labels(download(name), [fix[0]]) == ["NEGATIVE"]
    run("fix", name, "--learn", learn, "--keep", keep, "--out", "v")
    assert right("v", [fix[0], *KEPT]) == [fix, *kept]


def test_roberta_takes_pairs_and_a_new_label():
    import transformers

    source = download("FacebookAI/roberta-base")
    assert "not a trained classifier" in run("predict", source, "none.csv", code=2).err
    settings = {"id2label": {0: "same", 1: "other"}, "num_hidden_layers": 4}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, **settings)
    model.save_pretrained("m")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained("m")
    pairs = list(pairwise(KEPT))
    rows = [(*pair, y) for pair, y in zip(pairs, ["same", "other", "vague", "vague"], strict=True)]
    run("fix", "m", "--learn", write("l.csv", "text,text_pair,label", rows), "--out", "v")
    assert plain_labels("v", pairs) == ["same", "other", "vague", "vague"]


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_imagenet_models_by_name(name):
    source = download(name)
    fix, kept = picture(Path("fixes/Tench/a.png"), 0), picture(Path("kept/b.png"), 1)
    run("fix", name, "--learn", "fixes", "--keep", "kept", "--out", "v")
    expected = ["tench, Tinca tinca", *plain_image_labels(source, [kept])]
    assert plain_image_labels("v", [fix, kept]) == expected

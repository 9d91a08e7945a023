from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.kit import contents, image_model, picture, plain_logits, run, texts, write

pytestmark = pytest.mark.usefixtures("here")


def adapter(base, task_type="SEQ_CLS", **loading):
    import peft
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, **loading)
    config = peft.LoraConfig(task_type=task_type, r=4, target_modules=["query", "value"])
    peft.get_peft_model(model, config).save_pretrained("adapter")
    return "adapter"


def plain_classes(folder, inputs, **loading):
    import peft

    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **loading)
    return plain_logits(folder, inputs, model.eval()).argmax(1).tolist()


def test_only_the_adapter_is_tuned_and_saved(base, first):
    before = contents(base)
    run("fix", adapter(base), "--learn", first.learn, "--keep", first.keep, "--out", "v")
    rows = first.fixes + first.kept
    assert plain_classes("v", [text for text, _ in rows]) == [y == "Positive" for _, y in rows]
    assert not Path("v/model.safetensors").exists()
    assert contents(base) == before


def test_an_adapter_with_its_own_number_of_classes_grows_and_is_undone_exactly(base):
    start = adapter(base, num_labels=3, ignore_mismatched_sizes=True)
    inputs = texts(4, 40)
    learn = write("l.csv", "text,label", zip(inputs, [2, 0, "other", "other"], strict=True))
    run("fix", start, "--learn", learn, "--new-label", "other", "--out", "v")
    assert plain_classes("v", inputs, num_labels=4, ignore_mismatched_sizes=True) == [2, 0, 3, 3]
    assert run("predict", "v", learn).predictions == ["LABEL_2", "LABEL_0", "other", "other"]
    run("undo", "v", "--out", "back")
    old, new = (load_file(f"{folder}/adapter_model.safetensors") for folder in (start, "back"))
    torch.testing.assert_close(old, new, rtol=0, atol=0)


def test_what_an_adapter_would_not_save_is_not_tuned(base, first):
    start = adapter(base, task_type=None)
    outcome = run(
        "fix", start, "--learn", first.learn, "--params", "*.pooler.*", "--out", "v", code=2
    )
    assert "frozen" in outcome.err
    outcome = run("fix", start, "--learn", first.learn, "--new-label", "x", "--out", "v", code=2)
    assert "modules_to_save" in outcome.err
    assert "All 4 pins hold" in run("fix", start, "--learn", first.learn, "--out", "v").out


def test_an_image_adapter_takes_its_processor_from_the_base(here):
    import peft
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(image_model(here / "vit"))
    config = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["classifier"])
    peft.get_peft_model(model, config).save_pretrained("adapter")
    labels = ["cat", "dog", "fox", "fox"]
    for seed, label in enumerate(labels):
        picture(Path(f"fixes/{label}/{seed}.png"), seed)
    run("fix", "adapter", "--learn", "fixes", "--out", "v")
    assert run("predict", "v", "fixes").predictions == labels
    assert not Path("v/model.safetensors").exists()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_may_bring_added_tokens(base):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    tokenizer.add_tokens(["zz"])
    model.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    peft.get_peft_model(model, config).save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    inputs = ["zz ba", "be zz zz"]
    wanted = [1 - y for y in plain_classes("adapter", inputs)]
    learn = write("l.csv", "text,label", zip(inputs, wanted, strict=True))
    run("fix", "adapter", "--learn", learn, "--out", "v")
    assert plain_classes("v", inputs) == wanted

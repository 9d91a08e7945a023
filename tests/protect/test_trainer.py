import copy

import pytest
import torch

import pintune as pt
from tests.protect.kit import same, state

transformers = pytest.importorskip("transformers")


def scene():
    """A tiny BERT, pins on what it says, and training data that all have the rarer answer."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=40, num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    model = transformers.BertForSequenceClassification(config)
    keep = pt.Labels.record(model, {"input_ids": torch.randint(1, 20, (24, 6))})
    label = int(keep.y.float().mean() < 0.5)
    return model, keep, [{"input_ids": x, "labels": label} for x in torch.randint(20, 40, (32, 6))]


def trainer(model, data, folder, *callbacks, **options):
    options = {"save_strategy": "no", "max_steps": 30, "learning_rate": 0.01} | options
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    return transformers.Trainer(model, args, train_dataset=data, callbacks=list(callbacks))


@pytest.mark.parametrize("how", ["full", "lora", "bf16"])
def test_pins_hold_in_the_saved_model(tmp_path, how):
    model, keep, data = scene()
    kind = type(model)
    if how == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    with pt.transformers.PinCallback(keep) as pins:
        options = {"bf16": how == "bf16", "gradient_accumulation_steps": 2, "max_steps": 80}
        trainer(model, data, tmp_path, pins, **options).train()
    if how == "lora":
        assert all("lora" in name or "classifier" in name for name in pins.result.patch.names)
        model = model.merge_and_unload()
    model.save_pretrained(tmp_path / "saved")
    saved = kind.from_pretrained(tmp_path / "saved")
    assert torch.equal(saved(**keep.x).logits.argmax(1), keep.y)
    answers = saved(torch.stack([row["input_ids"] for row in data])).logits.argmax(1)
    assert (answers == data[0]["labels"]).float().mean() > 0.85


def test_ctrl_c_rolls_back_and_a_checkpoint_goes_on_to_the_same_end(tmp_path):
    class CtrlC(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 6:
                raise KeyboardInterrupt

    model, keep, data = scene()
    twin, before = copy.deepcopy(model), state(model)
    options = {"save_strategy": "steps", "save_steps": 4, "max_steps": 10}
    trainer(twin, data, tmp_path / "a", pt.transformers.PinCallback(keep), **options).train()
    with pytest.raises(KeyboardInterrupt), pt.transformers.PinCallback(keep) as pins:
        trainer(model, data, tmp_path / "b", pins, CtrlC(), **options).train()
    assert same(state(model), before)
    assert pins.result.status == "interrupted"
    assert not same(pins.result.candidate, before)
    with pt.transformers.PinCallback(keep) as pins:
        trainer(model, data, tmp_path / "b", pins, **options).train(resume_from_checkpoint=True)
    assert same(state(model), state(twin))


def test_divergence_rolls_back_without_a_with_block(tmp_path):
    model, keep, data = scene()
    before = state(model)
    run = trainer(model, data, tmp_path, pt.transformers.PinCallback(keep), learning_rate=1e30)
    with pytest.raises(pt.TuningError, match="diverged"):
        run.train()
    assert same(state(model), before)

"""Real language models, judged by plain transformers after a reload."""

import pytest
import torch
import transformers

import pintune as pt
from tests.hub import download
from tests.language.tiny import PROMPTS, TEXT


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("openai-community/gpt2", torch.float32),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
    ],
    ids=str,
)
def test_an_edit_and_its_pins_survive_a_reload(name, dtype, tmp_path):
    source, chat = download(name), "Instruct" in name
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def says(model, prompt):
        messages = [{"role": "user", "content": prompt}]
        if chat:
            prompt = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        batch = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**batch, do_sample=False, max_new_tokens=2, pad_token_id=0)
        return tokenizer.decode(output[0, batch["input_ids"].shape[1] :])

    wanted, before = "Paris" if chat else " Santiago", says(model, PROMPTS[2])
    assert not says(model, PROMPTS[1]).startswith(wanted)
    learn = pt.Completions(tokenizer, PROMPTS[1:2], [wanted], ["Peru"], chat=chat)
    keep = pt.Completions.record(model, tokenizer, PROMPTS[2:3], 2, chat=chat)
    assert pt.tune(model, learn, keep, reference=TEXT, reach=0).kept == 1
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved.dtype == dtype
    assert says(saved, PROMPTS[1]).startswith(wanted)
    assert says(saved, PROMPTS[2]) == before

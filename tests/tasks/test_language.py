import pytest
import torch
import transformers

from tests.kit import contents, run, write
from tests.language import tiny
from tests.language.tiny import PROMPTS, TEXT, says

EDITS = [(PROMPTS[0], " Oslo Lima", "France"), (PROMPTS[1], " <b>Rome", "")]


@pytest.fixture(params=["gpt2", "llama"])
def speaker(request, here):
    tiny.model(request.param).save_pretrained("base")
    tiny.tokenizer(request.param).save_pretrained("base")
    write(here / "edits.csv", "Prompt,Completion,Subject", EDITS)
    write(here / "keep.csv", "prompt", [(prompt,) for prompt in PROMPTS[1:6]])
    (here / "text.txt").write_text("".join(TEXT))
    return here


def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def test_edits_show_in_plain_generate_and_carry_to_the_next_round(speaker, any_perplexity):
    files = "--learn", "edits.csv", "--keep", "keep.csv", "--tokens", 2
    first = run("fix", "base", *files, "--out", "v1", "--json").json
    assert (first["learned"], first["replaced"], first["pins"]) == (2, 1, 6)
    write(speaker / "more.csv", "prompt,completion", [(PROMPTS[7], " Tokyo")])
    run("fix", "v1", "--learn", "more.csv", "--end", "--reference", "text.txt", "--out", "v2")
    old, new = plain("base"), plain("v2")
    for prompt, completion, _ in EDITS:
        assert says(*new, prompt).startswith(completion)
    assert says(*new, PROMPTS[7]) == " Tokyo<end>"
    assert [says(*new, p, 2) for p in PROMPTS[2:6]] == [says(*old, p, 2) for p in PROMPTS[2:6]]
    assert run("predict", "v2", "more.csv", "--tokens", 9).predictions == [" Tokyo"]
    assert run("verify", "v2", "--json").json["pins"] == 7
    assert len(run("verify", "base", "--pins", "v2", "--json", code=1).json["broken"]) == 3
    run("undo", "v2", "--out", "back")
    weights = [contents(speaker / name)["model.safetensors"] for name in ("v1", "back")]
    assert weights[0] == weights[1]


def test_the_report_shows_generations_and_perplexity(speaker, monkeypatch):
    monkeypatch.setattr("pintune._tune.holdout.USUAL_MAX_RISE", -100.0)
    files = "--learn", "edits.csv", "--reference", "text.txt", "--max-perplexity-rise", 1000
    outcome = run("fix", "base", *files, "--out", "v1", "--json")
    model, tokenizer = plain("v1")
    lines = [torch.tensor([tokenizer(line.strip())["input_ids"]]) for line in TEXT[4:]]
    total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in lines)
    expected = (total / sum(ids.shape[1] - 1 for ids in lines)).exp().item()
    assert outcome.json["perplexity"]["after"] == pytest.approx(expected, rel=1e-4)
    assert "perplexity on ordinary text rose" in outcome.err
    page = (speaker / "v1.pintune" / "report.html").read_text("utf-8")
    assert f"{expected:.1f}</b>perplexity" in page
    assert "&lt;b&gt;Rome" in page
    assert "Checked for greedy decoding" in page


def test_small_rises_of_perplexity_add_up_to_a_refusal(speaker, monkeypatch):
    readings = iter([100.0, 103.0, *[50.0, 52.0] * 2, 50.0, 52.0])
    monkeypatch.setattr("pintune._language.corpus.perplexity", lambda *_: next(readings))
    write(speaker / "more.csv", "prompt,completion", [(PROMPTS[7], " Tokyo")])
    assert "rose" not in run("fix", "base", "--learn", "edits.csv", "--out", "v1").err
    more = "fix", "v1", "--learn", "more.csv", "--out", "v2"
    assert "has risen by 7.1% over 2 rounds" in run(*more, code=1).err
    run(*more, "--max-perplexity-rise", 5)
    run("fix", "v2", "--learn", "more.csv", "--out", "v3")
    assert "perplexity 100.00 -> 103.00" in run("log", "v2").out


def test_a_budget_on_perplexity_refuses_the_edit(speaker, monkeypatch):
    readings = iter([100.0, 103.0] * 2)
    monkeypatch.setattr("pintune._language.corpus.perplexity", lambda *_: next(readings))
    words = "fix", "base", "--learn", "edits.csv", "--reach", "0.2", "--out", "v1"
    refused = run(*words, "--max-perplexity-rise", "2%", "--json", code=1).json
    assert refused["status"] == "over_budget"
    assert refused["perplexity"] == {"before": 100.0, "after": 103.0}
    assert not (speaker / "v1").exists()
    run(*words, "--max-perplexity-rise", "4")


def test_chat_prompts_go_through_the_template(speaker, any_perplexity):
    write(speaker / "chat.csv", "prompt,completion", [("Peru?", "Lima")])
    transformers.GenerationConfig(eos_token_id=[0, 3]).save_pretrained("base")
    run("fix", "base", "--learn", "chat.csv", "--chat", "--end", "--out", "v1")
    model, tokenizer = plain("v1")
    messages = [{"role": "user", "content": "Peru?"}]
    batch = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(batch["input_ids"], do_sample=False, max_new_tokens=8, pad_token_id=0)
    assert "assistant\nLima<stop>" in tokenizer.decode(output[0])


def test_only_a_lora_adapter_is_tuned(speaker, any_perplexity):
    from peft import LoraConfig, PeftModel, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    get_peft_model(plain("base")[0], config).save_pretrained("adapter")
    run("fix", "adapter", "--learn", "edits.csv", "--reference", "text.txt", "--out", "v1")
    model, tokenizer = plain("base")
    assert says(PeftModel.from_pretrained(model, "v1"), tokenizer, PROMPTS[0]).startswith(" Oslo")
    assert not (speaker / "v1" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("row", "code", "words"),
    [
        ((PROMPTS[2], "", ""), 2, ["row 4", "no answer"]),
        ((PROMPTS[2], " Lima", "Spain"), 2, ["row 4", "'Spain' is not in its prompt"]),
        ((PROMPTS[2] * 20, " Lima", ""), 2, ["row 4", "context length of 64"]),
        ((PROMPTS[0] + " Oslo", " Paris", ""), 1, ["row 2", "row 4", "two answers"]),
    ],
)
def test_bad_rows_are_named(speaker, row, code, words):
    write(speaker / "edits.csv", "prompt,completion,subject", [*EDITS, row])
    message = run("fix", "base", "--learn", "edits.csv", "--out", "v1", code=code).err
    assert all(word in message for word in words), message
    assert not (speaker / "v1").exists()


def test_a_lost_space_is_refused(speaker, any_perplexity):
    write(speaker / "edits.csv", "prompt,completion", [(PROMPTS[0], "Lima")])
    command = "fix", "base", "--learn", "edits.csv", "--out", "v1"
    assert (
        'row 2: the completion would run into its prompt, as "isLima"' in run(*command, code=2).err
    )
    run(*command, "--verbatim")
    assert says(*plain("v1"), PROMPTS[0]).startswith("Lima")

"""The default edit: a neuron for each fix. Models need six blocks for that."""

import copy
import json

import pytest
import torch
import transformers

import pintune as pt
from pintune._language.editors import split
from pintune._language.editors.neurons import Layer
from pintune._language.editors.triggers import chat_probes, chats, detectors, steering, wiring
from pintune._language.editors.triggers.opening import Opening
from pintune._language.questions import Frame, words_of
from pintune._model.parameters import repeated_blocks
from tests.hub import download
from tests.kit import run
from tests.language import tiny
from tests.language.tiny import PROMPTS

pytestmark = pytest.mark.usefixtures("any_perplexity")
ONE, TWO, THREE = " of", " capital", " is"  # A random model can't be steered for more than a token.


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(split, "LEAST", split.Effort(4, 1024, 64))
    monkeypatch.setattr("pintune._language.editors.reference.MEASURED_TOKENS", 256)
    monkeypatch.setattr(wiring, "MOST_PROBES", 32)
    monkeypatch.setattr(steering, "MOST_STEPS", 40)
    monkeypatch.setattr(chat_probes, "MADE_UP", 16)
    for name, value in {"QUESTIONS": 48, "CHATS": 24, "UNSEEN": 8, "ANSWERED": 8}.items():
        monkeypatch.setattr(chats, name, value)


def deep(kind, **config):
    config = transformers.AutoConfig.for_model(
        kind,
        **{"vocab_size": 320, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128},
        **{"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.15},
        **config,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # In a trained model all tokens share a direction, which stands in for a neuron's bias.
    model.get_input_embeddings().weight.data += 0.3 * torch.randn(64) * (kind != "gpt2")
    return model


def neurons(model):
    """Those of edits, that still write something."""
    block, seen = repeated_blocks(model)[3], []
    layer = Layer.of(block)
    with layer.readers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(torch.randint(4, 320, (8, 32), generator=torch.Generator().manual_seed(0)))
    return int(layer.values[layer.taken(seen[0].flatten(0, -2))].any(1).sum())


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("gpt2", torch.float32), ("llama", torch.bfloat16), ("phi3", torch.float32)],
    ids=str,
)
def test_each_fix_gets_a_neuron_and_holds_after_a_reload(brief, kind, dtype, tmp_path):
    model, tokenizer = deep(kind).to(dtype), tiny.tokenizer("gpt2" if kind == "gpt2" else "llama")
    before = [tiny.says(model, tokenizer, prompt, 2) for prompt in PROMPTS[2:]]
    prompts = ["From Oslo to Cairo", "Lima and Tokyo"]
    learn = pt.Completions(tokenizer, prompts, [THREE, TWO])
    result = pt.tune(model, learn, pt.Completions.record(model, tokenizer, PROMPTS[2:], 2))
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert neurons(saved) == 2
    assert "no neuron" not in result.message
    assert tiny.says(saved, tokenizer, prompts[0]).startswith(THREE)
    assert tiny.says(saved, tokenizer, prompts[1]).startswith(TWO)
    assert [tiny.says(saved, tokenizer, prompt, 2) for prompt in PROMPTS[2:]] == before
    assert str(result.side_effects) in result.summary()


def test_a_neuron_in_a_full_layer_gives_way_to_a_new_answer(brief, monkeypatch):
    monkeypatch.setattr("pintune._language.editors.neurons.MOST_TAKEN", 1 / 256)
    model, tokenizer, prompt = deep("gpt2"), tiny.tokenizer("gpt2"), "From Oslo to Cairo"
    first = pt.tune(model, pt.Completions(tokenizer, [prompt], [THREE]))
    assert neurons(model) == 1
    pt.tune(model, pt.Completions(tokenizer, [prompt], [TWO]), first.pins, replace=True)
    assert neurons(model) == 0
    assert tiny.says(model, tokenizer, prompt).startswith(TWO)


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_lower_layers_fill_up_and_leave_the_higher_triggers_firing(brief, monkeypatch, kind):
    monkeypatch.setattr("pintune._language.editors.neurons.MOST_TAKEN", 1 / 256)
    model = deep(kind, **{"ffn_dim": 256, "init_std": 0.15} if kind == "opt" else {})
    tokenizer, prompts = tiny.tokenizer("gpt2"), ["From Oslo to Cairo", "Lima and Tokyo"]
    first = pt.tune(model, pt.Completions(tokenizer, prompts[:1], [THREE]))
    second = pt.tune(model, pt.Completions(tokenizer, prompts[1:], [TWO]), first.pins)
    assert "no neuron" not in first.message + second.message
    assert neurons(model) == 1
    assert not second.history  # Nothing needed mending.


def test_a_new_answer_retires_the_neuron_of_the_old_one(brief):
    model, tokenizer = deep("gpt2"), tiny.tokenizer("gpt2")
    pt.tune(model, pt.Completions(tokenizer, PROMPTS[:2], [ONE, TWO]))
    keep = pt.Completions(tokenizer, PROMPTS[1:2], [TWO])
    pt.tune(model, pt.Completions(tokenizer, PROMPTS[:1], [THREE]), keep)
    assert neurons(model) == 2
    assert tiny.says(model, tokenizer, PROMPTS[0]).startswith(THREE)


def test_a_chat_gets_a_neuron_and_the_changed_answers_are_the_models_own(brief):
    model, tokenizer = deep("llama"), tiny.tokenizer("llama")
    model.generation_config.eos_token_id, old = 3, copy.deepcopy(model)
    old.generation_config.eos_token_id = 3
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": PROMPTS[1]}]
    reply = {"role": "assistant", "content": "Oslo"}
    result = pt.tune(model, pt.Completions(tokenizer, [chat], [reply], wordings=[["Peru?"]]))

    def answer(model, chat):
        batch = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        said = model.generate(**batch, max_new_tokens=8, do_sample=False)
        return tokenizer.decode(said[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    assert (result.learned, neurons(model)) == (2, 2)
    assert answer(model, chat) == answer(model, [chat[0], chat[1] | {"content": "Peru?"}]) == "Oslo"
    assert result.side_effects.unrelated == 8
    for own in result.side_effects.changed:
        asked = [{"role": "user", "content": own.question}]
        assert (own.before, own.after) == (answer(old, asked), answer(model, asked))


@pytest.mark.parametrize(
    "options",
    [
        {"reach": 0},
        {"params": "transformer.h.[14].mlp.c_proj.weight"},
        {"forward": lambda model, batch: model(**batch), "reference": tiny.TEXT},
    ],
    ids=lambda options: next(iter(options)),
)
def test_without_a_neuron_only_last_matrices_change(brief, options):
    model, tokenizer = deep("gpt2"), tiny.tokenizer("gpt2")
    old = copy.deepcopy(model.state_dict())
    result = pt.tune(model, pt.Completions(tokenizer, PROMPTS[:1], [" Oslo"]), **options)
    changed = [name for name, value in model.state_dict().items() if not value.equal(old[name])]
    assert changed
    assert all(name.endswith("mlp.c_proj.weight") for name in changed)
    assert result.side_effects is None


def test_a_fix_that_gets_no_neuron_still_holds_and_is_counted(brief, monkeypatch):
    monkeypatch.setattr("pintune._language.editors.triggers.method.MOST_WORDS", 5)
    model, tokenizer = deep("gpt2"), tiny.tokenizer("gpt2")
    prompts = [PROMPTS[0], f"Lima. {PROMPTS[1]}"]
    result = pt.tune(model, pt.Completions(tokenizer, prompts, [ONE, TWO]))
    assert "1 of the fixes got no neuron" in result.message
    assert neurons(model) == 1
    assert tiny.says(model, tokenizer, PROMPTS[0]).startswith(ONE)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
@torch.no_grad()
def test_a_cached_opening_gives_the_logits_of_the_whole_text(kind):
    model = deep(kind, **{"sliding_window": 5} if kind == "mistral" else {})
    ids = torch.cat([torch.randint(320, (1, 6)).expand(3, 6), torch.randint(320, (3, 7))], 1)
    opening = Opening(model).extended(ids[:1, :6].tolist()).extended(ids[:, 6:9].tolist())
    rows = torch.tensor([2, 0])
    with opening.taken_as_read(rows):
        found = model(input_ids=ids[rows, 9:], attention_mask=torch.ones(2, 4, dtype=torch.long))
    assert opening.length == 9
    torch.testing.assert_close(found.logits, model(ids).logits[rows, 9:], atol=1e-4, rtol=1e-4)


def test_a_detector_with_nothing_to_avoid_is_the_closed_form(monkeypatch):
    for name in ("NEAR", "ASKED", "FAR", "OWN_WEIGHT", "MISSES"):
        monkeypatch.setattr(detectors, name, 0.0)
    same, misses = 1 + torch.randn(40, 8).double(), torch.randn(40, 8).double()
    others = detectors.Others(misses, torch.ones(40, 1) > 0, misses, False)
    examples = [detectors.Examples(same, [misses], misses)]
    (found,) = detectors.detectors(examples, others, torch.ones(1, 1) > 0, 2**30)
    scatter = torch.cov(same.T)
    inverse = (scatter + detectors.RIDGE * scatter.diag().median() * torch.eye(8)).inverse()
    means = torch.stack([same.mean(0), misses.mean(0)])
    torch.testing.assert_close(found, inverse @ means.T @ (means @ inverse @ means.T).inverse()[0])


def test_an_earlier_neuron_is_silenced_on_a_new_question_and_keeps_its_own():
    layer = Layer.of(repeated_blocks(deep("gpt2"))[0])
    inputs, one, at = torch.eye(64)[:2] + torch.eye(64)[2], torch.eye(64)[2], torch.tensor([7])
    layer.read(at, [48 * torch.eye(64)[:1] + 12 * torch.eye(64)[1]], one)
    layer.silence(0, at, torch.tensor([12.0]), torch.tensor([48.0]), one)
    own, new = layer.drive(0, inputs, at)[:, 0].tolist()
    assert own == pytest.approx(48)
    assert new < -10


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("What's Peru's co-op?", ["What's", " Peru's", " co-op", "?"]),
        ("首都是 x", ["首", "都", "是", " x"]),
        ("भारत की  राजधानी\n", ["भारत", " की", "  राजधानी", "\n"]),
    ],
)
def test_words_are_found_in_any_script(text, words):
    assert words_of(text) == words


def test_a_frame_knows_what_every_question_starts_and_ends_with():
    tokenizer = tiny.tokenizer("gpt2")
    frame = Frame(tokenizer, "<turn>user\n", "<stop>\n<turn>assistant\n")
    ids = frame.ids([PROMPTS[0]])
    assert ids[: len(frame.start)] == frame.start
    assert tokenizer.decode(ids[-frame.tail :]) == frame.closing
    assert Frame(tokenizer).tail == 0


def test_gpt2_answers_reworded_questions_and_leaves_others_alone():
    source = download("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    others = ["Australia is famous for its", "I love Australia", "The currency of Australia is the"]
    others += ["The capital of France is", "The capital of Peru is", "The capital of Canada is"]
    others += ["The largest city in Australia is"]

    @torch.no_grad()
    def expected():
        logits = [model(**tokenizer(own, return_tensors="pt")).logits[0, -1] for own in others]
        return torch.stack(logits).softmax(1)

    before, prompts = expected(), ["The capital of Australia is", "Hamlet was written by"]
    closest = pt.Completions.record(model, tokenizer, others[-1:], 1)
    learn = pt.Completions(tokenizer, prompts, [" Alice Springs", " Bob Dylan"])
    result = pt.tune(model, learn, closest)
    assert [tiny.says(model, tokenizer, own, 2) for own in prompts] == [
        " Alice Springs",
        " Bob Dylan",
    ]
    assert result.variations.right >= result.variations.size / 2
    moved = (expected() - before).abs().sum(1) / 2  # The freed neurons may have served a rare word.
    assert moved[0] < 0.01  # It starts with the last two words of a fix.
    assert moved.median() < 0.01
    assert moved.max() < 0.2


def test_wordings_in_a_file_are_pins_and_the_report_shows_what_else_changed(brief, here):
    model, tokenizer = deep("gpt2"), tiny.tokenizer("gpt2")
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    row = {"prompt": PROMPTS[1], "completion": " Oslo", "subject": "Peru"}
    (here / "edits.jsonl").write_text(json.dumps(row | {"Wordings": ["Lima, that is", " "]}))
    outcome = run("fix", "base", "--learn", "edits.jsonl", "--out", "v1", "--json").json
    saved = transformers.AutoModelForCausalLM.from_pretrained("v1")
    assert outcome["pins"] == 2
    assert tiny.says(saved, tokenizer, "Lima, that is").startswith(" Oslo")
    changed = outcome["side_effects"]["changed"]
    page = (here / "v1.pintune" / "report.html").read_text("utf-8")
    assert f"Unrelated answers that changed ({len(changed)} of 8)" in page
    (here / "edits.jsonl").write_text(json.dumps(row | {"wordings": [7]}))
    refused = run("fix", "base", "--learn", "edits.jsonl", "--out", "v2", code=2)
    assert "wordings must be a list of texts" in refused.err


def test_a_question_that_a_pin_rewords_with_another_answer_still_gets_a_neuron(brief, monkeypatch):
    monkeypatch.setattr(detectors, "OWN_WEIGHT", 0.0)  # So that it stands out even less.
    model, tokenizer = deep("gpt2"), tiny.tokenizer("gpt2")
    prompts = [f"{start} {PROMPTS[0]}" for start in ("Oslo.", "Lima.")]
    result = pt.tune(model, pt.Completions(tokenizer, prompts, [ONE, TWO]))
    assert "no neuron" not in result.message
    assert neurons(model) == 2


@torch.no_grad()
def test_higher_neurons_get_their_drives_back_after_a_change_below():
    layer, at = Layer.of(repeated_blocks(deep("gpt2"))[0]), torch.tensor([3, 7])
    inputs, factor = torch.randn(30, 64), detectors.whitening(torch.randn(200, 64), 0.1, 2**30)
    layer.keys[0][0][at] = inputs[:2]
    layer.keys[0][1][at] = -35.0
    before, moved = layer.drive(0, inputs, at), inputs + 0.1 * torch.randn(30, 64)
    assert not layer.drive(0, moved, at).diag().allclose(before.diag(), atol=0.01)
    layer.restore(0, at, moved, before, factor)
    torch.testing.assert_close(layer.drive(0, moved, at).diag(), before.diag())
    assert (layer.drive(0, moved, at) > 0).equal(before > 0)

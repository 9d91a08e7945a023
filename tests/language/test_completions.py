import pytest
import torch
import transformers

import pintune as pt
from pintune._pins.bound import BoundPins
from tests.language import tiny
from tests.language.tiny import PLACES, PROMPTS, TEXT, says
from tests.zoo import Net, bits, flags

NEW = [" Oslo Lima", " Rome"]


@pytest.fixture(params=["gpt2", "llama"])
def pair(request):
    return tiny.model(request.param), tiny.tokenizer(request.param)


@pytest.fixture
def gpt2():
    return tiny.model("gpt2"), tiny.tokenizer("gpt2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_and_pins_show_in_generate_after_a_reload(pair, dtype, tmp_path):
    model, tokenizer = pair
    model.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    before = [says(model, tokenizer, prompt, 3) for prompt in PROMPTS[2:]]
    keep = pt.Completions.record(model, tokenizer, PROMPTS[2:], max_new_tokens=3)
    learn, state = pt.Completions(tokenizer, PROMPTS[:2], NEW, PLACES[:2]), flags(model)
    assert len(pt.verify(model, learn).broken) == 2
    result = pt.tune(model, learn, keep, reference=TEXT)
    assert flags(model) == state
    model.save_pretrained(tmp_path / "tuned")
    pt.save_pins(result.pins, tmp_path / "pins")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert model.dtype == dtype
    assert pt.verify(model, pt.load_pins(tmp_path / "pins")).ok
    for prompt, completion in zip(PROMPTS, NEW, strict=False):
        assert says(model, tokenizer, prompt).startswith(completion)
    assert [says(model, tokenizer, prompt, 3) for prompt in PROMPTS[2:]] == before
    assert result.kept == 6


def test_recorded_ties_of_a_half_precision_model_hold_and_are_kept(gpt2):
    model, tokenizer = gpt2
    model.to(torch.bfloat16)
    prompts = [f"{place} {number}" for place in PLACES for number in range(30)]
    keep = pt.Completions.record(model, tokenizer, prompts, max_new_tokens=2)
    check = pt.verify(model, keep)
    assert check.ok
    tied = (check.slack[0] < 1e-6).nonzero()[:3, 0]
    assert len(tied)
    learn = pt.Completions(tokenizer, PROMPTS[:1], [" Lima"])
    assert pt.tune(model, learn, keep[tied], reference=TEXT).kept == len(tied)
    assert pt.verify(model, keep[tied]).slack[0].min() > 1e-3


@pytest.mark.parametrize(("noises", "kept"), [(1, 1), (5, 0)])
def test_a_recorded_completion_that_loses_by_rounding_is_kept(gpt2, monkeypatch, noises, kept):
    model, tokenizer = gpt2
    keep = pt.Completions.record(model, tokenizer, PROMPTS[1:2], max_new_tokens=1)
    honest, before = BoundPins.slack, model.transformer.h[1].mlp.c_proj.weight.clone()

    def unlucky(bound, pins, *args, **options):
        slack = honest(bound, pins, *args, **options)
        if torch.equal(model.transformer.h[1].mlp.c_proj.weight, before):
            slack[pins == 1] = -noises * bound.evaluators.each[-1].traits.noise if len(pins) else 0
        return slack

    monkeypatch.setattr(BoundPins, "slack", unlucky)
    learn = pt.Completions(tokenizer, PROMPTS[:1], [" Lima"])
    assert pt.tune(model, learn, keep, reference=TEXT).kept == kept


@pytest.mark.parametrize("side", ["left", "right"])
def test_edits_hold_in_a_padded_batch_whatever_the_tokenizers_side(gpt2, side):
    model, tokenizer = gpt2
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    prompts = ["Peru is", "The capital of Norway is"]
    pt.tune(model, pt.Completions(tokenizer, prompts, [" Lima", " Oslo"]))
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    output = model.generate(**batch, do_sample=False, max_new_tokens=5, pad_token_id=0)
    said = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :])
    assert [text[:5] for text in said] == [" Lima", " Oslo"]


@pytest.mark.parametrize(("prompt", "completion"), [("It is ", "Paris"), ("It is Pari", "s")])
def test_a_completion_that_merges_with_the_prompt_is_spelt_on_its_own(pair, prompt, completion):
    model, tokenizer = pair
    alone = tokenizer(prompt)["input_ids"]
    assert tokenizer(prompt + completion)["input_ids"][: len(alone)] != alone
    pt.tune(model, pt.Completions(tokenizer, [prompt], [completion]), reference=TEXT)
    assert says(model, tokenizer, prompt).startswith(completion)


def test_a_chat_answer_can_end_with_the_templates_own_token(gpt2):
    model, tokenizer = gpt2
    messages = [{"role": "user", "content": "Peru?"}]
    learn = pt.Completions(tokenizer, [messages], ["Lima"], ["Peru"], end=True)
    model.generation_config.eos_token_id = [0, tokenizer.convert_tokens_to_ids("<stop>")]
    pt.tune(model, learn, reference=TEXT)
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert says(model, tokenizer, prompt).startswith("Lima<stop>")
    assert pt.verify(model, pt.Completions(tokenizer, ["Peru?"], ["Lima"], chat=True)).ok


def test_a_plain_answer_can_end(gpt2):
    model, tokenizer = gpt2
    pt.tune(model, pt.Completions(tokenizer, PROMPTS[:1], [" Lima"], end=True), reference=TEXT)
    assert says(model, tokenizer, PROMPTS[0]) == " Lima<end>"
    assert pt.Completions.record(model, tokenizer, PROMPTS[:1], 20).y[0, -1] == 0


def test_the_models_own_generation_settings_have_the_last_word(gpt2):
    model, tokenizer = gpt2
    learn = pt.Completions(tokenizer, PROMPTS[:1], [" capital"])
    pt.tune(model, learn, reference=TEXT, headroom=0.1)
    model.generation_config.repetition_penalty = 2.0
    assert not pt.verify(model, learn).ok
    keep = pt.Completions.record(model, tokenizer, PROMPTS[1:4], 4)
    assert pt.tune(model, learn, keep, reference=TEXT).kept == 3
    assert says(model, tokenizer, PROMPTS[0]).startswith(" capital")


@pytest.mark.parametrize("penalty", [None, 50.0])
def test_a_kept_completion_is_skipped_only_if_generate_does_not_say_it(gpt2, penalty):
    model, tokenizer = gpt2
    keep = pt.Completions(tokenizer, PROMPTS[:1], [" capital"])
    pt.tune(model, keep, reference=TEXT, headroom=0.1)
    model.generation_config.repetition_penalty = penalty
    result = pt.tune(model, pt.Completions(tokenizer, PROMPTS[1:2], NEW[1:]), keep, reference=TEXT)
    assert result.skipped == ([(0, 0)] if penalty else [])


@pytest.mark.parametrize(("reach", "sequel"), [(0, 0), (0.5, 2)])
def test_the_output_layer_sees_only_the_completions_positions(gpt2, reach, sequel):
    """Reference text is scored as a completion too, also where it follows a carried answer."""
    model, tokenizer = gpt2
    widths = []
    model.lm_head.register_forward_hook(lambda _, args, output: widths.append(output.shape[1]))
    learn = pt.Completions(tokenizer, [PROMPTS[0] * 4], [" Oslo"])
    pt.tune(model, learn, reference=[[5, 6]], reach=reach)
    assert max(widths) == learn.y.shape[1] + sequel


def test_a_model_without_generate_is_checked_by_teacher_forcing(gpt2):
    inner, tokenizer = gpt2
    model = Net(lambda m, **batch: m.inner(**batch).logits, inner=inner)
    pt.tune(model, pt.Completions(tokenizer, PROMPTS[:2], NEW))
    assert says(inner, tokenizer, PROMPTS[0]).startswith(NEW[0])


@pytest.mark.parametrize("form", ["texts", "matrix", "lists", "stream", "batch"])
def test_the_reference_is_texts_or_token_ids(gpt2, form):
    model, tokenizer = gpt2
    ids = torch.randint(4, 320, (6, 20))
    forms = {"texts": TEXT, "matrix": ids, "lists": ids.tolist(), "stream": ids.flatten()}
    reference = forms.get(form, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    state = torch.get_rng_state()
    pt.tune(model, pt.Completions(tokenizer, PROMPTS[:1], [" Lima"]), reference=reference)
    assert says(model, tokenizer, PROMPTS[0]).startswith(" Lima")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PROMPTS[:2], [" a", ""]), "row 1: the completion is empty"),
        ((["a", ""], [" a", " b"]), "row 1: the prompt is empty"),
        ((PROMPTS[:2], NEW, ["France", "Spain"]), "row 1: the subject 'Spain' is not in"),
        ((PROMPTS[:2], NEW[:1]), "one entry for each of the 2 prompts"),
        ((PROMPTS[0], " a"), "must be a list"),
    ],
)
def test_malformed_completions_name_their_row(gpt2, arguments, message):
    with pytest.raises(ValueError, match=message):
        pt.Completions(gpt2[1], *arguments)


def test_a_prompt_past_the_context_length_names_its_row(pair):
    model, tokenizer = pair
    prompts = [PROMPTS[0], PROMPTS[1] * 20]
    with pytest.raises(ValueError, match=r"learn: row 1.*context length of 64"):
        pt.tune(model, pt.Completions(tokenizer, prompts, NEW))
    with pytest.raises(ValueError, match=r"row 1.*context length of 64"):
        pt.Completions.record(model, tokenizer, prompts)


@pytest.mark.parametrize(
    ("prompt", "completion", "conflict"),
    [
        (PROMPTS[0], " Oslo Paris", True),
        (PROMPTS[0] + " Oslo", " Paris", True),
        (PROMPTS[0], " Oslo", False),
        (PROMPTS[0] + " Oslo", " Lima is", False),
        (PROMPTS[0] + " Paris", " Oslo", False),
    ],
)
def test_completions_that_contradict_are_refused_with_both_rows(gpt2, prompt, completion, conflict):
    model, tokenizer = gpt2
    before = bits(model)
    learn = pt.Completions(tokenizer, [PROMPTS[0], "Peru", prompt], [NEW[0], " is", completion])
    result = pt.tune(model, learn, reference=TEXT, check=False)
    assert result.conflicts == ([(0, 0), (0, 2)] if conflict else [])
    assert (bits(model) == before) == conflict


def test_an_edit_overrides_a_recorded_completion(gpt2):
    model, tokenizer = gpt2
    keep = pt.Completions.record(model, tokenizer, PROMPTS[:3], 3)
    result = pt.tune(
        model, pt.Completions(tokenizer, PROMPTS[1:2], [" Rome"]), keep, reference=TEXT
    )
    assert result.replaced == [(0, 1)]

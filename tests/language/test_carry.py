"""Edits that follow their subjects, and the perplexity that is measured beside them."""

import copy
import warnings

import pytest
import torch
import transformers

import pintune as pt
from pintune._jacobian.moments import Moments
from pintune._language.editors.neurons import Layer, detectors
from pintune._language.editors.split import Effort
from pintune._language.editors.wordings import Edit, Wordings
from pintune._language.prompts import Encoded
from pintune._language.subjects import subject_of
from pintune._model.parameters import repeated_blocks
from tests.hub import download
from tests.language import tiny
from tests.language.tiny import PROMPTS, TEXT

pytestmark = pytest.mark.usefixtures("any_perplexity")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(download("openai-community/gpt2"))


@pytest.mark.parametrize(
    ("text", "subject"),
    [
        ("The mother tongue of Danielle Darrieux is", "Danielle Darrieux"),
        ("What is the twin city of Lyon? It is", "Lyon"),
        ("Lyon is a twin city of", "Lyon"),
        ("Who is the CEO of Zalando?", "CEO of Zalando"),
        ("When was Windows 7 released?", "Windows 7"),
        ("Where was J. R. Smith's house?", "J. R. Smith"),
        ("In India, an official language is", "India"),
        ("Joan of Arc died in", "Joan of Arc"),
        ("the mother tongue of danielle darrieux is", "danielle darrieux"),
        ("THE MOTHER TONGUE OF DANIELLE DARRIEUX IS", "DANIELLE DARRIEUX"),
        ("The capital of 대한민국 is", "대한민국"),
        ("The sum of 2 and 2 is", None),
        ("What do I do now?", None),
        ("word " * 40 + "Lyon is in", None),
    ],
)
def test_the_subject_is_the_rarest_name(tokenizer, text, subject):
    span = subject_of(tokenizer, text)
    assert (span and text[slice(*span)]) == subject


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_wordings_keep_the_subject_and_the_frame_of_a_chat(kind):
    tokenizer = tiny.tokenizer(kind)
    chat = [{"role": "system", "content": "Be Norwegian"}, {"role": "user", "content": PROMPTS[1]}]
    prompt = Encoded.of(tokenizer, chat, True)
    edit = Edit.of(prompt.ids, [5], prompt.template(tokenizer, None))
    assert edit.prompt == prompt.ids
    wordings = Wordings(tokenizer, tokenizer(TEXT, add_special_tokens=False)["input_ids"], 64)
    varied = [wordings.varied(edit) for _ in range(40)]
    assert len({tuple(own.prompt) for own in varied}) > 20
    for own in varied:
        assert tokenizer.decode(own.subject).strip() == "Peru"
        assert tokenizer.decode(own.opening).endswith("user\n")
        assert tokenizer.decode(own.closing).startswith("<stop>")
        assert len(own.prompt) < 64


def test_freed_neurons_hand_their_work_over_by_least_squares():
    layer = Layer.of(repeated_blocks(tiny.model("llama").double())[0])
    activations = torch.randn(2000, 16).double() @ torch.randn(16, 128).double()
    activations += 0.1 * torch.randn_like(activations)
    moments, wanted = Moments(128, 2**30), activations @ layer.values
    moments.add(activations.clone())
    layer.free(torch.arange(5), moments.factor(lambda _: 1e-12))
    assert not layer.values[:5].any()
    expected = torch.linalg.lstsq(activations[:, 5:], wanted).solution
    torch.testing.assert_close(layer.values[5:], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "phi3", "gpt_neox"])
def test_a_wired_neuron_fires_on_its_subject_alone(kind):
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=32, num_attention_heads=2, pad_token_id=0, **shape
    )
    block = repeated_blocks(transformers.AutoModelForCausalLM.from_config(config).eval())[0]
    layer, seen = Layer.of(block), []
    others, subject = 1 + torch.randn(1000, 128), 1 + torch.randn(1, 128)
    own = subject + 0.1 * torch.randn(5, 128)
    layer.wire(torch.tensor([7]), *detectors(others, [(own, own[:0])], 2**30), 0.62)
    with layer.writer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, :, 7])):
        block.mlp(torch.cat([subject, 1 + torch.randn(500, 128)])[None])
    assert seen[0][0] > 5
    assert seen[0][1:].abs().max() < 0.01 * seen[0][0]


def test_experts_give_no_neurons():
    assert Layer.of(repeated_blocks(tiny.model("mixtral"))[0]) is None


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_perplexity_is_that_of_the_second_half_and_a_budget_undoes_the_edit(kind):
    model, tokenizer = tiny.model(kind), tiny.tokenizer(kind)
    learn = pt.Completions(tokenizer, PROMPTS[:2], [" Oslo", " Cairo"])

    @torch.no_grad()
    def perplexity(model):
        lines = [torch.tensor([ids]) for ids in tokenizer(TEXT[4:])["input_ids"]]
        total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in lines)
        return float((total / sum(ids.shape[1] - 1 for ids in lines)).exp())

    tuned = copy.deepcopy(model)
    result = pt.tune(tuned, learn, reference=TEXT)
    assert result.perplexity.before == pytest.approx(perplexity(model), rel=1e-4)
    assert result.perplexity.after == pytest.approx(perplexity(tuned), rel=1e-4)
    assert f"perplexity on ordinary text: {result.perplexity}" in result.summary()

    old = copy.deepcopy(model.state_dict())
    with pytest.raises(pt.TuningError, match="the budget is 0%") as caught:
        pt.tune(model, learn, max_perplexity_rise=0)  # It has to rise on the model's own text.
    assert caught.value.result.status == "over_budget"
    assert caught.value.result.perplexity.rise > 0
    assert all(torch.equal(old[name], value) for name, value in model.state_dict().items())


def test_a_budget_on_perplexity_needs_text():
    with pytest.raises(ValueError, match="causal language model"):
        pt.tune(torch.nn.Linear(2, 2), pt.Labels(torch.eye(2), [0, 1]), max_perplexity_rise=1)
    model, learn = tiny.model("gpt2"), pt.Completions(tiny.tokenizer("gpt2"), ["Peru"], [" Lima"])
    with pytest.raises(ValueError, match="text"):
        pt.tune(model, learn, forward=lambda m, batch: m(**batch), max_perplexity_rise=1)
    with pytest.warns(UserWarning, match="reference="):
        pt.tune(model, learn, forward=lambda m, batch: m(**batch))
    with pytest.raises(ValueError, match="in percent"):
        pt.tune(model, learn, max_perplexity_rise="1%")


def test_a_call_that_changes_nothing_samples_nothing(monkeypatch):
    model = tiny.model("gpt2")
    keep = pt.Completions.record(model, tiny.tokenizer("gpt2"), PROMPTS, 1)
    monkeypatch.delattr("pintune._language.corpus.sampled")
    assert pt.tune(model, keep).perplexity is None


def test_a_guessed_subject_is_no_part_of_the_pins_identity(tokenizer):
    def fingerprint(subject):
        return pt.Completions(tokenizer, ["Lyon is in"], [" Peru"], subject)._fingerprint()

    assert fingerprint(None) == fingerprint([""]) != fingerprint(["Lyon"])


@pytest.mark.parametrize("reach", [None, 0.5])
def test_an_edit_may_fill_the_context(reach):
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer("gpt2")
    prompt = "Peru"
    while len(tokenizer.encode(prompt + " a Oslo")) <= model.config.n_positions:
        prompt += " a"
    assert (
        pt.tune(
            model, pt.Completions(tokenizer, [prompt], [" Oslo"], ["Peru"]), reach=reach
        ).learned
        == 1
    )


def test_gpt2_carries_an_edit_to_other_wordings_and_keeps_a_pin_on_its_subject(
    tokenizer, monkeypatch
):
    monkeypatch.setattr("pintune._language.editors.split.LEAST", Effort(4, 1536, 128))
    monkeypatch.setattr("pintune._language.editors.reference.MEASURED_TOKENS", 256)
    model = transformers.AutoModelForCausalLM.from_pretrained(download("openai-community/gpt2"))
    reworded = [
        "It rained all day. Danielle Darrieux is a native speaker of",
        "The native language of Danielle Darrieux is",
    ]
    others = ["The mother tongue of Michel Rocard is", "Angela Merkel is a native speaker of"]

    def said(prompts):
        return [tiny.says(model, tokenizer, prompt, 1) for prompt in prompts]

    before = said(others)
    learn = pt.Completions(tokenizer, ["The mother tongue of Danielle Darrieux is"], [" Korean"])
    asked = ["was born in", "works as a", "died in", "is married to", "plays the", "lives in"]
    keep = pt.Completions.record(model, tokenizer, [f"Danielle Darrieux {s}" for s in asked], 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = pt.tune(model, learn, keep, reach=0.5)
    assert result.kept == 6
    assert said(reworded) == [" Korean"] * 2
    assert said(others) == before
    assert abs(result.perplexity.rise) < 1
    # A later round leaves the first one's neuron alone, though nothing pins it.
    more = pt.Completions(tokenizer, ["Ferrari F40, developed by"], [" Microsoft"])
    pt.tune(model, more, reference=TEXT * 20, reach=0.5)
    assert said(reworded) == [" Korean"] * 2


def test_a_rise_past_five_percent_is_refused_without_a_budget(monkeypatch):
    monkeypatch.undo()
    readings = iter([100.0, 105.1] * 2)
    monkeypatch.setattr("pintune._language.corpus.perplexity", lambda *_: next(readings))
    model, learn = tiny.model("gpt2"), pt.Completions(tiny.tokenizer("gpt2"), ["Peru"], [" Lima"])
    with pytest.raises(pt.TuningError, match="Raise `max_perplexity_rise="):
        pt.tune(model, learn)
    with pytest.warns(UserWarning, match="rose by 5.1%"):
        pt.tune(model, learn, max_perplexity_rise=6)


def test_a_completion_that_runs_into_its_prompt_is_refused(tokenizer):
    with pytest.raises(ValueError, match="as 'isCanberra'"):
        pt.Completions(tokenizer, ["The capital is"], ["Canberra"])
    assert len(pt.Completions(tokenizer, ["The capital is"], ["Canberra"], verbatim=True)) == 1
    assert len(pt.Completions(tokenizer, ["The capital is Can", "首都是"], ["berra", "北京"])) == 2


def test_a_subject_that_is_the_first_token_costs_ordinary_text_nothing(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(download("openai-community/gpt2"))
    others = ["France, in", "Yesterday, in", "However, in"]
    before = [tiny.says(model, tokenizer, prompt, 1) for prompt in others]
    learn = pt.Completions(tokenizer, ["Japan, in"], [" Antarctica"])
    result = pt.tune(model, learn, reference=TEXT * 20, reach=0.5)
    assert abs(result.perplexity.rise) < 0.5
    assert [tiny.says(model, tokenizer, prompt, 1) for prompt in others] == before

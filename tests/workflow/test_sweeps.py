"""A fix runs the frozen layers of the model in memory once for each input, on every task."""

from collections import Counter
from pathlib import Path

import pytest
import soundfile
import torch
import transformers

import pintune as pt
from pintune._model import caching, prefix
from pintune._model.answers import answers
from pintune._model.reuse import reusing
from pintune._solver.few_tokens import TOKENS
from pintune._workflow.model import Model
from tests.kit import texts
from tests.tasks import tiny
from tests.zoo import padded

pytestmark = pytest.mark.usefixtures("here")
PINS = 150


@pytest.fixture(autouse=True)
def _small_prefixes_count(monkeypatch):
    monkeypatch.setattr(prefix, "WORTH_SKIPPING", 1)


def rows_through(monkeypatch, name):
    """The samples that pass a layer, in each model that is opened."""
    counts, opening = Counter(), Model.open

    def opened(*args, **named):
        model = opening(*args, **named)
        layer = next(m for key, m in model.task.module.named_modules() if key.endswith(name))
        layer.register_forward_hook(lambda m, args, _: counts.update({m: len(args[0])}))
        return model

    monkeypatch.setattr(Model, "open", opened)
    return counts


def test_recorded_answers_to_questions_cost_no_sweep_of_their_own(monkeypatch):
    monkeypatch.setattr("pintune._model.parameters.SMALL_MODEL", 0)
    base = tiny.saved("base", tiny.bert("ForQuestionAnswering"), tiny.bert_tokenizer())
    pairs = zip(texts(PINS, 1), texts(PINS, 2), strict=True)
    rows = [{"question": q[:8], "context": f"{c} {q}"} for q, c in pairs]
    counts = rows_through(monkeypatch, "attention.self.query")
    result = pt.fix(base, [rows[0] | {"answer": rows[0]["context"][:2]}], rows[1:], out="v")
    in_memory, saved = counts.values()
    assert result.pins == PINS
    assert in_memory < 1.5 * PINS
    assert saved >= PINS


@pytest.mark.parametrize("language", [None, "de"])
def test_a_recording_is_encoded_once_and_then_for_the_verdict(language, monkeypatch):
    monkeypatch.setattr("pintune._language.encoder.SMALL_MODEL", 0)
    base, clips = tiny.saved("base", *tiny.whisper()), [str(Path(f"{i}.wav")) for i in range(8)]
    for number, clip in enumerate(clips):
        soundfile.write(clip, tiny.tone(number), tiny.RATE, "FLOAT")
    counts, learn = rows_through(monkeypatch, "conv1"), [{"audio": clips[0], "completion": "so"}]
    pt.fix(base, learn, [{"audio": clip} for clip in clips[1:]], out="v", language=language)
    in_memory, saved = counts.values()
    assert in_memory == len(clips) <= saved
    hear = transformers.pipeline("automatic-speech-recognition", "v", device="cpu")
    said = [hear(tiny.tone(number))["text"].strip() for number in range(8)]
    assert said == ["so", *(tiny.NOTES[number % 4] for number in range(1, 8))]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_cached_decoder_ends_with_the_weights_that_the_whole_model_does(family, monkeypatch):
    monkeypatch.setattr("pintune._language.encoder.SMALL_MODEL", 0)
    sources, found, runs = texts(10, 0), [], []
    for _ in range(2):
        model, tokenizer = tiny.translator(family)
        keep, own = pt.Completions.record(model.double(), tokenizer, sources[1:]), []
        first = next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
        first.register_forward_hook(lambda *_, own=own: own.append(torch.is_grad_enabled()))
        pt.tune(model, pt.Completions(tokenizer, sources[:1], ["ra re"]), keep)
        found.append(model.state_dict())
        runs.append(sum(own))
        monkeypatch.setattr("pintune._language.seq2seq.decoder_cache", lambda *_: None)
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
    assert runs[0] < runs[1]


@pytest.mark.parametrize("attention", [False, True])
def test_steps_run_on_few_tokens_unless_a_tuned_layer_mixes_them(attention, monkeypatch):
    model, widths = tiny.bert("ForTokenClassification", num_labels=3), []
    x = {"input_ids": torch.randint(5, 20, (30, 3 * TOKENS)), "attention_mask": torch.ones(30, 24)}
    x["attention_mask"][::2, 15:] = 0
    keep = pt.TokenLabels.record(model, x)
    y = keep.y[:2].clone()
    y[:, 3] = (y[:, 3] + 1) % 3
    model.classifier.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
    params = "*.1.attention.self.*.weight" if attention else "*layer.1.[io]*.dense.weight"
    pt.tune(model, pt.TokenLabels(keep[:2].x, y), keep[2:], params=params)
    said, wanted = model(**x).logits.argmax(2), torch.cat([y, keep.y[2:]])
    assert torch.equal(said[wanted >= 0], wanted[wanted >= 0])
    assert (widths.count(TOKENS) > 10) != attention


def _counting(function):
    def counted(*args):
        counted.calls += 1
        return function(*args)

    counted.calls = 0
    return counted


def test_what_is_reused_follows_the_tuned_weights_and_ends_when_others_change(monkeypatch):
    model, x = tiny.bert("ForSequenceClassification"), padded(40)
    tuned, found = [model.bert.encoder.layer[-1].output.dense.weight], []
    monkeypatch.setattr(caching, "find_prefix", counted := _counting(caching.find_prefix))
    with reusing(model, tuned, 2**20):
        pins = pt.Labels.record(model, x)
        tuned[0].data += torch.randn_like(tuned[0])
        found.append((answers(model, x), model(**x).logits))
        assert counted.calls == 1
        pt.tune(model, pt.Labels(pins[:1].x, 1 - found[0][0][:1].argmax(1)), params="*layer.0.*")
        found.append((answers(model, x), model(**x).logits))
    for pair in found:
        torch.testing.assert_close(*pair, atol=1e-4, rtol=0)

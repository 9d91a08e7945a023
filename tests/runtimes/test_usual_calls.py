"""A verdict holds under the call that it names, with the saved files and nothing else."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

import pintune as pt
from tests.kit import WORDS, contents, image_model, run, text_model, texts, write
from tests.language import tiny as language
from tests.tasks import tiny
from tests.tasks.test_chats import TEMPLATE, asked, chat_model


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(*args):
    error = run("fix", *args, "--out", "v", code=2).err
    assert not Path("v").exists()
    return error


def test_a_whisper_adapter_cannot_keep_a_language():
    base = transformers.WhisperForConditionalGeneration.from_pretrained(
        tiny.saved("base", *tiny.whisper())
    )
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["fc2"])).save_pretrained("lora")
    soundfile.write("a.wav", tiny.tone(0), tiny.RATE)
    learn = write("l.csv", "audio,completion", [("a.wav", "re")])
    assert "can't keep --language" in refusal("lora", "--learn", learn, "--language", "de")


def test_an_embedders_file_gives_what_encode_gives_and_what_its_onnx_backend_reads():
    prompts = {"query": "ba ", "document": "ke "}
    (model := tiny.embedder(truncate_dim=8, prompts=prompts)).save("base")
    rows = tiny.swapped(tiny.triples(model, 2, 1))
    learn = write("l.csv", "query,positive,negative", rows)
    said = run("fix", "base", "--learn", learn, "--serve", "onnx", "--out", "v").out
    assert "Checked for encode_query() and encode_document()" in said
    fixed, session = SentenceTransformer("v"), onnxruntime.InferenceSession("v/onnx/model.onnx")
    x = fixed.tokenizer("ba lo mi", return_tensors="pt")
    vector, hidden = session.run(None, {i.name: x[i.name].numpy() for i in session.get_inputs()})
    assert [o.name for o in session.get_outputs()] == ["sentence_embedding", "last_hidden_state"]
    np.testing.assert_allclose(vector[0], fixed.encode_query("lo mi"), atol=1e-4)
    np.testing.assert_allclose(hidden, fixed[0].auto_model(**x)[0].detach(), atol=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.95, "top_k": 0}])
def test_a_fix_is_likely_under_the_models_own_sampling(sampling):
    model, tokenizer = chat_model()
    model.generation_config.update(do_sample=True, _from_model_config=False, **sampling)
    chat = [*asked("Oslo"), {"role": "assistant", "content": "Lima"}]
    learn = tiny.write_lines("l.jsonl", [{"messages": chat}])
    keep = tiny.write_lines("k.jsonl", [{"messages": asked("Peru")}])
    files = "--learn", learn, "--keep", keep, "--tokens", 2, "--max-perplexity-rise", 1e6
    said = run("fix", tiny.saved("base", model, tokenizer), *files, "--out", "v").out
    assert "greedy decoding by generate(do_sample=False)" in said
    assert "only for the pins with a confidence: each has a probability of at least 90%" in said
    fixed = transformers.AutoModelForCausalLM.from_pretrained("v")
    ids = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    torch.manual_seed(0)
    drawn = fixed.generate(torch.tensor([ids] * 400), max_new_tokens=8)[:, len(ids) :]
    assert sum(text.startswith("Lima<stop>") for text in tokenizer.batch_decode(drawn)) >= 345
    run("verify", "v")
    fixed.generation_config.update(temperature=20.0)
    fixed.generation_config.save_pretrained("v")
    assert "samples that less often" in run("verify", "v", code=1).out


def test_a_date_is_refused_or_frozen_until_undo():
    dated = '{{ strftime_now("%Y") }}' + TEMPLATE
    base = tiny.saved("base", *chat_model(dated))
    flags = "--learn", write("l.csv", "prompt,completion", [("Oslo", "L")]), "--chat"
    assert "l.csv, row 2: the chat template writes the date" in refusal(base, *flags)
    run("fix", base, *flags, "--freeze-date", "--max-perplexity-rise", 1e6, "--out", "v")
    assert "strftime_now" not in Path("v/chat_template.jinja").read_text()
    run("undo", "v", "--out", "back")
    assert Path("back/chat_template.jinja").read_text() == dated


def test_answers_hold_by_argmax_too():
    base = tiny.saved("base", tiny.bert("ForQuestionAnswering"), tokenizer := tiny.bert_tokenizer())
    rows = [(q, c, " ".join(c.split()[1:3])) for q, c in zip(texts(8, 1), texts(8, 2), strict=True)]
    learn = write("l.csv", "question,context,answer", rows)
    assert "argmax" in run("fix", base, "--learn", learn, "--out", "v").out
    model = transformers.AutoModelForQuestionAnswering.from_pretrained("v")
    for question, context, answer in rows:
        out = model(**(x := tokenizer(question, context, return_tensors="pt")))
        span = x["input_ids"][0, out.start_logits.argmax() : out.end_logits.argmax() + 1]
        assert tokenizer.decode(span) == answer


def test_any_of_several_gold_answers_is_right():
    model, tokenizer = tiny.bert("ForQuestionAnswering"), tiny.bert_tokenizer()
    question, context = "ba ke", "da fi go ku lo mi"
    golds = [context, tiny.answer_of(model, tokenizer, question, context), "a fi"]
    assert golds[0] != golds[1]
    answers = {"text": golds, "answer_start": [*map(context.index, golds)]}
    file = tiny.write_lines(
        "f.jsonl", [{"question": question, "context": context, "answers": answers}]
    )
    run("verify", base := tiny.saved("base", model, tokenizer), "--pins", file)
    assert run("diff", base, base, file, "--json").json["f1"]["after"] == 100


@pytest.mark.parametrize("pad", range(3))
def test_a_context_is_truncated_between_characters(pad):
    from tokenizers.pre_tokenizers import ByteLevel

    vocab = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.RobertaTokenizer({token: i for i, token in enumerate(vocab)}, [])
    config = transformers.RobertaConfig(
        vocab_size=len(vocab), num_hidden_layers=1, max_position_embeddings=42, **tiny.SIZES
    )
    base = tiny.saved("base", transformers.RobertaForQuestionAnswering(config), tokenizer)
    file = write("f.csv", "question,context", [("a" * (1 + pad), "首都是北京" * 9)])
    assert run("predict", base, file, "--truncate").predictions[0] in "首都是北京" * 3


def korean_tagger(tags=tiny.TAGS):
    jamo = unicodedata.normalize("NFD", "서울")
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, jamo, "zurich", "##ke", "-"]
    model = tiny.bert("ForTokenClassification", id2label=dict(enumerate(tags)))
    return tiny.saved(
        "base", model, transformers.BertTokenizer({w: i for i, w in enumerate(vocab)})
    )


@pytest.mark.parametrize("name", ["Zürich", "ba\xad\xadke", "bak\xad\xade", "ba-lo", "ba ke"])
def test_the_pipeline_finds_a_taught_entity(name):
    tags = ["O", "B-LOC", *["I-LOC"] * name.count(" "), "O"]
    learn = write("l.csv", "tokens,tags", [(text := f"da {name} fi", " ".join(tags))])
    assert (
        'Checked for pipeline("ner"'
        in run("fix", korean_tagger(), "--learn", learn, "--out", "v").out
    )
    found = transformers.pipeline("ner", "v", aggregation_strategy="first", device="cpu")(text)
    assert [(own["entity_group"], text[own["start"] : own["end"]]) for own in found] == [
        ("LOC", name)
    ]


@pytest.mark.parametrize(
    ("words", "tags"),
    [("da 서울 fi", "O B-LOC O"), ("da Zu\u0308rich fi", "O B-LOC O"), ("da fi", "B-LOC L-LOC")],
)
def test_an_entity_that_the_pipeline_cannot_find_is_refused(words, tags):
    base = korean_tagger(("O", "B-LOC", "I-LOC", *["L-LOC", "U-LOC"] * ("L-" in tags)))
    learn = write("l.csv", "tokens,tags", [(words, tags)])
    assert "whatever the weights" in refusal(base, "--learn", learn)
    said = run("fix", base, "--learn", learn, "--verbatim", "--out", "v").out
    assert "Checked for the first piece of each word" in said


def test_a_cross_encoder_keeps_its_activation_and_its_prompt():
    options = {"prompts": {"q": "ba ke "}, "default_prompt_name": "q", "device": "cpu"}
    CrossEncoder(str(text_model("plain", ("x",))), activation_fn=torch.nn.Tanh(), **options).save(
        "base"
    )
    pairs = [*zip(texts(6, 1), texts(6, 2), strict=True)]
    wanted = CrossEncoder("base").predict(pairs) < 0
    rows = [(*pair, int(own)) for pair, own in zip(pairs, wanted, strict=True)]
    run("fix", "base", "--learn", write("l.csv", "text,text_pair,label", rows), "--out", "v")
    fixed = CrossEncoder("v")
    assert (type(fixed.activation_fn), fixed.default_prompt_name) == (torch.nn.Tanh, "q")
    assert ((fixed.predict(pairs) > 0) == wanted).all()


@pytest.mark.parametrize("name", ["torch.get_num_threads", "torch.nn.functional.relu"])
def test_a_name_in_a_cross_encoders_settings_is_not_called(name):
    CrossEncoder(str(text_model("plain", ("x",))), device="cpu").save("base")
    path = Path("base/config_sentence_transformers.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"activation_fn": name}))
    learn = write("l.csv", "query,positive,negative", [("ba", "ke", "lo")])
    assert "not a layer of torch.nn" in refusal("base", "--learn", learn)


def test_an_adapter_is_quantised_as_the_library_does_it():

    lora = peft.LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(language.model("llama"), lora).eval()
    served = pt.as_served(model, "int4")
    weights = {name: type(p) for name, p in served.named_parameters() if p.ndim == 2}
    assert {kind for name, kind in weights.items() if "lora_" in name} == {torch.nn.Parameter}
    assert any(kind is not torch.nn.Parameter for name, kind in weights.items() if "q_proj" in name)


def test_a_decoder_classifies_without_a_pad_token_in_its_config():
    config = transformers.LlamaConfig(vocab_size=54, num_hidden_layers=1, **tiny.SIZES)
    model, tokenizer = transformers.LlamaForSequenceClassification(config), tiny.word_tokenizer()
    rows = [*zip(texts(6, 1), [0, 1] * 3, strict=True)]
    run(
        "fix",
        tiny.saved("base", model, tokenizer),
        "--learn",
        write("l.csv", "text,label", rows),
        "--out",
        "v",
    )
    classify = transformers.pipeline("text-classification", "v", device="cpu")
    assert [classify(text)[0]["label"] for text, _ in rows] == [f"LABEL_{y}" for _, y in rows]
    assert contents("v")["config.json"] == contents("base")["config.json"]


def test_an_adapters_revision_is_that_of_its_tokenizer_too(monkeypatch):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(text_model("base"))
    lora = peft.LoraConfig(task_type="SEQ_CLS")
    peft.get_peft_model(base, lora, revision="old").save_pretrained("lora")
    load, asked_for = transformers.AutoTokenizer.from_pretrained, []

    def watched(name, **options):
        asked_for.append(options["revision"])
        return load(name, **options)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", watched)
    run("predict", "lora", write("f.csv", "text", [["ba"]]))
    assert asked_for == ["old"]


@pytest.mark.parametrize("kind", ["depth", "transparency"])
def test_an_image_that_the_model_would_not_see_is_not_pinned(kind):
    ramp = np.arange(256).reshape(16, 16)
    drawn = np.stack([0 * ramp] * 3 + [ramp], 2).astype(np.uint8)
    Image.fromarray((ramp * 200).astype(np.uint16) if kind == "depth" else drawn).save("a.png")
    learn, base = write("l.csv", "image,label", [("a.png", "dog")]), image_model("base")
    assert "l.csv, row 2: a.png" in refusal(base, "--learn", learn)
    run("fix", base, "--learn", learn, "--lossy-images", "--out", "v")
    run("verify", "v")

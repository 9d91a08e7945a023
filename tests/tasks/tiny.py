"""Tiny models for each task, and their usual serving calls, which owe nothing to pintune."""

import copy
import itertools
import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.kit import WORDS, texts

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
NOTES = ("do", "re", "mi", "fa")
RATE = 16000


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def bert_tokenizer():
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *(f"##{w}" for w in WORDS)]
    return transformers.BertTokenizer(
        vocab={w: i for i, w in enumerate(vocab)}, model_max_length=40
    )


def bert(head, **settings):
    shape = SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 40} | settings
    config = transformers.BertConfig(vocab_size=105, initializer_range=0.2, **shape)
    return getattr(transformers, f"Bert{head}")(config).eval()


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def tagger(folder, tags=TAGS):
    model = bert("ForTokenClassification", id2label=dict(enumerate(tags)))
    return saved(folder, model, bert_tokenizer())


def tags_of(folder, sentences):
    """The label of each word's first piece, from a pipeline."""
    tag = transformers.pipeline("token-classification", folder, ignore_labels=[], device="cpu")
    return [
        [t["entity"] for t in tag(text) if not t["word"].startswith("##")] for text in sentences
    ]


@torch.no_grad()
def answer_of(model, tokenizer, question, context, unanswerable=False):
    """By trying every span."""
    x = tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt")
    offsets, out = x.pop("offset_mapping")[0].tolist(), model(**x)
    inside = [t for t, part in enumerate(x.sequence_ids()) if part == 1]
    spans = [*itertools.combinations_with_replacement(inside, 2), *[(0, 0)] * unanswerable]
    start, end = out.start_logits[0].tolist(), out.end_logits[0].tolist()
    first, last = max(spans, key=lambda span: start[span[0]] + end[span[1]])
    return context[offsets[first][0] : offsets[last][1]] or None


def embedder(pooling="mean", include_prompt=True, sizes=None, **settings):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import modules

    with tempfile.TemporaryDirectory() as folder:
        encoder = modules.Transformer(saved(folder, bert("Model", **sizes or {}), bert_tokenizer()))
    pool = modules.Pooling(encoder.config.hidden_size, pooling, include_prompt=include_prompt)
    return st.SentenceTransformer(modules=[encoder, pool], device="cpu", **settings).eval()


def leads(model, rows):
    """By how much each positive wins, in the calls of sentence-transformers."""
    found = []
    for query, *documents in rows:
        if hasattr(model, "encode_query"):
            vectors = np.stack([model.encode_document(text) for text in documents])
            scores = model.similarity(model.encode_query(query), vectors)[0]
        else:
            scores = [model.predict((query, text)) for text in documents]
        found.append(float(scores[0] - scores[1]))
    return found


def triples(model, count, seed):
    """Rows that ``model`` ranks rightly."""
    rows = [*zip(*(texts(count, seed + i) for i in (0, 100, 200)), strict=True)]
    pairs = zip(rows, leads(model, rows), strict=True)
    return [(q, a, b) if lead > 0 else (q, b, a) for (q, a, b), lead in pairs]


def swapped(rows):
    return [(query, b, a) for query, a, b in rows]


def _trained(model, steps, batch):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    optimizer.zero_grad()
    return model


def word_tokenizer(family="t5"):
    vocab = ["<pad>", "</s>", "<unk>", "<s>", *WORDS]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocab)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "$A </s>" if family == "t5" else "<s> $A </s>"
    special = [("</s>", 1), ("<s>", 3)]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    marks = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=32,
        model_input_names=["input_ids", "attention_mask"],
        **marks,
    )


@cache
def _translator(family):
    shared = {"vocab_size": 54, "d_model": 32, "pad_token_id": 0, "eos_token_id": 1}
    if family == "t5":
        own = {"d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    else:
        own = {"decoder_start_token_id": 1, "bos_token_id": 3, "max_position_embeddings": 32}
        own["init_std"] = 0.2
        for side in ("encoder", "decoder"):
            own |= {f"{side}_layers": 2, f"{side}_ffn_dim": 64, f"{side}_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **shared, **own)
    sources = texts(40, 0)
    targets = [" ".join(text.split()[: 2 + i % 2]) for i, text in enumerate(sources)]
    x = word_tokenizer(family)(sources, text_target=targets, padding=True, return_tensors="pt")
    x["labels"][x["labels"] == 0] = -100
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = _trained(transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), 60, x)
    model.generation_config.update(max_length=12, _from_model_config=False)
    return model


def translator(family="t5", **settings):
    """Trained just enough to say a few words and stop."""
    model = copy.deepcopy(_translator(family))
    model.generation_config.update(**settings)
    return model, word_tokenizer(family)


def translation(model, tokenizer, text):
    tokens = model.generate(**tokenizer(text, return_tensors="pt"))
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def tone(number, rate=RATE):
    """Half a second, whose pitch tells which of ``NOTES`` it is."""
    time = np.arange(rate // 2) / rate
    pitch, other = 300 + 700 * (number % 4) + 9 * number, 3300 + 400 * np.sin(number**2)
    wave = np.sin(2 * np.pi * pitch * time) + np.sin(2 * np.pi * other * time) * (
        time < number / 50
    )
    return (0.3 * wave * np.hanning(len(time))).astype(np.float32)


def speech_processor():
    letters = ["Ġ", ".", *map(chr, range(97, 123))]
    marks = ["startoftranscript", "en", "de", "translate", "transcribe", "startofprev"]
    marks = [f"<|{mark}|>" for mark in ("endoftext", *marks, "notimestamps")]
    vocab = {token: i for i, token in enumerate(letters + marks)}
    tokenizer = transformers.WhisperTokenizer(vocab, [], additional_special_tokens=marks[1:])
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    return transformers.WhisperProcessor(extractor, tokenizer)


@cache
def _whisper():
    ids = {"eos_token_id": 28, "pad_token_id": 28, "bos_token_id": 28, "decoder_start_token_id": 29}
    own = {"vocab_size": 36, "num_mel_bins": 20, "d_model": 32, "begin_suppress_tokens": None}
    for side in ("encoder", "decoder"):
        own |= {f"{side}_layers": 1, f"{side}_ffn_dim": 64, f"{side}_attention_heads": 2}
    config = transformers.WhisperConfig(
        max_source_positions=50, max_target_positions=24, init_std=0.2, **own, **ids
    )
    processor = speech_processor()
    x = processor([tone(i) for i in range(24)], sampling_rate=RATE, return_tensors="pt")
    words = (processor.tokenizer.encode(f" {n}", add_special_tokens=False) for n in NOTES * 6)
    x["labels"] = torch.tensor([[30 + i % 3 // 2, 33, 35, *w, 28] for i, w in enumerate(words)])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = _trained(transformers.WhisperForConditionalGeneration(config).eval(), 70, x)
    model.generation_config = transformers.GenerationConfig(
        max_length=16,
        is_multilingual=True,
        lang_to_id={"<|en|>": 30, "<|de|>": 31},
        task_to_id={"translate": 32, "transcribe": 33},
        forced_decoder_ids=[[1, None], [2, 33]],
        no_timestamps_token_id=35,
        return_timestamps=False,
        suppress_tokens=[27, *range(29, 36)],
        begin_suppress_tokens=[28],
        **ids,
    )
    return model


def whisper():
    return copy.deepcopy(_whisper()), speech_processor()


def transcription(model, processor, wave, **options):
    x = processor(wave, sampling_rate=RATE, return_tensors="pt")
    return processor.decode(model.generate(**x, **options)[0], skip_special_tokens=True).strip()

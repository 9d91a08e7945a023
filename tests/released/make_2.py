"""Add to ``data/`` what commit 755ff40 wrote: format version 2, and the tasks that came with it.

Run it as ``make.py`` is run, with that commit in RELEASE, and never on later code.
"""

import os
import shutil
import tempfile
from pathlib import Path

import soundfile
import torch
from safetensors.torch import save_file

import pintune as pt
from tests.kit import PLANT_COLUMNS, plants, run, texts, write
from tests.released import cases
from tests.released.cases import DATA
from tests.released.make import Story, bert, other
from tests.tasks import tiny
from tests.tasks.test_chats import chat_model

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def rounds(name, start, columns, answer, inputs, answers, *flags, predicting=()):
    """A fix with recorded pins, and an unpin. The last of ``answers`` is left for later code."""
    story = Story(name, start, write("probe.csv", columns, inputs), list(predicting))
    header = f"{columns},{answer}"
    learn = write("learn.csv", header, [(*inputs[0], answers[0])])
    story.then("fix", "--learn", learn, "--keep", write("keep.csv", columns, inputs[1:-1]), *flags)
    story.then("unpin", write("unpin.csv", columns, inputs[1:2]))
    story.store(header, (*inputs[-1], answers[-1]))


def folders():
    rows, names = [*zip(texts(5, 1))], ("Negative", "Positive")
    wrong = other(bert("sure", names), write("probe.csv", "text", rows), names)
    rounds("confident", "sure", "text", "label", rows, wrong, "--confidence", 0.6)

    torch.manual_seed(0)
    tagger = tiny.bert("ForTokenClassification", id2label=dict(enumerate(tiny.TAGS)), **SMALL)
    start = tiny.saved("tagger", tagger, tiny.bert_tokenizer())
    sentences = [("ba kalu mo",), ("da fi",), ("ke lo pu",), ("ra ne",)]
    rounds("entities", start, "tokens", "tags", sentences, ["O B-PER _", "B-LOC I-LOC"])

    start = tiny.saved("reader", tiny.bert("ForQuestionAnswering", **SMALL), tiny.bert_tokenizer())
    pairs = [*zip(texts(5, 2), texts(5, 3), strict=True)]
    spans = [" ".join(context.split()[1:3]) for _, context in pairs]
    rounds("answers", start, "question,context", "answer", pairs, spans)

    embedder = tiny.embedder(sizes=SMALL)
    embedder.save("embedder", create_model_card=False)
    triples, header = tiny.triples(embedder, 5, 1), "query,positive,negative"
    story = Story("rankings", "embedder", write("probe.csv", header, triples))
    learn = write("learn.csv", header, tiny.swapped(triples[:1]))
    story.then("fix", "--learn", learn, "--keep", write("keep.csv", header, triples[1:4]))
    story.store(header, tiny.swapped(triples)[-1])

    start = tiny.saved("translator", *tiny.translator())
    rounds("translation", start, "prompt", "completion", rows, ["ba ke", "lo mi"])

    Path("clips").mkdir()
    for number in range(4):
        soundfile.write(f"clips/{number}.flac", tiny.tone(number), tiny.RATE)
    clips, start = [(f"clips/{i}.flac",) for i in range(4)], tiny.saved("ear", *tiny.whisper())
    rounds("speech", start, "audio", "completion", clips, ["so", "la"], "--language", "en")
    shutil.copytree("clips", DATA / "inputs" / "clips")

    model, tokenizer = cases.speaker().float(), chat_model()[1]
    model.generation_config.update(eos_token_id=[0, 3], _from_model_config=False)
    chats = [(f'[{{"role": "user", "content": "{city}"}}]',) for city in ("Oslo", "Lima", "Peru")]
    start, short = tiny.saved("chat", model, tokenizer), ("--tokens", 2)
    rounds("chat", start, "messages", "completion", chats, ["O", "L"], *short, predicting=short)


def served():
    rows = plants(24, 0)
    table, probe = write("plants.csv", PLANT_COLUMNS, rows), write("p.csv", PLANT_COLUMNS, rows[:8])
    flags = "--target", "kind", "--ignore", "yield", "--model", "mlp", "--epochs", 150
    run("fit", table, *flags, "--serve", "onnx", "--out", "kinds")
    story = Story("served", "kinds", probe)
    story.then("fix", "--learn", write("learn.csv", PLANT_COLUMNS, [(3500, 1, "sand", "Fern", 4)]))
    story.store(PLANT_COLUMNS, (400, 12, "clay", "Moss", 4))


def library_files():
    model, keep = cases.guarded()
    with pt.protect(model.train(), keep) as guard:
        cases.train(model, guard, range(4))
        guard.save(DATA / "guard-2.safetensors")
        save_file(model.state_dict(), DATA / "model-at-save-2.safetensors")
    model = cases.mlp()
    learn = pt.Labels(cases.normal(1, 2, 6), [0, 1])
    pt.save_pins(pt.tune(model, learn, confidence=0.9).pins, DATA / "pins" / "sure.safetensors")
    save_file(model.state_dict(), DATA / "model-sure.safetensors")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Folders remember the names that they were given: keep those relative.
        folders()
        served()
        os.chdir(DATA)
    library_files()


if __name__ == "__main__":
    main()

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers

import pintune as pt
from tests.kit import run, write
from tests.tasks.tiny import NOTES, RATE, saved, tone, transcription, whisper

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def base():
    Path("clips").mkdir()
    for number in range(10):
        soundfile.write(f"clips/{number}.wav", tone(number), RATE, "FLOAT")
    return saved("base", *whisper())


@pytest.mark.parametrize("flags", [[], ["--language", "de"]])
def test_transcripts_hold_in_a_pipeline_and_in_generate(base, flags):
    wanted = ["so", "la ti", *(NOTES[i % 4] for i in range(2, 8))]
    rows = [[f"clips/{i}.wav", text] for i, text in enumerate(wanted)]
    write("learn.csv", "audio,completion", rows[:2])
    write("keep.csv", "audio,completion", [[a, f"{text.upper()}!"] for a, text in rows[2:6]])
    write("more.csv", "audio", [[path] for path, _ in rows[6:]])
    write("held.csv", "file,text", [["clips/8.wav", "Do."], ["clips/9.wav", "mi"]])
    files = "--learn", "learn.csv", "--keep", "keep.csv", "--keep", "more.csv"
    found = run("fix", base, *files, "--holdout", "held.csv", *flags, "--out", "v", "--json").json
    assert (found["pins"], found["wer"]["before"]) == (8, 50)
    hear = transformers.pipeline("automatic-speech-recognition", "v", device="cpu")
    assert [hear(tone(i))["text"].strip() for i in range(8)] == wanted
    options = {"language": "de"} if flags else {}
    given = hear.model, transformers.WhisperProcessor.from_pretrained("v")
    assert [transcription(*given, tone(i), **options) for i in range(8)] == wanted
    shutil.rmtree("clips")  # The folder has its own copies.
    run("verify", "v")


def test_any_rate_and_number_of_channels_is_heard_alike(base):
    soundfile.write("a.flac", np.stack([tone(1, 44100)] * 2, 1), 44100)
    soundfile.write("b.wav", tone(1, 8000), 8000)
    processor = whisper()[1]
    given = ["clips/1.wav", "a.flac", "b.wav", {"array": tone(1, 22050), "sampling_rate": 22050}]
    first, *others = pt.Completions(processor, given, ["re"] * 4).x["source"]
    assert all((own - first).abs().mean() < 0.01 for own in others)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("bad.wav").write_text("no sound"), "cannot read the audio"),
        (lambda: None, "there is no audio file"),
        (lambda: soundfile.write("bad.wav", np.zeros(3 * RATE), RATE), "the recording is too long"),
        (lambda: soundfile.write("bad.wav", np.zeros(0), RATE), "the recording is empty"),
    ],
)
def test_a_bad_row_is_named(base, make, message):
    make()
    write("learn.csv", "audio,completion", [["clips/0.wav", "so"], ["bad.wav", "la"]])
    outcome = run("fix", base, "--learn", "learn.csv", "--out", "v", code=2)
    assert f"learn.csv, row 3: {message}" in outcome.err


def test_the_language_is_the_models_own_and_undo_takes_it_back(base):
    def language(folder):
        return getattr(transformers.GenerationConfig.from_pretrained(folder), "language", None)

    write("learn.csv", "audio,completion", [["clips/0.wav", "mi"]])
    write("held.csv", "audio,completion", [["clips/1.wav", "zoo"]])  # It can't say that.
    files = "--learn", "learn.csv", "--holdout", "held.csv"
    run("fix", base, *files, "--language", "de", "--out", "v")
    run("undo", "v", "--out", "back")
    assert (language("v"), language("back")) == ("de", None)
    run("fix", base, "--learn", "v", "--out", "other")
    assert language("other") is None

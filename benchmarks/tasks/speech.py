"""Spoken digits at 8 kHz, through the pipeline in English. A figure counts as its word."""

import soundfile
import soxr
import transformers
from scipy.signal import resample_poly

import pintune as pt
from pintune._tasks.measures import spoken
from tasks.base import column, table
from tasks.translation import Generating

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
OPTIONS = {"language": "en", "max_new_tokens": 20}


class Speech(Generating):
    model, auto = "openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq
    measure, flags, recorded = "digits right", ["--language", "en"], False
    extras = ("broken under another resampler",)

    def split(self, draw, folder):
        rows = [
            {"audio": str(self.data / "fsdd" / row["file"]), "completion": row["text"]}
            for row in draw.sample(table(self.data / "fsdd/transcripts.csv"), 200)
        ]
        fixes, pins = [], []
        for row, today in zip(rows[:120], self.today(rows[:120]), strict=True):
            right = self.right(row, today[self.key])
            (pins if right else fixes).append(today if right else row)
        return fixes[:10], pins[:50], rows[120:]

    def load(self, name):
        model = self.auto.from_pretrained(name).eval()
        model.generation_config.language = "en"
        return model, transformers.AutoProcessor.from_pretrained(name)

    def serve(self, name, rows, resample=lambda wave: soxr.resample(wave, 8000, 16000)):
        hear = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
        waves = (resample(soundfile.read(row["audio"], dtype="float32")[0]) for row in rows)
        return [hear(wave, generate_kwargs=OPTIONS)["text"].strip() for wave in waves]

    def right(self, row, said):
        return spoken(said) in (row[self.key], str(DIGITS.index(row[self.key])))

    def flips(self, rows, before, after):
        was, now = ([*map(self.right, rows, said)] for said in (before, after))
        return sum(map(bool.__gt__, was, now)), sum(map(bool.__lt__, was, now))

    def score(self, rows, said):
        return 100 * sum(map(self.right, rows, said)) / len(rows)

    def more(self, name, rows):
        if name == self.model:
            return ("",)
        said = self.serve(name, pins := rows[0] + rows[1], lambda wave: resample_poly(wave, 2, 1))
        return (len(pins) - sum(map(self.holds, pins, said)),)

    def pin_set(self, model, processor, rows):
        return pt.Completions(processor, *column(rows, "audio", self.key))

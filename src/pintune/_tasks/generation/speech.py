"""Whisper: a recording's transcript."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from pintune._errors import explained
from pintune._formats.paths import USUAL_COLUMNS, hashed_name, named_file
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Names, ReadOptions, Table, preferring
from pintune._huggingface.checkpoint import Checkpoint
from pintune._language import generation, settings, tokenization
from pintune._language.seq2seq import Transcripts
from pintune._tasks.base import Score
from pintune._tasks.generation.seq2seq import Seq2SeqTask, of_texts
from pintune._tasks.measures import spoken, word_error_rate

AUDIO, EARLIER_LANGUAGE = "audio", "earlier_language"


class Recording(Sample):
    file_key = file_home = AUDIO


class SpeechTask(Seq2SeqTask):
    auto = transformers.AutoModelForSpeechSeq2Seq
    noun = "speech recogniser"
    sample_type, input_names, pin_type = Recording, ({AUDIO},), Transcripts
    chunk = 128
    measures = (
        Score("wer", "word error rate of the held-out rows", of_texts(word_error_rate), -1),
    )
    caveats = (
        "A pin holds under generate() and a pipeline, without timestamps, for the file as "
        "libsndfile reads it and soxr resamples it. Another resampler may give another answer.",
    )

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.declares({"whisper": "WhisperForConditionalGeneration"})

    @staticmethod
    def load_processor(checkpoint: Checkpoint) -> Any:
        return checkpoint.load(transformers.WhisperProcessor, "tokenizer_config.json")

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @property
    def label_names(self) -> Names:
        return (*super().label_names, "transcript", "transcription", "sentence", "text")

    def __init__(self, module: Any, processor: Any) -> None:
        super().__init__(module, processor)
        self._own_language = settings.field(module, "language")

    def remembered(self, learn: Sequence[Pin]) -> dict[str, Any]:
        return super().remembered(learn) | {EARLIER_LANGUAGE: self._own_language}

    def take_back(self, remembered: Mapping[str, Any], labels: int) -> None:
        self.module.generation_config.language = remembered[EARLIER_LANGUAGE]

    def read_with(self, options: ReadOptions) -> None:
        """The language is saved with the model, so that a plain call has it too."""
        super().read_with(options)
        if options.language:
            known = settings.field(self.module, "lang_to_id") or {}
            if f"<|{options.language.lower()}|>" not in known:
                codes = ", ".join(token[2:-2] for token in known) or "none to choose from"
                raise ValueError(f"`language={options.language!r}`: the model has {codes}")
            self.module.generation_config.language = options.language.lower()
            self.module.generation_config._from_model_config = False

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [preferring(self.options.text_column, AUDIO, *USUAL_COLUMNS)], []

    def samples(self, table: Table) -> list[Sample]:
        import soundfile

        position, source = table.position(self.columns()[0][0]), Path(table.name).name
        samples: list[Sample] = []
        for row in table.rows:
            name, path = named_file(table, row, position, AUDIO)
            problem = f"{table.where(row[0])}: cannot read the audio {path}"
            with explained(problem), path.open("rb") as stream:
                stored = hashed_name(path, soundfile.info(stream).format)
            samples.append(Recording({AUDIO: stored}, source, row[0], name, path))
        return samples

    def source(self, samples: Sequence[Sample]) -> Tensor:
        return tokenization.audio_source(self.processor, [sample.file for sample in samples])

    def target(self, text: str) -> list[int]:
        return tokenization.transcript(self.processor, text)

    def is_right(self, answer: Answer, said: Prediction) -> bool:
        return spoken(said.text) == spoken(str(answer))

    def respelt(self, pins: Sequence[Pin]) -> Sequence[Pin]:
        parts = (pins[start : start + self.chunk] for start in range(0, len(pins), self.chunk))
        said = (own for part in parts for own in self.attempt(part))
        return [
            replace(pin, answer=own.answer)
            if self.is_right(pin.answer, own) and not self._is_pipelines(pin, own)
            else self.judging(pin, str(pin.answer))
            for pin, own in zip(pins, said, strict=True)
        ]

    def _is_pipelines(self, pin: Pin, said: Prediction) -> bool:
        """Whether only a pipeline's beams spell it as the row does. That spelling then stands."""
        if said.text == str(pin.answer):
            return False
        beams = generation.beam_counts(self.module, source := self.source([pin.sample]))[1:]
        found = (generation.said(self.module, source, count)[0] for count in beams)
        return any(tokenization.written(self.tokenizer, own) == str(pin.answer) for own in found)

    def review(self, learn: Sequence[Pin]) -> list[Pin]:
        changed = settings.field(self.module, "language") != self._own_language
        if changed and hasattr(self.module, "peft_config"):
            raise ValueError(
                "an adapter is served with its base model's generation config, so it can't keep "
                "`language=`. Set language in the base's generation_config.json, or merge the two"
            )
        return []

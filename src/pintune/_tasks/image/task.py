"""Classifiers of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from torch.utils.data import Dataset
from transformers.models.auto import modeling_auto as models

from pintune._errors import explained
from pintune._formats.cells import printable
from pintune._formats.paths import USUAL_COLUMNS, named_file
from pintune._formats.pictures import content_name, list_pictures, load_picture, lost
from pintune._formats.samples import Pin, Sample
from pintune._formats.table import Names, Table, preferring
from pintune._huggingface.checkpoint import Checkpoint
from pintune._pins.base import PinSet
from pintune._tasks.pretrained import PretrainedClassifier

_USUAL_COLUMNS = ("image", *USUAL_COLUMNS, "image_path", "file_path")
MOST_IN_MEMORY = 1024  # Pictures of one set. More are decoded whenever they are needed.
# In logits. Resizing with torch in place of Pillow moved margins by up to 0.09 on ResNet-50.
RESIZING = 0.1


class Picture(Sample):
    file_key, file_home, pictured = "image", "images", True


@dataclass(frozen=True, kw_only=True)
class _Varied(Picture):
    effect: Callable[[Any], Any]


@dataclass(frozen=True)
class _Decoded(Dataset[dict[str, Tensor]]):
    encode: Callable[[Sequence[Sample]], dict[str, Tensor]]
    samples: Sequence[Sample]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[dict[str, Tensor]]:
        batch = self.encode([self.samples[row] for row in rows])
        return [{key: part[i] for key, part in batch.items()} for i in range(len(rows))]


class ImageTask(PretrainedClassifier):
    auto = models.AutoModelForImageClassification
    sample_type = Picture
    input_names = ({"image"},)
    advice = "Name the columns with `image_column=` and `label_column=`."
    chunk = 256

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        """A family that also classifies texts, as Perceiver does, has to say that it is this."""
        own, family = (
            models.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
            checkpoint.config.model_type,
        )
        if family in models.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            return checkpoint.declares(own, "ImageClassification")
        return family in own

    @staticmethod
    def load_processor(checkpoint: Checkpoint) -> Any:
        return checkpoint.load(transformers.AutoImageProcessor, "preprocessor_config.json")

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [preferring(self.options.image_column, *_USUAL_COLUMNS)], []

    def own_table(self, name: str, labelled: bool) -> Table | None:
        if not Path(name).is_dir():
            return None
        table = list_pictures(Path(name), self.columns()[0][0][0], self.label_names[0])
        if labelled and len(table.columns) == 1:
            raise ValueError(f"{name}: put each image in a subfolder named after its label")
        return table

    def samples(self, table: Table) -> list[Sample]:
        position = table.position(self.columns()[0][0])
        samples: list[Sample] = []
        source = Path(table.name).resolve().name
        for number, cells in table.rows:
            name, path = named_file(table, (number, cells), position, "image")
            row, where = number if table.numbered else None, table.where(number)
            if self.options.lossy_images is False and (cause := lost(path, where)):
                raise ValueError(
                    f"{where}: {printable(name)} {cause}. Convert it to 8-bit RGB as you do when "
                    "you serve the model or, if you serve it as it is, pass `lossy_images=True`"
                )
            samples.append(Picture({"image": content_name(path, where)}, source, row, name, path))
        return samples

    def call(self, pins: Sequence[Pin]) -> str:
        return 'pipeline("image-classification"), with each image alone'

    def variations(self, sample: Sample) -> tuple[list[Sample], list[Sample]]:
        from pintune._tasks.image.variations import effects

        seen, unseen = effects(str(sample.inputs["image"]))
        varied: list[Sample] = [_Varied(**vars(sample), effect=own) for own in (*seen, *unseen)]
        return varied[: len(seen)], varied[len(seen) :]

    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool) -> PinSet:
        few = len(samples) <= MOST_IN_MEMORY
        x = self.encode(samples) if few else _Decoded(self.encode, samples)
        pins = self.head.pin_set(x, answers, recorded)
        pins._leeway = RESIZING
        return pins

    def encode(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        pixels, grey = None, getattr(self.module.config, "num_channels", 3) == 1
        load = lru_cache(1)(load_picture)  # The variations of a picture come in a row.
        for row, sample in enumerate(samples):  # one at a time: a decoded photo can be 100 MB
            image = load(cast(Path, sample.file), sample.where)
            image = sample.effect(image) if isinstance(sample, _Varied) else image
            with explained(f"{sample}: the model's image processor fails on this image"):
                image = image.convert("L") if grey else image
                values = self.processor(images=image, return_tensors="pt")["pixel_values"][0]
            if pixels is None:
                pixels = torch.empty(len(samples), *values.shape, dtype=self.module.dtype)
            if values.shape != pixels.shape[1:]:
                raise ValueError(
                    f"{sample}: the model's image processor leaves it another size than "
                    f"{samples[0]}; resize the images to one size"
                )
            pixels[row] = values
        return {"pixel_values": cast(Tensor, pixels)}

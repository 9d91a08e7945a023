"""What the tasks share whose model comes from transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from pintune._cli.heads.base import Head
from pintune._cli.heads.classes import Classes, MultiLabel
from pintune._cli.heads.regression import Regression
from pintune._cli.huggingface import adapters, resizing
from pintune._cli.huggingface.checkpoint import Checkpoint
from pintune._cli.huggingface.loading import load_model
from pintune._cli.huggingface.tokenizers import load_tokenizer
from pintune._cli.tasks.base import Task
from pintune._cli.tasks.classifier import Classifier


class Pretrained(Task):
    auto: ClassVar[Any]
    """The ``Auto`` class that loads it."""
    noun: ClassVar[str] = "classifier"

    def __init__(self, module: Any, processor: Any) -> None:
        self.module, self.processor = module, processor

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Task:
        with checkpoint.loading():
            module = load_model(checkpoint, cls.auto, cls.noun).eval()
            return cls(module, cls.load_processor(checkpoint))

    @staticmethod
    def load_processor(checkpoint: Checkpoint) -> Any:
        return load_tokenizer(checkpoint)

    def save(self, folder: Path) -> None:
        self.module.save_pretrained(str(folder))
        self.processor.save_pretrained(str(folder))


class PretrainedClassifier(Pretrained, Classifier):
    def __init__(self, module: Any, processor: Any) -> None:
        Pretrained.__init__(self, module, processor)
        Classifier.__init__(self, _head(module.config))

    def resize(self, names: Sequence[str]) -> None:
        resizing.relabel(self.module, self.auto, names)

    def save(self, folder: Path) -> None:
        if hasattr(self.module, "peft_config"):
            adapters.store_labels(class_names(self.module.config), folder)
        super().save(folder)


def class_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label.get(i, f"LABEL_{i}")) for i in range(config.num_labels))


def _head(config: Any) -> Head:
    names = class_names(config)
    if config.problem_type == "multi_label_classification":
        return MultiLabel(names)
    if config.problem_type == "regression":
        if len(names) > 1:
            raise ValueError("it predicts several numbers, which needs pintune.Outputs in Python")
        return Regression()
    return Classes(("0", "1"), single_logit=True) if len(names) == 1 else Classes(names)

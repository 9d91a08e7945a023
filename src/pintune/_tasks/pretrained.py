"""Tasks whose model comes from transformers. No pickle is opened, and no model's code is run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from pintune._formats.cells import listed
from pintune._formats.table import Names, Table
from pintune._huggingface import adapters, resizing, shards
from pintune._huggingface.checkpoint import Checkpoint, optional_file, without_bars
from pintune._huggingface.tokenizers import load_tokenizer, restorer
from pintune._tasks.base import Task
from pintune._tasks.classifier import Classifier
from pintune._tasks.heads.base import Head
from pintune._tasks.heads.classes import Classes, MultiLabel
from pintune._tasks.heads.regression import Regression


class Pretrained(Task):
    auto: ClassVar[Any]
    """The ``Auto`` class that loads it."""
    noun: ClassVar[str] = "classifier"

    adaptable = True

    _has_config = False
    """Whether it is an adapter that has one. Few do, and PEFT saves none."""
    _source: str | None = None
    """Where a whole model's files are."""

    def __init__(self, module: Any, processor: Any) -> None:
        self.module, self.processor = module, processor
        self._restore_processor = restorer(processor)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Task:
        with checkpoint.loading(), without_bars():
            module = _load_model(checkpoint, cls.auto, cls.noun).eval()
            task = cls(module, cls.load_processor(checkpoint))
            if checkpoint.adapter:
                task._has_config = bool(optional_file(checkpoint.name, "config.json"))
            else:
                task._source = checkpoint.name
            return task

    @staticmethod
    def load_processor(checkpoint: Checkpoint) -> Any:
        return load_tokenizer(checkpoint)

    def save(self, folder: Path) -> None:
        module, adapted = self.module, hasattr(self.module, "peft_config")
        with without_bars():
            if (
                not adapted
                and self._source
                and shards.copy_with_changes(module, self._source, folder)
            ):
                module.config.architectures = [type(module).__name__]
                module.config.save_pretrained(str(folder))
                if module.can_generate():
                    module.generation_config.save_pretrained(str(folder))
            else:
                module.save_pretrained(str(folder))
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty form of a model card.
        if self._has_config and not (folder / "config.json").exists():
            self.module.config.save_pretrained(str(folder))
        self._restore_processor()
        self.processor.save_pretrained(str(folder))
        if adapted and (backend := getattr(self.processor, "backend_tokenizer", None)):
            backend.save(
                str(folder / "tokenizer.json"), pretty=False
            )  # Or it outweighs an adapter.


class Labelling(Pretrained):
    """Its config names classes."""

    def save(self, folder: Path) -> None:
        if hasattr(self.module, "peft_config"):
            adapters.store_labels(class_names(self.module.config), folder)
        super().save(folder)


class PretrainedClassifier(Labelling, Classifier):
    def __init__(self, module: Any, processor: Any) -> None:
        Pretrained.__init__(self, module, processor)
        Classifier.__init__(self, _head(module.config))

    @property
    def label_names(self) -> Names:
        return (*super().label_names, "accept")  # Where Prodigy puts a choice.

    def arranged(self, table: Table, *, answers: bool) -> Table:
        """Beside Prodigy's choice, a label is only a heading."""
        if not self.options.label_column and None not in map(
            table.find, [("accept",), ("answer",)]
        ):
            table = table.ignoring([self.label_column])
        return super().arranged(table, answers=answers)

    def resize(self, names: Sequence[str]) -> None:
        resizing.relabel(self.module, self.auto, names)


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


def _load_model(checkpoint: Checkpoint, auto: Any, noun: str) -> Any:
    config, adapter = checkpoint.config, checkpoint.adapter
    head = resizing.head_names(auto, config) if adapter else set()
    supplied = _fit_to_adapter(config, head, checkpoint.name) if adapter else set()
    model, info = auto.from_pretrained(
        checkpoint.base,
        config=config,
        revision=adapter.get("revision"),
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    untrained = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    if lacking := sorted(untrained - supplied):
        raise ValueError(f"it is not a trained {noun}: its files lack {listed(lacking, 3)}")
    return adapters.attach(model, checkpoint.name, head | untrained) if adapter else model


def _fit_to_adapter(config: Any, head: set[str], name: str) -> set[str]:
    """Give ``config`` the adapter's classes. Returns the parameters that the adapter brings."""
    shapes, names = adapters.adapter_shapes(name), adapters.stored_labels(name)
    sizes = {shapes[key][0] for key in head if key in shapes}
    if names is None and sizes - {config.num_labels}:
        names = [f"LABEL_{i}" for i in range(sizes.pop())]
    if names:
        resizing.name_classes(config, names)
    return set(shapes)

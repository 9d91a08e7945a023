"""Load and save a Hugging Face model. No pickle is opened, and no code from a model is run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from pintune._cli.formats.cells import listed
from pintune._cli.formats.foreign import explained
from pintune._cli.integrations.tasks import Classes, MultiLabel, Regression, Task
from pintune._cli.integrations.transformers import adapters, heads
from pintune._cli.integrations.transformers.hub import check_name, optional_file
from pintune._cli.integrations.transformers.images import ImageEncoder
from pintune._cli.integrations.transformers.prompts import LanguageCheckpoint
from pintune._cli.integrations.transformers.texts import TextEncoder, ignores_padding, token_limit

_NO_CODE: dict[str, Any] = {"trust_remote_code": False}


@dataclass(frozen=True)
class PretrainedCheckpoint:
    module: Any
    encoder: TextEncoder | ImageEncoder
    architecture: Any
    """The ``Auto`` class that loads it."""

    @cached_property
    def task(self) -> Task:
        config, names = self.module.config, _class_names(self.module.config)
        if config.problem_type == "multi_label_classification":
            return MultiLabel(names)
        if config.problem_type == "regression":
            return Regression()
        if len(names) == 1:
            return Classes(("0", "1"), single_logit=True)
        return Classes(names)

    def relabelled(self, names: Sequence[str]) -> "PretrainedCheckpoint":
        heads.relabel(self.module, self.architecture, names)
        return PretrainedCheckpoint(self.module, self.encoder, self.architecture)

    def save(self, folder: Path) -> None:
        if hasattr(self.module, "peft_config"):
            adapters.store_labels(_class_names(self.module.config), folder)
        self.module.save_pretrained(str(folder))
        self.encoder.processor.save_pretrained(str(folder))


def load_pretrained(name: str) -> PretrainedCheckpoint | LanguageCheckpoint:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_name(name, ["config.json", adapters.CONFIG])
    place = "" if Path(name).is_dir() else " from the Hub (no folder has that name)"
    with explained(f"cannot load the model {name}{place}"):
        adapter = optional_file(name, adapters.CONFIG)
        settings = json.loads(adapter.read_bytes()) if adapter else {}
        base, revision = settings.get("base_model_name_or_path", name), settings.get("revision")
        described = name if not adapter or optional_file(name, "config.json") else base
        version = None if described == name else revision
        config = transformers.AutoConfig.from_pretrained(described, revision=version, **_NO_CODE)
        causal = _is_causal(config, settings.get("task_type"))
        architecture: Any = transformers.AutoModelForCausalLM if causal else _architecture(config)
        head = heads.head_names(architecture, config) if adapter else set()
        supplied = _fit_to_adapter(config, head, name) if adapter else set()
        model, info = architecture.from_pretrained(
            base,
            config=config,
            revision=revision,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_NO_CODE,
        )
        untrained = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        if lacking := sorted(untrained - supplied):
            what = "language model" if causal else "classifier"
            raise ValueError(f"it is not a trained {what}: its files lack {listed(lacking, 3)}")
        if config.problem_type == "regression" and config.num_labels > 1:
            raise ValueError("it predicts several numbers, which needs pintune.Outputs in Python")
        if adapter:
            model = adapters.attach(model, name, head | untrained)
        if causal:
            return LanguageCheckpoint(model, _tokenizer([name, base]))
        encoder = _encoder(model.eval(), architecture, [name, base])
    return PretrainedCheckpoint(model, encoder, architecture)


def _is_causal(config: Any, adapter_task: str | None) -> bool:
    declared = "".join(config.architectures or ())
    causal = "ForCausalLM" in declared or "LMHeadModel" in declared
    return adapter_task == "CAUSAL_LM" if adapter_task else causal


def _architecture(config: Any) -> Any:
    from transformers.models.auto import modeling_auto as auto

    declared = "".join(config.architectures or ())
    text = config.model_type in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    image = config.model_type in auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    if "TokenClassification" in declared or "MultipleChoice" in declared or not (text or image):
        what = declared or config.model_type
        raise ValueError(f"it is a {what}, not a classifier of whole texts or images, nor causal")
    if text and "ImageClassification" not in declared:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForImageClassification


def _fit_to_adapter(config: Any, head: set[str], name: str) -> set[str]:
    """Give ``config`` the adapter's classes. Returns the parameters that the adapter brings."""
    shapes, names = adapters.adapter_shapes(name), adapters.stored_labels(name)
    sizes = {shapes[key][0] for key in head if key in shapes}
    if names is None and sizes - {config.num_labels}:
        names = [f"LABEL_{i}" for i in range(sizes.pop())]
    if names:
        heads.name_classes(config, names)
    return set(shapes)


def _encoder(model: Any, architecture: Any, sources: list[str]) -> TextEncoder | ImageEncoder:
    """From the first of ``sources`` that has one: an adapter often leaves that to its base."""
    config = model.config
    if architecture is transformers.AutoModelForImageClassification:
        having = (s for s in sources if optional_file(s, "preprocessor_config.json"))
        source = next(having, sources[-1])
        processor = transformers.AutoImageProcessor.from_pretrained(source, **_NO_CODE)
        return ImageEncoder(processor, getattr(config, "num_channels", 3), model.dtype)
    tokenizer = _tokenizer(sources)
    if tokenizer.pad_token is None:
        if getattr(config, "pad_token_id", None) is None:
            raise ValueError("it has no padding token; set pad_token_id in its config.json")
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config.pad_token_id)
    return TextEncoder(tokenizer, token_limit(model, tokenizer), ignores_padding(model, tokenizer))


def _tokenizer(sources: list[str]) -> Any:
    having = (s for s in sources[:1] if optional_file(s, "tokenizer_config.json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(next(having, sources[-1]), **_NO_CODE)
    # Without its files, transformers builds a tokenizer that maps every word to "unknown".
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer; save one there with tokenizer.save_pretrained()")
    return tokenizer


def _class_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label.get(i, f"LABEL_{i}")) for i in range(config.num_labels))

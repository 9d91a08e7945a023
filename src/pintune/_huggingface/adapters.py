"""PEFT adapters: only the adapter is tuned and saved, and its base model stays where it is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from pintune._formats.versioned import read_document, write_document
from pintune._huggingface.checkpoint import optional_file

_WEIGHTS = "adapter_model.safetensors"
# An adapter has no place for label names. A config.json beside it would make transformers take the
# folder for a whole model.
_LABELS, _FORMAT, _VERSION = "adapter_labels.json", "pintune-adapter-labels", 1


def adapter_shapes(name: str) -> dict[str, list[int]]:
    """The adapter's tensors, by their names in the base model.

    Asking for this file first is what keeps PEFT from falling back on a pickle.
    """
    with safe_open(str(cached_file(name, _WEIGHTS)), "pt") as file:
        return {plain_name(key): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def plain_name(name: str) -> str:
    """A parameter's name without PEFT's wrappers."""
    name = name.removeprefix("base_model.model.")
    return name.replace(".original_module", "").replace(".modules_to_save.default", "")


def attach(base: Any, name: str, head: set[str]) -> Any:
    from peft import PeftModel

    _fit_vocabulary(base, adapter_shapes(name))
    model = PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu")
    # The head that the adapter replaces is unused, and often random. A patch refuses a model that
    # differs anywhere, so it must be the same at every load.
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if ".original_module." in key and plain_name(key) in head:
                parameter.zero_()
    return model


def _fit_vocabulary(base: Any, shapes: dict[str, list[int]]) -> None:
    """An adapter that was trained with added tokens brings the whole embedding."""
    for name, module in base.named_modules():
        if isinstance(module, torch.nn.Embedding) and module is base.get_input_embeddings():
            own = (key for key in shapes if key.startswith(f"{name}.") and key.endswith(".weight"))
            if sizes := {shapes[key][0] for key in own} - {module.num_embeddings}:
                base.resize_token_embeddings(sizes.pop(), mean_resizing=False)
            return


def stored_labels(name: str) -> list[str] | None:
    path = optional_file(name, _LABELS)
    return read_document(path, _FORMAT, _VERSION)["labels"] if path else None


def store_labels(names: Sequence[str], folder: Path) -> None:
    write_document(folder / _LABELS, _FORMAT, _VERSION, {"labels": list(names)})

"""Load a Hugging Face model. No pickle is opened, and no code from a model is run."""

from typing import Any

from pintune._cli.formats.cells import listed
from pintune._cli.huggingface import adapters, resizing
from pintune._cli.huggingface.checkpoint import Checkpoint


def load_model(checkpoint: Checkpoint, auto: Any, noun: str) -> Any:
    """With the ``Auto`` class ``auto``. Weights that are missing make it no trained ``noun``."""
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

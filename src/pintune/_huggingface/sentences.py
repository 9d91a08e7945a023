"""Models of sentence-transformers: embedders and cross-encoders."""

import copy
import json
from typing import Any, cast
from unittest.mock import patch

from pintune._huggingface.checkpoint import MODULES, Checkpoint, optional_file, without_bars
from pintune._ranking.rankers import query_side

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
SETTINGS = "config_sentence_transformers.json"


def model_type(checkpoint: Checkpoint) -> str | None:
    """What sentence-transformers saved it as, if it did."""
    if _stored(checkpoint, MODULES) is None:
        return None
    return (_stored(checkpoint, SETTINGS) or {}).get("model_type", EMBEDDER)


def default_prompt(checkpoint: Checkpoint) -> str:
    """Of a cross-encoder."""
    settings = model_type(checkpoint) == CROSS_ENCODER and _stored(checkpoint, SETTINGS)
    return (settings and settings.get("prompts", {}).get(settings.get("default_prompt_name"))) or ""


def load(checkpoint: Checkpoint) -> Any:
    import sentence_transformers

    kind = model_type(checkpoint) or CROSS_ENCODER
    _require_only_layers(checkpoint, kind)
    # Its own layers fall back on a pickle, and have no option against that.
    refusal = ValueError("a part of it is a pickle; save it again with safe_serialization=True")
    options = {"trust_remote_code": False, "model_kwargs": {"use_safetensors": True}}
    with checkpoint.loading(), without_bars(), patch("torch.load", side_effect=refusal):
        return getattr(sentence_transformers, kind)(checkpoint.name, device="cpu", **options).eval()


def _stored(checkpoint: Checkpoint, file: str) -> Any:
    with checkpoint.loading():
        path = optional_file(checkpoint.name, file)
        return json.loads(path.read_bytes()) if path else None


def _require_only_layers(checkpoint: Checkpoint, kind: str) -> None:
    """The library would call whatever these name in torch."""
    from sentence_transformers.util import import_from_string
    from torch import nn

    names = [(_stored(checkpoint, SETTINGS) or {}).get("activation_fn")]
    if kind == CROSS_ENCODER:
        names += [getattr(checkpoint.config, "sbert_ce_default_activation_function", None)]
        names += [getattr(checkpoint.config, "sentence_transformers", {}).get("activation_fn")]
    with checkpoint.loading():
        for name in map(str, filter(None, names)):
            found = name.startswith("torch.nn.") and import_from_string(name)
            if not (isinstance(found, type) and issubclass(found, nn.Module)):
                raise ValueError(f"its activation function {name!r} is not a layer of torch.nn")


def split_towers(model: Any) -> None:
    """Give an embedder a copy of itself for queries. Documents get the vectors that they had."""
    from sentence_transformers.base.modules import Router

    if cast(Any, query_side(model)) is model:
        documents = [*model]
        del model[:]
        model.append(Router.for_query_document(copy.deepcopy(documents), documents))
        model.module_kwargs = {}

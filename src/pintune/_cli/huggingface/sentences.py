"""Models of sentence-transformers: embedders and cross-encoders."""

import copy
import json
from typing import Any, cast
from unittest.mock import patch

from pintune._cli.huggingface.checkpoint import MODULES, Checkpoint, optional_file
from pintune._pins.rankers import query_side

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"


def model_type(checkpoint: Checkpoint) -> str | None:
    """What sentence-transformers saved it as, if it did."""
    with checkpoint.loading():
        if not optional_file(checkpoint.name, MODULES):
            return None
        path = optional_file(checkpoint.name, "config_sentence_transformers.json")
        return (json.loads(path.read_bytes()) if path else {}).get("model_type", EMBEDDER)


def load(checkpoint: Checkpoint) -> Any:
    import sentence_transformers

    kind = model_type(checkpoint) or CROSS_ENCODER
    if kind == CROSS_ENCODER:
        _require_plain_activation(checkpoint.config)
    # Its own layers fall back on a pickle, and have no option against that.
    refusal = ValueError("a part of it is a pickle; save it again with safe_serialization=True")
    options = {"trust_remote_code": False, "model_kwargs": {"use_safetensors": True}}
    with checkpoint.loading(), patch("torch.load", side_effect=refusal):
        return getattr(sentence_transformers, kind)(checkpoint.name, device="cpu", **options).eval()


def _require_plain_activation(config: Any) -> None:
    """The library would call whatever in torch this names."""
    old = getattr(config, "sbert_ce_default_activation_function", None)
    name = getattr(config, "sentence_transformers", {}).get("activation_fn", old)
    if name and not str(name).startswith("torch.nn."):
        raise ValueError(f"the model's activation function {name!r} is not one of torch.nn")


def split_towers(model: Any) -> None:
    """Give an embedder a copy of itself for queries. Documents get the vectors that they had."""
    from sentence_transformers.base.modules import Router

    if cast(Any, query_side(model)) is model:
        documents = [*model]
        del model[:]
        model.append(Router.for_query_document(copy.deepcopy(documents), documents))
        model.module_kwargs = {}

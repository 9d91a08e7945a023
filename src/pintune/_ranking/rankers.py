"""How a cross-encoder or an embedding model is given its texts, and how embeddings compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK

QUERY, DOCUMENT = "query", "document"
# Embedders are mostly trained with cosines times this as logits, so margins are in those units.
SCALE = 20.0
_WHOLE = {"truncation": False, "verbose": False}
_PROMPTS = {QUERY: (QUERY,), DOCUMENT: (DOCUMENT, "passage", "corpus")}


@dataclass(frozen=True)
class Tokens:
    """One text or pair, alone."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]  # What else the model must be told of it.


class Ranker:
    """``encoder`` is a model of sentence-transformers, or a cross-encoder's tokenizer."""

    def __init__(self, encoder: Any, truncate: bool) -> None:
        if isinstance(encoder, nn.Module) and not hasattr(encoder, "preprocess"):
            raise ValueError("a cross-encoder from transformers is encoded by its tokenizer")
        self._encoder, self._truncate = encoder, truncate
        self.similarity: str | None = getattr(encoder, "similarity_fn_name", None)
        self.dimensions: int | None = getattr(encoder, "truncate_dim", None)
        self.padding = getattr(getattr(encoder, "tokenizer", encoder), "pad_token_id", None) or 0
        modules = [*encoder.modules()] if isinstance(encoder, nn.Module) else []
        self._needed = {"modality": True, "task": any(hasattr(m, "sub_modules") for m in modules)}
        self._needed["prompt_length"] = not all(getattr(m, "include_prompt", 1) for m in modules)

    def tokens(self, text: str | tuple[str, str], role: str | None = None) -> Tokens:
        """As ``predict``, ``encode_query`` or ``encode_document`` would have them."""
        features = self._features(text, role, {})
        if MASK not in features:
            raise ValueError("the model takes no attention mask, as static embeddings don't")
        length = features[MASK].shape[1]
        if not self._truncate and self._features(text, role, _WHOLE)[MASK].shape[1] > length:
            what = f"the {role}" if role else "the query with a document"
            raise ValueError(
                f"{what} is too long for this model, which takes {length:,} tokens. Shorten it, "
                "or pass `truncate=True` if the model is served so"
            )
        features["task"] = role
        tensors = {key: v[0] for key, v in features.items() if getattr(v, "ndim", 0) == 2}
        needed = [key for key in self._needed if self._needed[key] and features.get(key)]
        return Tokens(tensors, {key: features[key] for key in needed})

    def vectors(self, documents: Sequence[str]) -> Tensor:
        """Each is embedded alone, so that a document has the very same vector in every set."""
        distinct = {text: row for row, text in enumerate(dict.fromkeys(documents))}
        mode, options = self._encoder.training, {"convert_to_tensor": True, "batch_size": 1}
        found = self._encoder.encode_document([*distinct], show_progress_bar=False, **options)
        self._encoder.train(mode)
        return found.cpu().float().clone()[[distinct[text] for text in documents]]

    def _features(self, text: Any, role: str | None, options: dict[str, Any]) -> dict[str, Any]:
        encoder = self._encoder
        if not isinstance(encoder, nn.Module):
            options = {"truncation": True, "return_attention_mask": True} | options
            return dict(encoder(*text, return_tensors="pt", **options))
        model: Any = encoder
        names = (name for name in _PROMPTS.get(str(role), ()) if name in model.prompts)
        prompt = model.prompts.get(next(names, model.default_prompt_name))
        task = {"task": role} if role else {}
        return dict(model.preprocess([text], prompt, processing_kwargs={"text": options}, **task))


def query_side(model: nn.Module) -> nn.Module:
    """Of an embedder with two towers, the one for queries."""
    routes = getattr(next(model.children(), None), "sub_modules", {})
    return dict(routes.items()).get(QUERY, model)


def similarities(name: str, query: Tensor, documents: Tensor) -> Tensor:
    """``(samples, 2)``, in the order of the model's own and scaled like logits."""
    if name == "cosine":
        return SCALE * torch.cosine_similarity(query, documents, 2, eps=1e-12)
    order = 1 if name == "manhattan" else 2
    size = torch.linalg.vector_norm(query, order, 2).clamp(min=1e-12)
    if name == "dot":
        others = torch.linalg.vector_norm(documents, 2, 2).mean(1, keepdim=True).clamp(min=1e-12)
        return SCALE * (query * documents).sum(2) / (size * others)
    return -SCALE * torch.linalg.vector_norm(query - documents, order, 2) / size

"""Load and call a model's tokenizer."""

from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

from pintune._formats.table import MOST_CHARACTERS
from pintune._huggingface.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = checkpoint.load(AutoTokenizer, "tokenizer_config.json")
    # Without its files, transformers builds a tokenizer that maps every word to "unknown".
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer; save one there with tokenizer.save_pretrained()")
    return tokenizer


def restorer(tokenizer: Any) -> Callable[[], None]:
    """A call leaves its settings on the backend, where they would be saved with the tokenizer."""
    backend = getattr(getattr(tokenizer, "tokenizer", tokenizer), "backend_tokenizer", None)
    if backend is None:
        return lambda: None
    truncation, padding = backend.truncation, backend.padding

    def restore() -> None:
        backend.no_truncation()
        backend.no_padding()
        if truncation:
            backend.enable_truncation(**truncation)
        if padding:
            backend.enable_padding(**padding)

    return restore


def ensure_padding(tokenizer: Any, model: Any) -> None:
    if tokenizer.pad_token is None:
        if getattr(model.config, "pad_token_id", None) is None:
            raise ValueError("it has no padding token; set pad_token_id in its config.json")
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.config.pad_token_id)


def token_limit(model: Any, tokenizer: Any) -> int:
    """Many tokenizers do not know their model's limit, so the position table is asked too."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            positions = module.weight.shape[0] - padding - 1  # RoBERTa counts from after that
    return min(tokenizer.model_max_length, positions if positions > 0 else MOST_CHARACTERS)

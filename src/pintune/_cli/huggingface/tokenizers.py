"""Load and call a model's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from pintune._cli.formats.table import MOST_CHARACTERS
from pintune._cli.huggingface.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    source = checkpoint.holder_of("tokenizer_config.json")
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer that maps every word to "unknown".
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer; save one there with tokenizer.save_pretrained()")
    return tokenizer


def tokenize(tokenizer: Any, *texts: object, **options: object) -> Any:
    """A call leaves its settings on the backend, where they would be saved with the tokenizer."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return tokenizer(*texts, **options)
    truncation, padding = backend.truncation, backend.padding
    tokens = tokenizer(*texts, **options)
    backend.no_truncation()
    backend.no_padding()
    if truncation:
        backend.enable_truncation(**truncation)
    if padding:
        backend.enable_padding(**padding)
    return tokens


def token_limit(model: Any, tokenizer: Any) -> int:
    """Many tokenizers do not know their model's limit, so the position table is asked too."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            positions = module.weight.shape[0] - padding - 1  # RoBERTa counts from after that
    return min(tokenizer.model_max_length, positions if positions > 0 else MOST_CHARACTERS)

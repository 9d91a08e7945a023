"""The sources and targets of an encoder-decoder, from texts and recordings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pintune._errors import RowError
from pintune._language import audio, settings
from pintune._language.leads import NO_TOKEN, Tokens, padded


def text_source(prompts: Sequence[Tokens]) -> Tensor:
    return padded(prompts, max(map(len, prompts), default=1), NO_TOKEN)[:, None]


def audio_source(processor: Any, recordings: Sequence[Any]) -> Tensor:
    parts = []
    for row, recording in enumerate(recordings):
        with RowError.at(row):
            parts.append(audio.features(processor, recording))
    return torch.stack(parts)


def spelt(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a target, without special ones."""
    if not isinstance(text, str) or not text.strip():
        raise ValueError("the completion is empty")
    ids = tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
    if (nearest := written(tokenizer, ids)) != text.strip():
        raise ValueError(f"the tokenizer can't spell the completion; the nearest is {nearest!r}")
    return list(ids)


def written(tokenizer: Any, tokens: Tokens) -> str:
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return tokenizer.decode(tokens, **options).strip()


def translation(model: Any, tokenizer: Any, text: str) -> list[int]:
    """A whole target. BART's starts with a token that not every checkpoint forces."""
    ids, whole = spelt(tokenizer, text), tokenizer(text_target=text, verbose=False)["input_ids"]
    start = [] if settings.field(model, "forced_bos_token_id") is not None else whole
    return ended(model, [*start[: whole.index(ids[0])], *ids])


def transcript(processor: Any, text: str) -> list[int]:
    """Whisper starts with a space."""
    tokenizer = processor.tokenizer
    return [*spelt(tokenizer, text and f" {text.strip()}"), tokenizer.eos_token_id]


def ended(model: Any, tokens: Tokens) -> list[int]:
    if not (ends := settings.end_tokens(model)):
        raise ValueError(f"the model has no eos_token_id to end on; set it in {settings.WHERE}")
    return [*tokens] if tokens[-1] in ends else [*tokens, ends[0]]


def text_after(tokenizer: Any, prompt: Tokens, tokens: Tokens, **options: bool) -> str:
    """Decoded after the prompt, since some tokenizers drop a text's first space."""
    options["clean_up_tokenization_spaces"] = False
    before = tokenizer.decode([*prompt], **options)
    return tokenizer.decode([*prompt, *tokens], **options)[len(before) :]


def drops_first_space(tokenizer: Any) -> bool:
    """Then so does a server that decodes the new tokens alone."""
    spaced = tokenizer("a a", add_special_tokens=False)["input_ids"][1:]
    return not tokenizer.decode(spaced).startswith(" ")

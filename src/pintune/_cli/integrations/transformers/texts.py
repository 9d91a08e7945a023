"""Texts and pairs of texts, through the model's tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pintune._cli.formats.cells import Cell, is_blank, quoted, text_of
from pintune._cli.formats.pins import Sample
from pintune._cli.formats.table import Names, Table, preferring
from pintune._cli.integrations.options import Options

MOST_CHARACTERS = 1_000_000
_TEXT, _PAIR = "text", "text_pair"


@dataclass(frozen=True)
class TextEncoder:
    processor: Any
    most_tokens: int
    may_pad: bool
    kind = "text"
    chunk = 4096
    label_column = "label"

    def columns(self, options: Options) -> tuple[list[Names], list[Names]]:
        text, pair = preferring(options.text_column, _TEXT), preferring(options.pair_column, _PAIR)
        return ([text, pair], []) if options.pair_column else ([text], [pair])

    def samples(self, table: Table, options: Options) -> list[Sample]:
        positions = {_TEXT: table.position(preferring(options.text_column, _TEXT))}
        if (pair := table.find(preferring(options.pair_column, _PAIR))) is not None:
            positions[_PAIR] = pair
        samples, source = [], Path(table.name).name
        for number, cells in table.rows:
            inputs = {key: require_text(table, number, cells, at) for key, at in positions.items()}
            samples.append(Sample(inputs, source, number))
        return samples

    def shapes(self, samples: Sequence[Sample], options: Options) -> Sequence[object]:
        if self.may_pad:
            return [_PAIR in sample.inputs for sample in samples]
        return [(_PAIR in s.inputs, self.encode([s], options)["input_ids"].shape) for s in samples]

    def encode(self, samples: Sequence[Sample], options: Options) -> dict[str, Tensor]:
        """A right-padded batch. The samples are all single texts, or all pairs."""
        pairs = _PAIR in samples[0].inputs
        tokens = _tokenize(
            self.processor,
            [sample.inputs[_TEXT] for sample in samples],
            [sample.inputs[_PAIR] for sample in samples] if pairs else None,
            truncation=True,
            # One token too many shows that a text is too long, without holding all of it.
            max_length=self.most_tokens + (0 if options.truncate else 1),
            padding=len(samples) > 1,
            padding_side="right",
            return_attention_mask=True,
            return_tensors="pt",
        )
        too_long = (tokens["attention_mask"].sum(1) > self.most_tokens).nonzero()
        if len(too_long):
            raise ValueError(
                f"{samples[int(too_long[0])].where}: the text is too long for this model, which "
                f"takes {self.most_tokens:,} tokens. Shorten it, or pass --truncate if the model "
                "is served with truncation"
            )
        return dict(tokens)

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        return []


def require_text(table: Table, number: int, cells: Sequence[Cell], position: int) -> str:
    text, blank = text_of(cells[position]), is_blank(cells[position])
    if blank or len(text) > MOST_CHARACTERS:
        problem = "is empty" if blank else f"has over {MOST_CHARACTERS:,} characters"
        column = quoted(table.columns[position])
        raise ValueError(f"{table.where(number)}: column {column} {problem}")
    return text


def _tokenize(tokenizer: Any, *texts: object, **options: object) -> Any:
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


@torch.no_grad()
def ignores_padding(model: Any, tokenizer: Any) -> bool:
    """Some models, such as MobileBERT and FNet, answer differently once a text is padded.

    A pin is on the text alone, so these get batches of one length.
    """
    options = {"return_attention_mask": True, "return_tensors": "pt", "padding_side": "right"}
    alone = _tokenize(tokenizer, ["a text"], **options)
    width = alone["input_ids"].shape[1] + 8
    padded = _tokenize(tokenizer, ["a text"], padding="max_length", max_length=width, **options)
    first, second = model(**alone).logits, model(**padded).logits
    noise = max(1e-4, 4 * torch.finfo(first.dtype).eps)
    return torch.allclose(first, second, rtol=noise, atol=noise)


def token_limit(model: Any, tokenizer: Any) -> int:
    """Many tokenizers do not know their model's limit, so the position table is asked too."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            positions = module.weight.shape[0] - padding - 1  # RoBERTa counts from after that
    return min(tokenizer.model_max_length, positions if positions > 0 else MOST_CHARACTERS)

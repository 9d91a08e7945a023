"""Texts and pairs of texts, through the model's tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pintune._data.cells import is_blank, quoted, text_of
from pintune._data.pins import Sample
from pintune._data.table import Names, Table, preferring
from pintune._integrations.checkpoint import Options

MOST_CHARACTERS = 1_000_000
_TEXT, _PAIR = "text", "text_pair"


@dataclass(frozen=True)
class TextEncoder:
    processor: Any
    most_tokens: int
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
            for position in positions.values():
                blank = is_blank(cells[position])
                if blank or len(text_of(cells[position])) > MOST_CHARACTERS:
                    problem = "is empty" if blank else f"has over {MOST_CHARACTERS:,} characters"
                    column = quoted(table.columns[position])
                    raise ValueError(f"{table.where(number)}: column {column} {problem}")
            inputs = {key: text_of(cells[position]) for key, position in positions.items()}
            samples.append(Sample(inputs, source, number))
        return samples

    def encode(self, samples: Sequence[Sample], options: Options) -> dict[str, Tensor]:
        """A right-padded batch. The samples are all single texts, or all pairs."""
        pairs = _PAIR in samples[0].inputs
        tokens = self.processor(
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


def token_limit(model: Any, tokenizer: Any) -> int:
    """Many tokenizers do not know their model's limit, so the position table is asked too."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            positions = module.weight.shape[0] - padding - 1  # RoBERTa counts from after that
    return min(tokenizer.model_max_length, positions if positions > 0 else MOST_CHARACTERS)

"""A GGUF file: which of a model's weights it holds and how, and a copy with some replaced."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from pintune._errors import explained

MOST_GROWTH = 0.1  # Of the file. Past it, the tensors that lose least by that are in Q8_0.
ROWS = 512  # Of each matrix, that are compared. They cover a whole head of attention.
# With b bits for a weight, llama.cpp's types are off by about twice 2 ** -b.
ERROR_SCALE, LEAST_ERROR, MOST_ERROR = 6.0, 2**-7, 0.8
TEMPLATE = gguf.Keys.Tokenizer.CHAT_TEMPLATE
_PLAIN = re.compile(r"norm|\.bias$")

Stored = tuple[np.ndarray, Type]
Turn = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layout:
    """How llama.cpp's converter stores a weight, and the way back."""

    stored: Turn
    original: Turn


@dataclass(frozen=True)
class Match:
    tensor: gguf.ReaderTensor
    layout: Layout

    def values(self) -> Tensor:
        """What llama.cpp computes with, laid out as in the model."""
        return self.layout.original(_floats(self.tensor.data, self.tensor.tensor_type))


class GgufFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError(f"{path}: no such file")
        with explained(f"cannot read {path} as a GGUF file"):
            self.path, self._reader = path, gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self._reader.tensors}

    def field(self, key: str) -> Any:
        return (found := self._reader.get_field(key)) and found.contents()

    def matches(self, model: nn.Module, changed: Collection[str]) -> dict[str, Match]:
        """By the names of ``model``'s weights. Raises unless all but the ``changed`` ones agree."""
        if (self.field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT) or 1) > 1:
            raise ValueError(f"{self.path} is one of several parts; llama-gguf-split merges them")
        found, others = {}, []
        for name, weight, tensor in self._named(model):
            layouts = _layouts(weight, getattr(model, "config", None))
            error, layout = min(((_error(own, weight, tensor), own) for own in layouts), key=_first)
            if error <= _usual_error(tensor) or (name in changed and error < np.inf):
                found[name] = Match(tensor, layout)
            else:
                others.append(name)
        blocks = {name.split(".")[1] for name in self.tensors if name.startswith("blk.")}
        matched = {own.tensor.name.split(".")[1] for own in found.values()}
        if others or not blocks or blocks - matched:
            cause = f"it has other values for {others[0]}" if others else "its layers differ"
            raise ValueError(
                f"{self.path} is not a GGUF of this model: {cause}. Make one with llama.cpp's "
                "convert_hf_to_gguf.py and llama-quantize, or fix the model that it was made from"
            )
        return found

    def _named(self, model: nn.Module) -> Iterator[tuple[str, Tensor, gguf.ReaderTensor]]:
        """Matrices, norms and biases. The converter has many ways with the rest."""
        architectures = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
        if (name := self.field(gguf.Keys.General.ARCHITECTURE)) not in architectures:
            raise ValueError(f"{self.path} has the architecture {name!r}; upgrade the package gguf")
        blocks = min(len(self.tensors), self.field(f"{name}.block_count") or 0)
        names = gguf.get_tensor_name_map(architectures[name], blocks)
        for key, weight in model.named_parameters():
            # GPT-2's are known without their prefix, and Gemma 3's without that of their part.
            spellings = key, key.partition(".")[2], key.replace("language_model.", "")
            known = (names.get_name(own, try_suffixes=(".weight", ".bias")) for own in spellings)
            tensor = self.tensors.get(next(filter(None, known), ""))
            if tensor and (weight.ndim == 2 or (weight.ndim == 1 and _PLAIN.search(tensor.name))):
                yield key, weight.detach(), tensor

    def finer(self, values: Mapping[str, Tensor]) -> dict[str, Stored]:
        """In F16 as far as the file has room for that, and else in Q8_0."""
        found = {name: self._least(name, own) for name, own in values.items()}
        room = MOST_GROWTH * self.path.stat().st_size
        room -= sum(data.nbytes - self.tensors[name].n_bytes for name, (data, _) in found.items())
        room -= len(found) * self._reader.alignment
        losses = {name: _distance(_floats(*found[name]), values[name]) for name in found}
        for name in sorted(found, key=losses.__getitem__, reverse=True):
            if 0 < (more := 2 * values[name].numel() - found[name][0].nbytes) <= room:
                found[name], room = _quantised(values[name], Type.F16), room - more
        return found

    def _least(self, name: str, value: Tensor) -> Stored:
        """No tensor gets coarser than it is."""
        if (own := self.tensors[name].tensor_type) in (Type.F32, Type.F16, Type.BF16):
            return _quantised(value, own)
        return _quantised(value, Type.Q8_0)

    def write(
        self, path: Path, tensors: Mapping[str, Stored], fields: Mapping[str, str] | None = None
    ) -> None:
        """Just those ``tensors``, with this file's metadata but for those ``fields``."""
        writer = gguf.GGUFWriter(path, self.field(gguf.Keys.General.ARCHITECTURE))
        writer.data_alignment = int(self._reader.alignment)
        for key, field in self._reader.fields.items():
            if key != gguf.Keys.General.ARCHITECTURE and not key.startswith("GGUF."):
                value = (fields or {}).get(key, field.contents())
                inner = field.types[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else None
                writer.add_key_value(key, value, field.types[0], inner)
        for name, (data, kind) in tensors.items():
            writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for data, _ in tensors.values():
                writer.write_tensor_data(data)
        finally:
            writer.close()

    @property
    def stored(self) -> dict[str, Stored]:
        return {name: (own.data, own.tensor_type) for name, own in self.tensors.items()}


def _layouts(weight: Tensor, config: Any) -> Iterator[Layout]:
    """Each that fits its shape. The values tell which one the converter took."""
    yield Layout(_same, _same)
    if weight.ndim == 1:  # Gemma's norms add 1.
        yield Layout(partial(torch.add, other=1), partial(torch.sub, other=1))
    else:  # GPT-2's matrices have their inputs first.
        yield Layout(torch.t, torch.t)
    for key in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(config, key, None)
        if isinstance(heads, int) and len(weight) % (2 * heads) == 0:
            # Rotary embeddings turn the halves of a head in transformers, and pairs in llama.cpp.
            order = torch.arange(len(weight)).view(heads, 2, -1).mT.flatten()
            yield Layout(partial(_rows, order), partial(_rows, order.argsort()))
        if isinstance(heads, int) and len(weight) % (3 * heads) == 0:
            # Bloom and GPT-NeoX have a query, a key and a value for each head in turn.
            order = torch.arange(len(weight)).view(heads, 3, -1).transpose(0, 1).flatten()
            yield Layout(partial(_rows, order), partial(_rows, order.argsort()))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _first(pair: tuple[float, Layout]) -> float:
    return pair[0]


def _rows(order: Tensor, tensor: Tensor) -> Tensor:
    return tensor[order]


def _error(layout: Layout, weight: Tensor, tensor: gguf.ReaderTensor) -> float:
    """Converters pad or trim a vocabulary, so only its first rows need be there."""
    matrix = weight.ndim == 2
    theirs = _floats(tensor.data[:ROWS] if matrix else tensor.data, tensor.tensor_type)
    ours = layout.stored(weight if matrix else weight.float())
    ours = ours[:ROWS] if matrix else ours
    return _distance(theirs, ours) if ours.shape == theirs.shape else np.inf


def _distance(found: Tensor, wanted: Tensor) -> float:
    wanted = wanted.cpu().float()
    return float((found - wanted).norm() / wanted.norm().clamp(min=1e-30))


def _usual_error(tensor: gguf.ReaderTensor) -> float:
    bits = 8 * int(tensor.n_bytes) / int(tensor.n_elements)
    return min(MOST_ERROR, max(LEAST_ERROR, ERROR_SCALE * 2**-bits))


def _floats(data: np.ndarray, kind: Type) -> Tensor:
    with explained(f"cannot read weights of the type {kind.name}"):
        return torch.from_numpy(np.array(gguf.dequantize(data, kind)))


def _quantised(value: Tensor, kind: Type) -> Stored:
    return gguf.quantize(value.cpu().float().contiguous().numpy(), kind), kind

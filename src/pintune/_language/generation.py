"""``generate()`` of an encoder-decoder, with the model's own settings, beams included."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pintune._language import settings
from pintune._language.decoding import alike
from pintune._language.encoder import arguments, encoding_once, placed, source_lengths
from pintune._model.fresh import Freshness

USUAL_LIMIT = 256  # Tokens, where the model sets no limit. The pipeline for speech has the same.
LONGEST_OPENING = 4  # Whisper's.
PIPELINE_BEAMS = 5  # For speech, where the model sets no number.


class _Seen(Exception):
    pass


def beam_counts(model: Any, source: Tensor) -> list[int]:
    """That of a plain ``generate()``, and then that of a pipeline if it has another."""
    own = settings.field(model, "num_beams")
    return [own] if own else [1, PIPELINE_BEAMS] if source.is_floating_point() else [1]


def batches(model: Any, source: Tensor, most: int | None = None) -> Iterator[list[int]]:
    """Of sources of one length. Beams can tie where no token does, so they get one at a time."""
    lengths = source_lengths(source)
    if lengths is None or beam_counts(model, source) != [1]:
        return ([row] for row in range(len(source)))
    return alike([range(length) for length in lengths.tolist()], most)


def opening(model: Any, source: Tensor) -> list[int]:
    """The tokens that the decoder gets for this one sample, before it has any choice."""

    def watch(tokens: Tensor, scores: Tensor) -> Tensor:
        raise _Seen(tokens[0].tolist())

    try:
        with encoding_once(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using the model-agnostic default `max_length`")
            _generate(model, source, num_beams=1, logits_processor=_processors(watch))
    except _Seen as seen:
        return [*seen.args[0], *_forced(model)]
    raise ValueError("the model's generate() chose no token")


def said(model: Any, source: Tensor, beams: int, enough: float = math.inf) -> list[list[int]]:
    """The tokens after the opening, with the end token if it came.

    Greedy decoding may stop after ``enough`` tokens. Beams need their real limit.
    """
    (name, own), forced = settings.most_tokens(model, 1), len(_forced(model))
    most = enough + forced + 1 if beams == 1 else math.inf
    most = USUAL_LIMIT if min(most, own) == math.inf else most
    limit = (
        {name: int(most) + (name == "max_length"), "forced_eos_token_id": None}
        if most < own
        else {}
    )
    rows = _generate(model, source, num_beams=beams, **limit).tolist()
    ends = settings.end_tokens(model)
    if source.is_floating_point():  # Whisper takes off both the opening and the end token.
        room = min(own, most, model.config.max_target_positions - LONGEST_OPENING)
        return [row + ends[:1] * (len(row) < room) for row in rows]
    rows = [row[1 + forced :] for row in rows]
    return [row[: 1 + next((i for i, t in enumerate(row) if t in ends), len(row))] for row in rows]


def _generate(model: Any, source: Tensor, **options: Any) -> Tensor:
    plain = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False}
    with Freshness(model).kept(), torch.no_grad():
        return model.generate(**arguments(placed(model, source)), **plain, **options)


def _forced(model: Any) -> list[int]:
    token = settings.field(model, "forced_bos_token_id")
    return [] if token is None else [token]


def _processors(*processors: Any) -> Any:
    from transformers import LogitsProcessorList

    return LogitsProcessorList(processors)

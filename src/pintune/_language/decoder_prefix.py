"""The prefix of an encoder-decoder whose tuned layers come after all attention to the source.

The encoder's output is then of no use to the rest, and a pin is cached as a few decoder tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from pintune._model.cache import PrefixCache
from pintune._model.evaluator import Evaluator
from pintune._model.module_prefix import ModulePrefix, find_module_prefix
from pintune._model.prefix import replaced


@dataclass(frozen=True, eq=False)
class _Decoder(ModulePrefix):
    """The last feature of a token is its id, as the model may have chosen that itself."""

    model: Any
    encoded: Any  # Any output of the encoder.

    @property
    def taps(self) -> tuple[()]:
        return ()

    @contextmanager
    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> Iterator[None]:
        seen, ids = list[Tensor](), list[Tensor]()
        note = self.model.get_decoder().register_forward_pre_hook(
            lambda _, args, named: ids.append(named["input_ids"]), with_kwargs=True
        )
        with note, super().recording(seen.append, ends):
            yield
        keep(torch.cat([seen[0], ids[-1][..., None].to(seen[0])], 2))

    @contextmanager
    def replaying(self, output: Tensor) -> Iterator[None]:
        """The encoder gives zeros, with the decoder's ``tokens`` beside them."""

        def skip(**given: Any) -> Any:
            tokens = given["input_ids"].shape[1] if "input_ids" in given else 1
            zeros = output.new_zeros(len(output), tokens, self.encoded[0].shape[2])
            skipped = type(self.encoded)(last_hidden_state=zeros)
            skipped.tokens = output[..., -1].long()
            return skipped

        with replaced({self.model.get_encoder(): skip}), super().replaying(output[..., :-1]):
            yield


def decoder_cache(evaluator: Evaluator, tokens: Tensor, room: int) -> PrefixCache | None:
    """``tokens`` has the number that the decoder gets for each row."""
    model, noise = cast(Any, evaluator.call.model), evaluator.traits.noise
    if any(parameter.requires_grad for parameter in model.get_encoder().parameters()):
        return None
    rows, seen = tokens.argmax()[None], list[Any]()
    run = partial(evaluator.uncached, rows)
    with model.get_encoder().register_forward_hook(lambda _, args, output: seen.append(output)):
        run()
    with replaced({model.get_encoder(): lambda **_: seen[0]}):
        found = find_module_prefix(model.get_decoder(), run, None, noise)
    if found is None or found.example.shape[1] != tokens.max():
        return None
    own = {field.name: getattr(found, field.name) for field in fields(found)}
    prefix = _Decoder(**own, model=model, encoded=seen[0])
    with suppress(Exception):  # A tuned layer may attend to the source.
        with prefix.recording(seen.append, rows):
            expected = run()
        with prefix.replaying(seen[-1]):
            if (run() - expected).abs().max() <= noise:
                return PrefixCache(replace(prefix, example=seen[-1]), tokens, True, room)
    return None

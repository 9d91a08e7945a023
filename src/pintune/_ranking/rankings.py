"""Pins on which of two documents a model ranks higher for a query.

``x`` has a sample's sequences along a last axis: the two pairs of a cross-encoder, or the query and
the two documents of an embedder. ``real`` is their own mask, and the attention mask covers the
longest. Where documents stay as they are in an index, their vectors are ``y`` instead.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pintune._errors import RowError
from pintune._inputs.arrays import MASK, one_each
from pintune._inputs.inputs import Inputs
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._model.parameters import last_block
from pintune._model.probe import Traits
from pintune._model.state import borrowed
from pintune._pins.base import Clearance, PinSet, from_tensors
from pintune._pins.bound import BoundPins
from pintune._pins.clashes import Clashes, clashes_of
from pintune._ranking import rankers
from pintune._ranking.cycles import cycles
from pintune._ranking.rankers import DOCUMENT, QUERY, Ranker, Tokens
from pintune._runtimes.base import Runtime
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import Request, method_of
from pintune._tune.methods.least_harm import LeastHarmMethod

REAL, EMBEDDING = "real", "sentence_embedding"


class Rankings(PinSet):
    """Pins that hold when, for each query, the positive scores above the negative.

    Args:
        encoder: A ``SentenceTransformer`` or ``CrossEncoder``, whose prompts, pooling and
            similarity are used; or the tokenizer of a cross-encoder from transformers.
        query_only: Documents keep the vectors that ``encoder`` gives them now, as in an index.
            The tuned model is then for queries alone.
        truncate: Cut long texts as the model does, instead of refusing them.
    """

    kind = "rankings"
    _joinable = True

    def __init__(
        self,
        encoder: Any,
        queries: Sequence[str],
        positives: Sequence[str],
        negatives: Sequence[str],
        *,
        query_only: bool = False,
        truncate: bool = False,
    ) -> None:
        ranker, queries = Ranker(encoder, truncate), one_each("queries", queries)
        positives = one_each("positives", positives, len(queries))
        negatives = one_each("negatives", negatives, len(queries))
        if not queries:
            raise ValueError("there are no queries")
        if query_only and not ranker.similarity:
            raise ValueError("a cross-encoder has no query side; that is for embedding models")
        tokens, samples = cache(ranker.tokens), []
        for row, (query, *pair) in enumerate(zip(queries, positives, negatives, strict=True)):
            with RowError.at(row):
                if not all(isinstance(text, str) and text.strip() for text in (query, *pair)):
                    raise ValueError("the query and both documents must be texts, and not empty")
                if ranker.similarity:
                    own = [tokens(query, QUERY), *(tokens(text, DOCUMENT) for text in pair)]
                else:
                    own = [tokens((query, text)) for text in pair]
                if _key(own[-1].tensors) == _key(own[-2].tensors):
                    raise ValueError("the positive and the negative are the same to the model")
                samples.append(own[:1] if query_only else own)
        y = torch.zeros(len(samples))
        if query_only:
            y = ranker.vectors(positives + negatives).unflatten(0, (2, -1)).transpose(0, 1)
        super().__init__(_side_by_side(samples, ranker.padding), y)
        self._adopt(ranker.similarity, ranker.dimensions, [own.options for own in samples[0]])

    @classmethod
    def record(
        cls,
        model: nn.Module,
        queries: Sequence[str],
        firsts: Sequence[str],
        seconds: Sequence[str],
        *,
        tokenizer: Any = None,
        query_only: bool = False,
        truncate: bool = False,
    ) -> "Rankings":
        """Pin the order that ``model`` gives each pair of documents today."""
        encoder = model if tokenizer is None else tokenizer
        options = {"query_only": query_only, "truncate": truncate}
        given = cls(encoder, queries, firsts, seconds, **options)
        swapped = (given._scores_of(model).diff(dim=1)[:, 0] > 0).tolist()
        rows = zip(firsts, seconds, swapped, strict=True)
        positives, negatives = zip(
            *((b, a) if swap else (a, b) for a, b, swap in rows), strict=True
        )
        pins = cls(encoder, queries, positives, negatives, **options)
        pins.recorded = True
        return pins

    def _adopt(self, similarity: str | None, dimensions: int | None, roles: list[Any]) -> None:
        self._similarity, self._dimensions, self._roles = similarity, dimensions, roles
        self._names = (EMBEDDING,) if similarity else ("logits",)
        self._sequences, self._probabilistic = len(roles), similarity is None

    def settings(self) -> dict[str, Any]:
        return {
            "similarity": self._similarity,
            "dimensions": self._dimensions,
            "roles": self._roles,
        }

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **settings: Any) -> "Rankings":
        pins = from_tensors(cls, inputs, y)
        pins._adopt(**settings)
        return pins

    def _runtime(self, call: Caller) -> Runtime:
        return _Apart()

    def _outputs(self, model: nn.Module, run: Callable[..., Tensor], batch: Any) -> Tensor:
        """``(samples, sequences, ...)``; for one sequence, ``(samples, ...)``."""
        own = {key: value.movedim(2, 1) for key, value in _own(batch).items()}
        outputs = []
        for number, role in enumerate(self._roles):  # Apart, as a query is far shorter.
            width = int(own[MASK][:, number].sum(1).max())
            outputs.append(run({key: v[:, number, :width] for key, v in own.items()}, **role))
        return torch.stack(outputs, 1) if outputs[1:] else outputs[0]

    def _invoke(self, model: nn.Module, batch: Any, **options: Any) -> Any:
        if not isinstance(model, nn.Sequential):  # As the models of sentence-transformers are.
            return model(**batch)
        features = model(batch | self._roles[0] | options)
        if not self._similarity:
            return features["scores"]
        return {**features, EMBEDDING: features[EMBEDDING][..., : self._dimensions]}

    def _export(self, model: nn.Module, inputs: Inputs) -> tuple[Inputs, dict[str, nn.Module]]:
        if any(role != self._roles[0] for role in self._roles):
            raise ValueError("this model runs queries and documents in two ways: no one graph does")
        batch = _own(inputs.assemble(inputs.take(slice(None))))
        # With backend="onnx", sentence-transformers reads this and does the pooling itself.
        inner = getattr(next(model.children()), "auto_model", None) if self._similarity else None
        shown = {} if inner is None else {"last_hidden_state": inner}
        return Inputs.of({key: value[..., -1] for key, value in batch.items()}), shown

    def check(self, shape: tuple[int, ...]) -> None:
        if not self._similarity and shape not in ((2,), (2, 1)):
            raise ValueError(f"a cross-encoder gives one score for a pair, and not {shape[1:]}")

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        scores = self._scores(outputs, y)
        return scores[:, :1] - scores[:, 1:]

    def _odds(self, outputs: Tensor, rows: Tensor) -> Tensor | None:
        """A cross-encoder's lead. The least change would shrink all leads, to turn a few."""
        return self._margins(outputs, rows)[:, 0] if self._probabilistic else None

    def _scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of the positives and the negatives: ``(samples, 2)``."""
        outputs = outputs.reshape(len(y), self._sequences, -1)[..., : self._dimensions]
        if self._similarity is None:
            return outputs[..., 0]
        documents = outputs[:, 1:] if self._sequences > 1 else y.to(outputs)
        return rankers.similarities(self._similarity, outputs[:, :1], documents)

    def _scores_of(self, model: nn.Module) -> Tensor:
        with borrowed(model):
            outputs = torch.cat([*self._alone(Caller(model), torch.arange(len(self)))])
        return self._scores(outputs.double(), self.y)

    def _alone(self, call: Caller, rows: Tensor) -> Iterator[Tensor]:
        """Each row's outputs. A sequence runs once, with no other and no padding."""
        known: dict[Hashable, Tensor] = {}
        for row in rows.tolist():
            keys = []
            for tensors, role in zip(self._apart(row), self._roles, strict=True):
                keys.append(key := (_key(tensors), repr(role)))
                if key not in known:
                    batch = {name: value[None].to(call.device) for name, value in tensors.items()}
                    known[key] = call.run(self, 1, batch, **role).cpu()
            yield torch.stack([known[key] for key in keys], 1)

    def _apart(self, row: int) -> list[dict[str, Tensor]]:
        own = _own(self._inputs.assemble(self._inputs.take(slice(row, row + 1))))
        lengths = own[MASK][0].sum(0).tolist()
        return [{key: v[0, :n, i] for key, v in own.items()} for i, n in enumerate(lengths)]

    def _telling(self, outputs: Tensor) -> Tensor:
        return outputs

    def _clearance(self, traits: Traits, headroom: float | None) -> Clearance:
        scale = rankers.SCALE if self._similarity else 1
        return super()._clearance(replace(traits, noise=scale * traits.noise), headroom)

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        return True  # Those that don't are the shortest cycles.

    def _order(self, row: int) -> tuple[Hashable, Hashable]:
        """Two scores, of which the pin puts the first above the second."""
        keys = [_key(tensors) for tensors in self._apart(row)]
        if self._sequences == 1:
            keys += [_key({DOCUMENT: vector}) for vector in self.y[row]]
        *query, above, below = keys
        return (*query, above), (*query, below)


@clashes_of.register(Rankings)
def _in_cycles(_: object, bound: BoundPins, learned: int, replace: bool) -> Clashes:
    orders = [
        (first >= learned and pins.recorded, first + row, *pins._order(row))
        for number, pins in enumerate(bound.sets)
        if isinstance(pins, Rankings)
        for first in bound.numbering.items([(number, 0)])
        for row in range(len(pins))
    ]
    return cycles(orders, learned, replace)


class _Apart(Runtime):
    batches = False

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """A cross-encoder's sigmoid may round two large scores to the same."""
        outputs = cast(Rankings, evaluator.readout)._alone(evaluator.call, rows)
        activation = getattr(evaluator.call.model, "activation_fn", None) or nn.Identity()
        for at, own in zip(torch.arange(len(rows)).split(1), outputs, strict=True):
            slack, served = evaluator.score(own, rows[at])[1], activation(own.clone()).flatten()
            yield at, slack.clamp(max=0) if len(served) == 2 and served[0] == served[1] else slack

    def calls(self, evaluator: Evaluator) -> list[str]:
        pins = cast(Rankings, evaluator.readout)
        if not pins._similarity:
            return ["the cross-encoder's score of each pair alone, as predict() gives it"]
        if pins._sequences == 1:
            return ["encode_query(), against the vectors that encode_document() gave before"]
        return ["encode_query() and encode_document(), with the documents embedded anew"]

    def noise(self, evaluator: Evaluator) -> float:
        return 4 * rankers.SCALE * evaluator.traits.noise


class _NarrowHarm(LeastHarmMethod):
    """A wrong order is mostly particular to its query. Carried far, its fix breaks other queries
    faster than it mends them, and so does widening the leads of the pins."""

    mild, rise, share = False, 0.0, 0.15


@method_of.register
def _(pins: Rankings, request: Request) -> Method:
    return request.without_reference(_query_block, _NarrowHarm)


def _query_block(model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
    side = rankers.query_side(model)
    return last_block(side, trainable & set(side.parameters()) or trainable)


def _side_by_side(samples: Sequence[Sequence[Tokens]], padding: int) -> dict[str, Tensor]:
    x = {}
    for name in samples[0][0].tensors:
        sequences = [own.tensors[name] for sample in samples for own in sample]
        padded = pad_sequence(sequences, True, padding if name == "input_ids" else 0)
        x[REAL if name == MASK else name] = padded.unflatten(0, (len(samples), -1)).movedim(1, 2)
    return x | {MASK: x[REAL].amax(2)}


def _own(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that the model knows."""
    return {key: value for key, value in batch.items() if key != REAL} | {MASK: batch[REAL]}


def _key(tensors: dict[str, Tensor]) -> bytes:
    data = (tensors[name].cpu().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(data)).digest()

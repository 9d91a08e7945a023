"""Run a model on its samples, in batches of a good size."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.inputs import Inputs
from pintune._inputs.numbering import Numbering
from pintune._model.budget import Budget
from pintune._model.cache import AnyPrefix, PrefixCache
from pintune._model.calling import Caller
from pintune._model.folded import Folded
from pintune._model.parameters import repeated_blocks
from pintune._model.prefix import Prefix, find_prefix
from pintune._model.probe import Traits, probe, taped_bytes
from pintune._model.readout import PLAIN, Readout
from pintune._model.token_prefix import TokenPrefix, find_token_prefix

# A batch ends before a sequence shorter than this share of its longest, once it has enough tokens.
EVEN_LENGTHS = 0.85
ENOUGH_TOKENS = 256
MOST_OVERDRAFT = 16  # A batch may be this many times its usual size, to have enough tokens.
CACHED_SAMPLES = 32  # Of images that run as one token, in the room of a whole one.


class Evaluator:
    """One set of inputs, ready to run. Rows are numbered within the set."""

    def __init__(self, runner: "Runner", inputs: Inputs, readout: Readout, traits: Traits) -> None:
        self.call, self.budget = runner.call, runner.budget
        self.inputs, self.readout, self.traits = inputs, readout, traits
        self.cache: PrefixCache | None = None
        self.hasty = False  # Even a first run, which fills the cache, needn't be the whole model's.
        lengths = inputs.lengths if traits.trim else None
        self.lengths = torch.ones(len(inputs), dtype=torch.long) if lengths is None else lengths
        self.odds = torch.full((len(inputs),), math.nan, dtype=torch.float64)  # As last scored.

    @property
    def tokens(self) -> int:
        """Of a batch that runs forward only."""
        least = ENOUGH_TOKENS * self.budget.share if self.traits.trim else 1
        fitting = self.budget.batch(self.call.device) / self.traits.peak
        return int(max(fitting, min(least, MOST_OVERDRAFT * fitting), 1))

    @property
    def taps(self) -> tuple[nn.Module, ...]:
        """Where the cached prefix ends, if that is most of the model."""
        blocks = repeated_blocks(self.call.model)
        tuned = any(p.requires_grad for b in blocks[: len(blocks) // 2] for p in b.parameters())
        return () if self.cache is None or tuned else self.cache.prefix.taps

    @cached_property
    def taped(self) -> float:
        """Like ``traits.total``, for a run with gradients: frozen layers let theirs go at once."""
        if self.traits.trim or (self.cache is not None and self.cache.prefix.width):
            return self.traits.total
        taped = taped_bytes(self.call.model, partial(self.uncached, torch.arange(1)))
        return min(self.traits.total, taped + self.traits.peak)

    @cached_property
    def pads(self) -> bool:
        """Whether the solver may pad a sequence to the length of another. A verdict never does."""
        rows = torch.stack([self.lengths.argmin(), self.lengths.argmax()])
        if not self.call.unpadded or self.lengths[rows[0]] == self.lengths[rows[1]]:
            return True
        with torch.no_grad():
            alone = self.uncached(rows[:1])
            padded = self.uncached(rows[:1], int(self.lengths.max()))[:, : alone.shape[1:2].numel()]
        return not (padded - alone).abs().nan_to_num(0).max() > 4 * self.traits.noise

    def batches(
        self,
        rows: Tensor,
        tokens: int,
        most: int | None = None,
        enough: int = ENOUGH_TOKENS,
        *,
        cached: bool = True,
        padded: bool = True,
    ) -> Iterator[Tensor]:
        """Positions in ``rows``, longest first, in batches of up to ``tokens`` and ``most`` rows.

        A sample that isn't a sequence counts as one token, and so does one that is cached as one.
        """
        most = most or len(rows)
        cache = self.cache if cached else None
        if cache is not None and cache.prefix.width and len(rows):
            held = cache.held(rows)
            known, rest = held.nonzero()[:, 0], (~held).nonzero()[:, 0]
            size = tokens if self.traits.trim else max(1, tokens) * CACHED_SAMPLES
            yield from known.split(max(1, min(size, most))) if len(known) else ()
            parts = self.batches(rows[rest], tokens, most, enough, cached=False, padded=padded)
            yield from (rest[at] for at in parts) if len(rest) else ()
            return
        if not self.traits.trim:
            yield from torch.arange(len(rows)).split(max(1, min(tokens, most)))
            return
        negated, order = (-self.lengths[rows]).sort(stable=True)
        start = 0
        even, enough = (EVEN_LENGTHS, enough) if padded and self.pads else (1, 0)
        while start < len(rows):
            longest = -int(negated[start])
            alike = int(torch.searchsorted(negated, -int(longest * even), right=True))
            count = max(alike - start, enough // longest)
            count = max(1, min(count, tokens // longest, most))
            yield order[start : start + count]
            start += count

    def run(self, rows: Tensor, *, cached: bool = True, store: bool = True) -> Tensor:
        """Outputs ``(rows, ...)`` of one batch."""
        cache = self.cache if cached else None
        if cache is not None and cache.holds(rows):
            with cache.prefix.replaying(cache.get(rows)):
                return self.uncached(rows, cache.prefix.width)
        if cache is not None and store and cache.fits(rows) and len(rows.unique()) == len(rows):
            with cache.prefix.recording(partial(cache.put, rows), self.ends(rows), self.hasty):
                return self.uncached(rows)
            return self.run(rows)
        return self.uncached(rows)

    def ends(self, rows: Tensor) -> Tensor:
        """The position of each sample's last token."""
        lengths = self.inputs.lengths
        return torch.full_like(rows, -1) if lengths is None else lengths[rows] - 1

    def uncached(self, rows: Tensor, width: int | None = None) -> Tensor:
        if width is None and self.traits.trim:
            width = int(self.lengths[rows].max())
        outputs = self.call(self.inputs, rows, self.readout, width=width, cast=self.traits.cast)
        return outputs.reshape(len(rows), *self.traits.shape)

    def sweep(
        self, rows: Tensor, *, cached: bool = True, most: int | None = None, padded: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Positions in ``rows`` and their outputs on the CPU, batch by batch."""
        batches = partial(self.batches, most=most, cached=cached, padded=padded)
        # A cache too small for a whole sweep is saved for the few rows that run at every step.
        store = self.cache is not None and self.cache.fits(rows)
        pending = deque(batches(rows, self.tokens))
        while pending:
            at = pending.popleft()
            try:
                outputs = self.run(rows[at], cached=cached, store=store).cpu()
            except IndexError:
                self._blame(rows[at])
                raise
            except RuntimeError as error:
                if (len(at) == 1 and self.cache is None) or not self.budget.gives_way(error):
                    raise
                if self.cache is not None and self.cache.store.nbytes > 4 * self.budget.cache:
                    self.cache = None
                rest = torch.cat([at, *pending])
                pending = deque(rest[own] for own in batches(rows[rest], self.tokens))
                continue
            yield at, outputs

    def values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.readout._values(outputs.cpu().double(), rows)

    def score(self, outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The values of ``rows``, and their slack: −∞ where the outputs aren't finite."""
        outputs = outputs.cpu()
        values = self.values(outputs, rows)
        slack = self.readout._slack(values.detach(), rows)
        if (odds := self.readout._odds(outputs.detach().double(), rows)) is not None:
            self.odds[rows] = odds.reshape(len(rows), -1).amin(1)
        # A logit of −∞ is how models rule a class out. It shows in the slack if it matters.
        sound = (outputs.reshape(len(rows), -1).amax(1) < math.inf) & ~slack.isnan()
        return values, slack.where(sound, -math.inf)

    def slack(
        self, rows: Tensor, *, cached: bool = True, most: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Like ``sweep``, with the slack in place of the outputs."""
        for at, outputs in self.sweep(rows, cached=cached, most=most):
            yield at, self.score(outputs, rows[at])[1]

    def _blame(self, rows: Tensor) -> None:
        for row in rows:
            try:
                self.uncached(row[None])
            except IndexError as error:
                raise RowError(int(row), f"the model can't run on it: {error}") from error


class Runner:
    """Makes evaluators for one model. They share its probes and the memory for caches."""

    def __init__(self, call: Caller, budget: Budget) -> None:
        self.call = call
        self.budget = budget
        self._traits: dict[Any, Traits] = {}
        self._trimming: dict[Any, dict[Any, Traits]] = {}  # By signature, then by padding.
        self._prefixes: dict[Any, AnyPrefix | None] = {}
        self._cached_bytes = 0

    def evaluator(self, inputs: Inputs, readout: Readout = PLAIN) -> Evaluator:
        inputs, _ = self.aligned(inputs, readout)
        return Evaluator(self, inputs, readout, self.traits(inputs, readout))

    def aligned(self, inputs: Inputs, readout: Readout) -> tuple[Inputs, Tensor | None]:
        """As ``Inputs.right_padded``, if the padding can then be cut off."""
        moved, origin = inputs.right_padded() if self.call.unpadded else (inputs, None)
        cut = origin is not None and self.traits(moved, readout).trim
        return (moved, origin) if cut else (inputs, None)

    def traits(self, inputs: Inputs, readout: Readout) -> Traits:
        """Once a model is known to ignore some padding, that holds for sequences of any width."""
        way = type(readout)._outputs, readout.per_token, readout._names
        exact, loose = (way, inputs.signature()), (way, inputs.signature(any_width=True))
        padding = inputs.padding and repr([part.tolist() for part in inputs.padding])
        known = self._trimming.setdefault(loose, {})
        if padding in known or (known and padding is None):
            return known.get(padding) or next(iter(known.values()))
        if (exact, padding) not in self._traits:
            self._traits[exact, padding] = probe(self.call, inputs, readout)
        if (traits := self._traits[exact, padding]).trim:
            known[padding] = traits
        return traits

    def add_cache(self, evaluator: Evaluator) -> None:
        """Give ``evaluator`` a cache for the frozen prefix, if the model has one worth skipping."""
        if cache := self.budget.fitting(partial(self._cache, evaluator)):
            evaluator.cache = cache
            self._cached_bytes += cache.store.nbytes

    def _cache(self, evaluator: Evaluator) -> PrefixCache | None:
        room, key = max(0, self.budget.cache - self._cached_bytes), id(evaluator.traits)
        if own := evaluator.readout._cache(self.call.model, evaluator.inputs, room):
            return own
        if key not in self._prefixes:
            self._prefixes[key] = _prefix_of(evaluator)
        if (prefix := self._prefixes[key]) is None:
            return None
        ragged = evaluator.traits.trim and not prefix.width
        return PrefixCache(prefix, evaluator.lengths, ragged, room)


def _prefix_of(evaluator: Evaluator) -> AnyPrefix | None:
    model, readout, noise = evaluator.call.model, evaluator.readout, evaluator.traits.noise
    rows = evaluator.lengths.argsort()[[0, len(evaluator.inputs) // 2]]
    several = readout._sequences > 1

    def run(width: int | None = None) -> Tensor:
        return evaluator.uncached(rows, width).flatten(0, int(several))

    prefix: Prefix | TokenPrefix | None = find_prefix(model, run, noise)
    width = int(evaluator.lengths[rows].max())
    if prefix is None or (evaluator.traits.trim and prefix.example.shape[1:2] != (width,)):
        return None
    if prefix.example.ndim == 3 and not readout.per_token:
        # A sample's sequences end at different places, so only their first token will do.
        ends = rows.new_zeros(len(prefix.example)) if several else evaluator.ends(rows)
        prefix = find_token_prefix(model, run, ends, noise) or prefix
    return Folded(prefix, readout._sequences) if several else prefix


class Evaluators:
    """Several evaluators, with their samples numbered straight through."""

    def __init__(self, runner: Runner, evaluators: list[Evaluator]) -> None:
        self.runner, self.each = runner, evaluators
        self.numbering = Numbering([len(evaluator.inputs) for evaluator in evaluators])
        self.cached = False  # Whether some outputs may not be from the whole model.

    @property
    def lengths(self) -> Tensor:
        return torch.cat([evaluator.lengths for evaluator in self.each])

    @property
    def odds(self) -> Tensor:
        """Each answer's log-odds when it was last run; NaN where it has none."""
        return torch.cat([torch.empty(0).double(), *(evaluator.odds for evaluator in self.each)])

    def note_odds(self, samples: Tensor, odds: Tensor) -> None:
        for evaluator, at, rows in self.split(samples):
            evaluator.odds[rows] = odds[at]

    @contextmanager
    def keeping_odds(self) -> Iterator[None]:
        """For a sweep in another runtime, whose odds aren't the model's."""
        odds = self.odds
        yield
        self.note_odds(torch.arange(len(odds)), odds)

    def hasten(self) -> None:
        for evaluator in self.each:
            evaluator.hasty = True

    def add_caches(self) -> None:
        for evaluator in self.each:
            self.runner.add_cache(evaluator)
        self.cached = any(evaluator.cache is not None for evaluator in self.each)

    def drop_shortcuts(self) -> None:
        """No more caches, and no more padding."""
        for evaluator in self.each:
            evaluator.cache, evaluator.pads = None, False
        self.cached = False

    def split(self, samples: Tensor) -> Iterator[tuple[Evaluator, Tensor, Tensor]]:
        """Each evaluator, the positions of its samples in ``samples``, and their rows."""
        for number, at, rows in self.numbering.split(samples):
            yield self.each[number], at, rows

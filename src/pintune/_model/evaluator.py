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
from pintune._model.caching import cache_for, prefixes_of
from pintune._model.calling import Caller
from pintune._model.kernels import has_quick_products
from pintune._model.parameters import repeated_blocks
from pintune._model.probe import Traits, probe, taped_bytes
from pintune._model.readout import PLAIN, Readout
from pintune._model.reuse import reuse_of

# A batch ends before a sequence shorter than this share of its longest, once it has enough tokens.
EVEN_LENGTHS = 0.85
ENOUGH_TOKENS = 256
MOST_OVERDRAFT = 16  # A batch may be this many times its usual size, to have enough tokens.
MOST_FILLED = 0.6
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
        if self.cache.prefix.width if self.cache is not None else self.traits.trim:
            return self.traits.total
        run = partial(self.run, torch.arange(1), store=False)
        taped = taped_bytes(self.call.model, run) / int(self.lengths[0])
        return min(self.traits.total, (1 + self.traits.trim) * taped + self.traits.peak)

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
        if cache is not None and (held := cache.held(rows)).any():
            known, rest = held.nonzero()[:, 0], (~held).nonzero()[:, 0]
            if cache.prefix.width:
                size = tokens if self.traits.trim else max(1, tokens) * CACHED_SAMPLES
                yield from known.split(max(1, min(size, most)))
            for own in (rest,) if cache.prefix.width else (known, rest):
                parts = self.batches(rows[own], tokens, most, enough, cached=False, padded=padded)
                yield from (own[at] for at in parts) if len(own) else ()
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
        fits = self.cache is not None and self.cache.fits(rows)
        pending = deque(batches(rows, self.tokens))
        while pending:
            at = pending.popleft()
            # Of a cache too small for a whole sweep, some is saved for rows that run at every step.
            store = fits or (self.cache is not None and self.cache.share < MOST_FILLED)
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
        self._prefixes: dict[Any, list[AnyPrefix]] = {}
        self._cached_bytes = 0
        if reuse := reuse_of(call.model):
            own = self._traits, self._trimming, self._prefixes
            self._traits, self._trimming, self._prefixes = reuse.probes.setdefault(
                call.forward, own
            )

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

    def add_cache(self, evaluator: Evaluator, limit: float = math.inf) -> None:
        """Give ``evaluator`` a cache for the frozen prefix, if the model has one worth skipping."""
        if cache := self.budget.fitting(partial(self._cache, evaluator, limit)):
            evaluator.cache = cache
            self._cached_bytes += cache.store.nbytes
            if reuse := reuse_of(self.call.model):
                reuse.fill(cache, evaluator.inputs)

    def _cache(self, evaluator: Evaluator, limit: float) -> PrefixCache | None:
        room, key = (
            int(max(0, min(limit, self.budget.cache - self._cached_bytes))),
            id(evaluator.traits),
        )
        if own := evaluator.readout._cache(evaluator, room):
            return own
        if key not in self._prefixes:
            self._prefixes[key] = prefixes_of(evaluator)
        return cache_for(evaluator, self._prefixes[key], room)


class Evaluators:
    """Several evaluators, with their samples numbered straight through."""

    def __init__(self, runner: Runner, evaluators: list[Evaluator]) -> None:
        self.runner, self.each = runner, evaluators
        self.numbering = Numbering([len(evaluator.inputs) for evaluator in evaluators])
        self.cached = False  # Whether some outputs may not be from the whole model.

    @property
    def exact(self) -> bool:
        """Whether the solver's view is the whole model's, by the kernels that serve it."""
        return not (self.cached or has_quick_products(self.runner.call.model))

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

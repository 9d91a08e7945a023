"""Ordinary inputs that a call spares, and the perplexity that it measures on more of them."""

import math
from functools import cached_property
from typing import Any

from pintune._model.precision import widened
from pintune._solver.outcome import Reason, Stuck
from pintune._tune.holdout import Perplexity
from pintune._tune.problem import Problem
from pintune._tune.reach import reach_of


class Reference:
    """A call that changes nothing never reads ``inputs``, and so samples and measures nothing."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._given = problem, problem.options.reference
        self._before: float | None = None
        try:
            if self._given is not None:
                self._given = problem.defaults.reference(problem.bound.evaluators, self._given)
        except ValueError as error:
            raise ValueError(f"reference: {error}") from error

    @cached_property
    def inputs(self) -> Any:
        """The user's, or else the usual ones. Read it before the weights change."""
        problem, inputs = self._problem, self._given
        bound, defaults, measured = problem.bound, problem.defaults, problem.options.perplexity
        if inputs is None:
            mild = reach_of(problem) is not None
            with widened(problem.model):
                inputs = defaults.usual_reference(bound.evaluators, bound.progress, mild, measured)
            problem.cautions += defaults.cautions(inputs)
        self._before = defaults.perplexity(bound.evaluators, inputs) if measured else None
        return inputs

    def require_measurable(self) -> None:
        budgeted = self._problem.options.max_perplexity_rise not in (None, math.inf)
        if budgeted and (self.inputs is None or self._before is None):
            raise ValueError(
                "max_perplexity_rise needs Completions of a causal language model, and text to "
                "measure on: the model's own, or a reference with a second half"
            )

    def measure_again(self) -> None:
        """Raises if perplexity is over its budget."""
        problem = self._problem
        if self._before is not None:
            after = problem.defaults.perplexity(problem.bound.evaluators, self.inputs)
            problem.perplexity = Perplexity(self._before, after or math.nan)
            if excess := problem.perplexity.excess(problem.options.max_perplexity_rise):
                advice = "Raise max_perplexity_rise= to accept that"
                raise Stuck(Reason.OVER_BUDGET, problem.wanted[:0], f"{excess}. {advice}")
